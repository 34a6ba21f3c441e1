"""The comparison with hand tuning still runs, and still compares like with like. Its times are not judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]


def benchmark(tmp_path, model, rows, options):
    data, figures = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks.hand_tuning", "--data", data, "--model", model, "--json", figures]
    result = subprocess.run(
        [*command, *options.split()],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads(figures.read_text())


def test_the_contenders_train_the_same_steps_under_one_limit(tmp_path, tiny_model):
    lengths = [1500, 10, 12, 14]
    options = "--part file --steps 2 --batch-size 2 --length 2048 --memory-limit 350Mi --runs 1 --rivals more"
    printed, figures = benchmark(tmp_path, tiny_model, tiny.token_rows(lengths), options)
    ours, hand_tuned, expert, packed, automatic, restarted = figures["file"]["contenders"]

    assert figures["file"]["other_settings"]["2 x 1"]["ending"] == "out of memory"
    assert (hand_tuned["settings"], hand_tuned["padded_tokens"]) == ("1 x 2", sum(lengths))
    assert (ours["ending"], ours["step"], hand_tuned["step"]) == ("finished", 2, 2)
    assert ours["distance"] < 1e-3
    assert expert["ending"] == packed["ending"] == "finished"
    assert "no checkpointing" in expert["settings"]
    assert (automatic["ending"], automatic["step"]) == ("finished", 4)
    assert automatic["distance"] > 0.1
    assert (restarted["ending"], restarted["launches"], restarted["distance"]) == ("out of memory", 2, None)
    assert "| (f) TRL, restarted unchanged | 2 x 1 | out of memory |" in printed


def test_equal_rows_are_timed_in_pairs_of_steps(tmp_path, tiny_model):
    printed, figures = benchmark(tmp_path, tiny_model, tiny.token_rows([5]), "--part equal --steps 5 --length 256")
    times = figures["equal"]
    assert len(times["tuneguard_seconds"]) == len(times["trl_seconds"]) == 5
    assert times["interval"][0] <= times["median_ratio"] <= times["interval"][1]
    assert f"| {times['median_ratio']:.3f} |" in printed
