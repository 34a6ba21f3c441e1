"""Real training with a planted leak. tests/unit/test_drift.py measures the forecast on recorded ones."""

import pytest

from support import faulty, tiny
from support.reference import assert_same_training, plain_trl, read_result

# Left alone, each would run out of memory a few steps before its end.
CAPPED = {"deviceMemoryLimit": "500Mi"}
CASES = [
    pytest.param("KEPT.append(torch.ones(3 * 2**20))", CAPPED, id="device"),
    pytest.param(
        "os.environ['RANK'] == '1' and KEPT.append(torch.ones(3 * 2**20))",
        CAPPED | {"distributed": {"strategy": "fsdp", "nodes": 2}},
        id="one-node-of-two",
    ),
    pytest.param(
        "KEPT.append(torch.ones(3 * 2**20))",
        {"resources": {"limits": {"memory": "850Mi"}}},
        id="host",
        marks=pytest.mark.exhaustive,
    ),
]


@pytest.mark.parametrize(("leak", "spec"), CASES)
def test_a_leak_is_answered_by_a_commit_and_then_a_restart_and_nothing_shrinks(job, leak, spec):
    rows = tiny.token_rows([faulty.TRIGGER_LENGTH] * 80)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.faulty_model(job.model, job.folder / "leaking", f"{leak}; time.sleep(0.05)")
    job.run(model=faulty.remote(model), training={"batchSize": 2, "keepCheckpoints": 9}, **spec)

    assert (job.relaunches, job.recoveries) == ([("memory_leak", None)], [])
    first, second = job.status["attempts"]
    assert "memory in use between steps grew by 12 MiB a step" in first["message"]
    assert (second["settings"], job.status["stepsLost"], job.status["retries"]) == (first["settings"], 0, 0)
    insurance, last = sorted(int(path.name.split("-")[1]) for path in job.output.glob("checkpoints/attempt-1/check*"))
    assert insurance < last == second["resumedFromStep"]
    before, expected = plain_trl(job.model, rows, 2)
    assert_same_training(read_result(job.output), expected, before)
