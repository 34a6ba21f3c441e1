import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # for the references. Jobs do not inherit it
pytest.register_assert_rewrite("support", "chaos")

from support import tiny  # noqa: E402
from support.local import LocalJob  # noqa: E402
from support.s3 import s3  # noqa: E402, F401


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(tmp_path, tiny_model):
    return LocalJob(tmp_path, tiny_model)
