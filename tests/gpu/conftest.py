"""With TUNEGUARD_TEST_REHEARSAL set and no GPU, the tests that a CPU can run do so. That shows faults in the tests."""

import os

import pytest

from support import tiny
from support.local import LocalJob


@pytest.fixture(scope="session")
def on_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(autouse=True)
def cuda(on_gpu, request):
    if not on_gpu and (request.node.get_closest_marker("needs_cuda") or not os.environ.get("TUNEGUARD_TEST_REHEARSAL")):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def job(cuda, on_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # results are compared with float32 on the CPU
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    # Heads of 32 suit every attention kernel.
    return LocalJob(tmp_path, tiny.make_model(tmp_path / "model", hidden_size=256), gpu=on_gpu)
