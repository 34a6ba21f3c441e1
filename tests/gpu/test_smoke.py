"""The main job, once. TUNEGUARD_TEST_DATA names a data set to take in place of generated rows."""

import os
import random

import pytest

from support import tiny
from support.jobs import oversized
from support.local import LocalJob
from support.methods import LORA
from support.reference import read_result, read_weights


def instructions(count):
    rng = random.Random(0)
    return [
        {"instruction": tiny.sentence(rng, 9), "input": "", "output": tiny.sentence(rng, rng.choice([20, 200, 1200]))}
        for _ in range(count)
    ]


def test_an_sft_job_runs_out_of_memory_and_ends_as_one_that_did_not(job, record_property):
    data = os.environ.get("TUNEGUARD_TEST_DATA") or tiny.write_rows(job.folder / "rows.jsonl", instructions(64))
    spec = {
        "model": {"attnImplementation": "eager"},  # which holds several tensors of 32 MiB for each long row
        "lora": LORA,
        "dataset": {"train": str(data)},
        "training": oversized(batchSize=16, maxSteps=3, maxLength=1024),
        "recovery": {"rehearse": False},
    }
    (job.folder / "roomy").mkdir()
    roomy = LocalJob(job.folder / "roomy", job.model, job.gpu)
    undisturbed = roomy.start(**spec)
    try:
        job.finish(job.start(**spec, deviceMemoryLimit="384Mi"))
    finally:
        roomy.finish(undisturbed)

    print(job.printed, *(line for line in job.logs.splitlines() if "to allocate" in line), sep="\n")
    assert "reduceBatch" in [each["remedy"] for each in job.recoveries]
    assert (job.status["step"], job.status["stepsLost"], roomy.recoveries, roomy.relaunches) == (3, 0, [], [])
    assert job.status["truncatedTokens"] == roomy.status["truncatedTokens"]
    # LoRA's B matrices start at zero, so they are their own update.
    ours, theirs = (read_weights(each.output / "model") for each in (job, roomy))
    names = [name for name in theirs if "lora_B" in name]
    apart = sum((ours[name] - theirs[name]).square().sum() for name in names).sqrt().item()
    update = sum(theirs[name].square().sum() for name in names).sqrt().item()
    record_property("recoveries", len(job.recoveries))
    record_property("distance", apart / update)
    assert apart < 1e-3 * update
    norms = [read_result(each.output).logged("grad_norm") for each in (job, roomy)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
