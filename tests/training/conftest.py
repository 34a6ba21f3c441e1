import pytest

from support.script_attempts import Attempts


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a trainer makes its output_dir
    return Attempts(tmp_path, monkeypatch)
