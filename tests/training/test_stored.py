"""What earlier versions have written, in tests/stored, opens whole and goes on."""

import json
import shutil
from pathlib import Path

import pytest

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
    assert {"0.1.0", "0.2.0", "0.2.0-fsdp", "0.2.0-zero3"} <= {each.name for each in OUTPUTS}


@each_output
def test_the_controller_keeps_every_field_and_leaves_the_failed_job_failed(output):
    stored = json.loads((output / ".tuneguard/job.json").read_text())
    stored["status"] = json.loads((output / "status.json").read_text())
    job = FineTuneJob.model_validate(stored)
    for _ in range(2):
        job.status = decide(job, Observation(), NOW).status
    assert holds(job.to_dict(), stored)


@each_output
def test_the_checkpoint_resumes_to_the_uninterrupted_result(job, output):
    shutil.copytree(STORED / "inputs", job.folder, dirs_exist_ok=True)
    shutil.copytree(output, job.output)
    strategy = output.name.partition("-")[2]
    file = job.folder / (f"job-{strategy}.yaml" if strategy else "job.yaml")
    job.call([TUNEGUARD, "run", file, "--output", job.output], deepspeed=strategy == "zero3")

    first, second = job.status["attempts"]
    recoveries = len(first.get("recoveries", []))
    assert (first["cause"], recoveries, second["resumedFromStep"]) == ("disk_full", 0 if strategy else 1, 3)
    assert second["parameterShare"] == pytest.approx(0.5 if strategy else 1, abs=0.01)
    assert holds(second["settings"], first["settings"])
    rows = [json.loads(line) for line in (job.folder / "train.jsonl").read_text().splitlines()]
    plain = without_its_code(shutil.copytree(job.folder / "model", job.folder / "plain"))
    before, expected = plain_trl(plain, rows, 2)
    assert_same_training(read_result(job.output), expected, before)
    job.call([TUNEGUARD, "report", job.output])
    assert "The disk filled up at step 4" in (job.output / "report.html").read_text()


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
