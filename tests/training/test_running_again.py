"""The same command, given again: after the job has finished, or has lost its status."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny
from support.local import TUNEGUARD, LocalJob
from support.methods import LORA

SPEC = {"model": {"name": "base"}, "lora": LORA, "training": {"batchSize": 2, "maxSteps": 3, "saveSteps": 2}}
STORED = Path(__file__).parents[1] / "stored"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from tuneguard.cli.main import app; app()"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    job = LocalJob(tmp_path_factory.mktemp("finished"), tiny_model)
    shutil.copytree(tiny_model, job.folder / "base")
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16] * 8))
    return job.run(**SPEC)


@pytest.fixture
def done(job, finished):
    shutil.copytree(finished.folder, job.folder, dirs_exist_ok=True)
    return job


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_0_2_0_left_it(job):
    status = job.status
    status["allowance"]["limits"] = {}
    (job.output / "status.json").write_text(json.dumps(status))
    for name in ("inputs.json", "status.json"):
        (job.output / ".tuneguard" / name).unlink(missing_ok=True)


def refused(job, **spec):
    before = job.status, contents(job.output / "model")
    job.run(expect=2, **SPEC | spec)
    assert (job.status["phase"], job.status["attempts"]) == ("Succeeded", before[0]["attempts"])
    assert contents(job.output / "model") == before[1]
    return job.printed


def assert_only_exported(job):
    last = job.status["attempts"][-1]
    assert (job.status["phase"], last["resumedFromStep"], job.status["stepsLost"]) == ("Succeeded", 3, 0)


def test_an_unchanged_job_answers_without_torch_even_if_its_files_were_written_again(done):
    for path in (done.folder / "train.jsonl", done.folder / "base/model.safetensors"):
        path.write_bytes(path.read_bytes())
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *done.command(SPEC)[1:]], text=True)
    assert ("already finished" in printed, done.status["attempt"]) == (True, 1)


@pytest.mark.parametrize("older", [False, True])
def test_an_export_that_is_added_is_done(done, older):
    if older:
        as_0_2_0_left_it(done)
        assert "already finished" in done.run(**SPEC).printed
    adapter = (done.output / "model/adapter_model.safetensors").read_bytes()
    spec = SPEC | {"export": {"merge": True, "push": f"file://{done.folder}/pushed"}}
    assert_only_exported(done.run(**spec))
    assert (done.output / "adapter/adapter_model.safetensors").read_bytes() == adapter
    assert (done.folder / "pushed/model.safetensors").exists()
    assert ("already finished" in done.run(**spec).printed, done.status["attempt"]) == (True, 2)


def test_a_model_that_is_gone_is_exported_again(done):
    weights = (path := done.output / "model/adapter_model.safetensors").read_bytes()
    shutil.rmtree(done.output / "model")
    assert_only_exported(done.run(**SPEC))
    assert path.read_bytes() == weights


@pytest.mark.parametrize(
    ("gone", "spec"),
    [
        (["checkpoints/attempt-1/checkpoint-3"], {"export": {"merge": True}}),
        (["checkpoints", "model"], {}),
    ],
)
def test_without_the_last_checkpoint_nothing_is_trained_again(done, gone, spec):
    for name in gone:
        shutil.rmtree(done.output / name)
    assert "checkpoint of its last step, 3, is gone" in refused(done, **spec)


def test_a_last_checkpoint_with_other_bytes_is_not_exported(done):
    with (done.output / "checkpoints/attempt-1/checkpoint-3/adapter_model.safetensors").open("r+b") as file:
        file.write(bytes(64))
    assert "its last step, 3, is gone or damaged" in refused(done, export={"merge": True})


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("name", "field"), [("train.jsonl", "dataset.train"), ("base/model.safetensors", "model.name")]
)
def test_an_input_that_has_changed_is_named(done, name, field, older):
    if older:
        as_0_2_0_left_it(done)
    with (done.folder / name).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"!")
    printed = refused(done, export={"merge": True})
    assert (field in printed, Path(name).name in printed, "already finished" in printed) == (True, True, False)


def test_a_finished_job_that_has_lost_its_status_is_still_finished(done):
    status = done.status
    (done.output / "status.json").write_text("")
    assert ("already finished" in done.run(**SPEC).printed, done.status["attempts"]) == (True, status["attempts"])


def test_a_job_of_0_2_0_that_has_lost_its_status_resumes_its_checkpoint(job):
    shutil.copytree(STORED / "inputs", job.folder, dirs_exist_ok=True)
    shutil.copytree(STORED / "0.2.0", job.output)
    (job.output / "status.json").unlink()
    job.call([TUNEGUARD, "run", job.folder / "job.yaml", "--output", job.output])
    last = job.status["attempts"][-1]
    assert (last["number"], last["resumedFromStep"], job.status["step"]) == (2, 3, 5)


def test_a_base_model_that_is_put_into_the_output_folder_after_a_failure_is_not_overwritten(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16] * 8))
    spec = {"model": {"name": "./out/model"}}
    assert "there is no folder" in job.run(expect=2, **spec).printed
    shutil.copytree(job.model, job.output / "model")
    assert "would overwrite" in job.run(expect=2, **spec).printed
    assert contents(job.output / "model") == contents(job.model)
