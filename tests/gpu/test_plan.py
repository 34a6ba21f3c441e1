"""`tuneguard plan` against CUDA's allocator. Run with -rP to see the figures."""

import json
import subprocess

import pytest

from support import faulty, tiny
from support.local import TUNEGUARD
from support.methods import method_rows

# Runs in every forward pass. The last one comes after a whole step with the optimizer's state.
RECORD_PEAK = "open({path!r}, 'w').write(str(__import__('torch').cuda.max_memory_allocated()))"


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
def test_the_plan_is_within_15_percent_of_the_allocators_peak(job, spec):
    # Large enough that cuBLAS's workspace, which the allocator counts too, is lost in it.
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    plain, peak = tiny.make_model(job.folder / "plain", **sizes), job.folder / "peak"
    hooked = faulty.faulty_model(plain, job.folder / "hooked", RECORD_PEAK.format(path=str(peak)))
    rows = method_rows(spec["method"], [1500] * 24) if "method" in spec else tiny.token_rows([2048] * 24)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.remote(hooked, dtype="bfloat16", **spec.get("model", {}))
    job.run(**spec | {"model": model, "resources": {"limits": {"nvidia.com/gpu": 1}}})

    command = [TUNEGUARD, "plan", job.folder / "job.yaml", "--json", "--model", plain]
    planned = json.loads(subprocess.check_output(command, env=job.environment))["peakBytes"]
    print(f"planned {planned:,} bytes, measured {int(peak.read_text()):,}")
    assert planned == pytest.approx(int(peak.read_text()), rel=0.15)
