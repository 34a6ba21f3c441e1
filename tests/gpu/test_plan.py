"""`tuneguard plan` against CUDA's allocator."""

import json
import subprocess

import pytest

from support import tiny
from support.jobs import merged
from support.local import TUNEGUARD
from support.methods import method_rows


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"lora": {}, "training": {"args": {"activation_checkpointing": False}}},
        {"lora": {}, "model": {"quantization": "4bit"}},
        {"method": "dpo"},
        {"method": "kto", "lora": {}},
    ],
    ids=["full", "lora", "qlora", "dpo", "kto"],
)
def test_the_plan_is_within_15_percent_of_the_allocators_peak(job, spec, record_property):
    # Large enough that cuBLAS's workspace, which the allocator counts too, is lost in it.
    sizes, length = ({"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}, 2048)
    if not job.gpu:
        sizes, length = {}, 64
    job.model = tiny.make_model(job.folder / "plain", **sizes)
    rows = method_rows(spec["method"], [length * 3 // 4] * 24) if "method" in spec else tiny.token_rows([length] * 24)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    # Without a limit, the plan is for slices that recompute.
    job.run(**merged({"model": {"dtype": "bfloat16"}, "training": {"args": {"activation_checkpointing": True}}}, spec))

    command = [TUNEGUARD, "plan", job.folder / "job.yaml", "--json", "--device", "gpu"]
    planned = json.loads(subprocess.check_output(command, env=job.environment))["peakBytes"]
    # The trainer resets torch's own peak for each slice, and keeps each step's.
    measured = max(step.peak for step in job.steps)
    record_property("planned bytes", planned)
    record_property("measured bytes", measured)
    assert [step.step for step in job.steps] == [1, 2, 3]
    if job.gpu:  # on a CPU, a step's peak is that of the whole process
        assert planned == pytest.approx(measured, rel=0.15)
