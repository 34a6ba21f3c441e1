"""The package, installed outside the checkout, runs a job through an OOM. Its libraries are this environment's."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import faulty, tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_installed_copy_recovers_and_reports(job, source):
    def run(*command):
        clean = {name: value for name, value in job.environment.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=job.folder, env=clean, check=True, stdout=subprocess.PIPE, text=True).stdout

    home, pip = job.folder / "venv", [sys.executable, "-m", "pip", "--quiet"]
    venv.create(home)
    python, tuneguard = home / "bin/python", home / "bin/tuneguard"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (package,) = job.folder.glob("*.whl")
    run(*pip, "--python", python, "install", "--no-deps", package)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(os.linesep.join(site.getsitepackages()))
    assert run(python, "-c", "import tuneguard_trainer as it; print(it.__file__)").startswith(str(packages))

    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([faulty.TRIGGER_LENGTH] * 4))
    model = faulty.faulty_model(job.model, job.folder / "tight", "args[0].shape[1] > 100 and torch.empty(2**60)")
    run(tuneguard, *job.command({"model": faulty.remote(model), "training": {"batchSize": 2}})[1:])
    assert (job.status["phase"], [each["remedy"] for each in job.recoveries]) == ("Succeeded", ["reduceBatch"])
    run(tuneguard, "report", job.output)
    assert json.dumps(job.status["message"])[1:-1] in (job.output / "report.html").read_text()
