"""Runs the real slicer on rows' lengths alone, as for sharded GPUs: python -m benchmarks.slicer [--data FILE]"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from benchmarks.hand_tuning.model import SMOLLM2, fetch_model
from benchmarks.hand_tuning.rows import like_alpaca, long_tail, sample_of

from tuneguard_trainer.data.tokens import Tokens
from tuneguard_trainer.engine.slicing.costs import TimeCost
from tuneguard_trainer.engine.slicing.limits import Layout, SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step

RANKS, STEPS, BATCH_SIZES = 8, 40, (64, 128, 256, 512)
HIDDEN_SIZE, BUDGET, RECOMPUTE_ABOVE = 4096, 32768, 4096
FILLER_TOKENS, VOCABULARY = 2, 100


def limits(rows: int, flat: bool) -> SliceLimits:
    return SliceLimits(rows, BUDGET, TimeCost.on(True, True, HIDDEN_SIZE), Layout(flat), RECOMPUTE_ABOVE)


def simulate(lengths: list[int], batch_size: int, flat: bool) -> tuple[float, float, float]:
    """The useful share of token slots, the most that any slicer could reach, and the share of slices that are fillers.

    In a round, every rank has as many slots as the largest slice has tokens.
    """
    slots = least_slots = fillers = slices = 0
    for step in (lengths[start : start + batch_size] for start in range(0, len(lengths), batch_size)):
        least_slots += max(sum(step), RANKS * max(step))
        for each in plan_step(step, RANKS, limits(batch_size, flat)):
            sizes = [Layout(flat).tokens([step[row] for row in members]) or FILLER_TOKENS for members in each.slices]
            slots, slices, fillers = slots + RANKS * max(sizes), slices + RANKS, fillers + each.slices.count([])
    return sum(lengths) / slots, sum(lengths) / least_slots, fillers / slices


def planning_seconds(lengths: list[int], flat: bool) -> float:
    """The slowest of 20 steps of 1,024 rows on 64 ranks, each at its median of five."""

    def once(step: list[int]) -> float:
        began = time.perf_counter()
        plan_step(step, 64, limits(1024, flat))
        return time.perf_counter() - began

    steps = [random.Random(seed).sample(lengths, 1024) for seed in range(20)]
    return max(statistics.median(once(step) for _ in range(5)) for step in steps)


def main(data: Path | None = None) -> None:
    with TemporaryDirectory() as folder:
        sets: dict[str, Callable[[int], list[Tokens]]] = {
            "long tail": partial(long_tail, median=192, vocabulary=VOCABULARY),
            "like Alpaca": partial(like_alpaca, most=2048, vocabulary=VOCABULARY),
        }
        if data:
            model, _ = fetch_model(SMOLLM2, data, Path(folder))
            sets[data.name] = partial(sample_of, data, max_length=2048, model=model, scratch=Path(folder))
        lengths = {name: list(map(len, rows(STEPS * max(BATCH_SIZES)))) for name, rows in sets.items()}
    print("| rows | batch size | useful, flat | the most possible | fillers | useful, padded |\n" + "| --- " * 6 + "|")
    for name, each in lengths.items():
        for batch_size in BATCH_SIZES:
            flat, padded = (simulate(each[: STEPS * batch_size], batch_size, it) for it in (True, False))
            print(f"| {name} | {batch_size} | " + " | ".join(f"{it:.1%}" for it in (*flat, padded[0])) + " |")
    for is_flat in (True, False):
        slowest = max(planning_seconds(each, is_flat) for each in lengths.values())
        print(f"\nPlanning 1,024 {'flat' if is_flat else 'padded'} rows on 64 ranks: {slowest * 1e3:.1f} ms.")


if __name__ == "__main__":
    typer.run(main)
