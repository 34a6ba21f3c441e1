"""What earlier versions have written, in tests/stored, opens whole and goes on."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from support.evidence import NOW
from support.jobs import holds
from support.local import TUNEGUARD
from support.reference import assert_same_training, distance, plain_trl, read_result, read_weights
from tuneguard.api.job import FineTuneJob
from tuneguard.recovery.decide import decide
from tuneguard.recovery.observation import Observation

STORED = Path(__file__).parents[1] / "stored"
OUTPUTS = sorted(path.parent for path in STORED.glob("*/status.json"))
each_output = pytest.mark.parametrize("output", OUTPUTS, ids=lambda path: path.name)


def without_its_code(model):
    """The code is what stopped the stored job halfway, and it runs only within a job."""
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"auto_map"}}))
    return model


def test_there_are_stored_jobs():
    assert {"0.1.0", "0.2.0", "0.2.0-fsdp", "0.2.0-zero3", "0.3.0-zero3"} <= {each.name for each in OUTPUTS}


@each_output
def test_the_controller_keeps_every_field_and_leaves_the_failed_job_failed(output):
    stored = json.loads((output / ".tuneguard/job.json").read_text())
    stored["status"] = json.loads((output / "status.json").read_text())
    job = FineTuneJob.model_validate(stored)
    for _ in range(2):
        job.status = decide(job, Observation(), NOW).status
    assert holds(job.to_dict(), stored)


def resume(job, output, distributed=None, expect=0):
    if not job.output.exists():
        shutil.copytree(STORED / "inputs", job.folder, dirs_exist_ok=True)
        shutil.copytree(output, job.output)
    strategy = output.name.partition("-")[2]
    manifest = yaml.safe_load((job.folder / (f"job-{strategy}.yaml" if strategy else "job.yaml")).read_text())
    manifest["spec"] |= {"distributed": distributed} if distributed else {}
    (file := job.folder / "edited.yaml").write_text(yaml.safe_dump(manifest))
    job.call([TUNEGUARD, "run", file, "--output", job.output], expect, deepspeed="deepspeed" in file.read_text())


def assert_as_if_uninterrupted(job):
    rows = [json.loads(line) for line in (job.folder / "train.jsonl").read_text().splitlines()]
    plain = without_its_code(shutil.copytree(job.folder / "model", job.folder / "plain"))
    before, expected = plain_trl(plain, rows, 2)
    assert_same_training(read_result(job.output), expected, before)


@each_output
def test_the_checkpoint_resumes_to_the_uninterrupted_result(job, output):
    strategy = output.name.partition("-")[2]
    resume(job, output)

    first, second = job.status["attempts"]
    recoveries = len(first.get("recoveries", []))
    assert (first["cause"], recoveries, second["resumedFromStep"]) == ("disk_full", 0 if strategy else 1, 3)
    assert second["parameterShare"] == pytest.approx(0.5 if strategy else 1, abs=0.01)
    assert holds(second["settings"], first["settings"])
    assert_as_if_uninterrupted(job)
    job.call([TUNEGUARD, "report", job.output])
    assert "The disk filled up at step 4" in (job.output / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "refused", "needs", "allowed"),
    [
        ("0.2.0", {"strategy": "fsdp"}, "strategy: ddp", {"processesPerNode": 2}),
        ("0.2.0-fsdp", {"processesPerNode": 2}, "strategy: fsdp", {"strategy": "fsdp", "processesPerNode": 3}),
        pytest.param(
            "0.2.0-zero3",
            {"strategy": "deepspeed"},
            "strategy: deepspeed with zeroStage 3 on 2 ranks",
            None,
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_format_1_moves_as_far_as_its_library_can_read_it_and_says_so_beyond_that(job, name, refused, needs, allowed):
    resume(job, STORED / name, refused, expect=2)
    assert f"committed step 3, in a form that loads only under {needs}. Put that back" in job.status["message"]
    resume(job, STORED / name, allowed)
    assert job.status["attempts"][-1]["resumedFromStep"] == 3
    assert_as_if_uninterrupted(job)


def test_a_job_that_an_earlier_release_began_keeps_that_releases_tokens_and_adapter(job):
    """Today this job would be refused for its targets and its folder, and its rows would get other tokens."""
    stored = STORED / "0.2.0-read-differently"
    shutil.copytree(STORED / "inputs/model", job.folder / "model")
    shutil.copytree(stored / "inputs", job.folder, dirs_exist_ok=True)
    shutil.copytree(stored / "halfway", job.output)
    job.call([TUNEGUARD, "run", job.folder / "job.yaml", "--output", job.output])

    assert job.status["attempts"][-1]["resumedFromStep"] == 3
    (halfway,) = stored.glob("halfway/checkpoints/*/checkpoint-3")
    assert distance(read_result(job.output).weights, read_weights(stored / "finished"), read_weights(halfway)) < 1e-3
    without_its_code(job.folder / "model")
    job.call([TUNEGUARD, "validate", job.folder / "job.yaml"], expect=2)
    assert "The job has 2 faults" in job.printed
