"""Runs each way of training one workload."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from benchmarks.hand_tuning.processes import FINISHED, Broken, Outcome, PlainRun, TuneguardRun
from benchmarks.hand_tuning.workload import Workload
from safetensors.torch import load_file

from tuneguard_trainer.engine.slicing.costs import TimeCost

TUNEGUARD, HAND_TUNED = "(a) Tuneguard, no tuning", "(b) TRL, fastest fixed micro-batch"
RESTARTED = "(e) TRL, restarted unchanged"
GPU_PROBES_AT_ONCE = 6
AUTO_PATIENCE = 3
"""auto_find_batch_size is stopped at this multiple of the hand-tuned time."""
OTHER_SAMPLERS: dict[str, dict[str, object]] = {
    "(c) TRL, length grouping": {"train_sampling_strategy": "group_by_length"},
    "TRL, batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "TRL, padding_free": {"padding_free": True},
}


class Rivals(StrEnum):
    NONE = "none"
    PACKING = "packing"
    USUAL = "usual"
    MORE = "more"


@dataclass(frozen=True)
class Entry:
    contender: str
    settings: str
    outcome: Outcome
    distance: float | None = None


@dataclass(frozen=True)
class Race:
    workload: Workload
    entries: list[Entry]
    search: dict[int, Outcome]
    """Each micro-batch that was tried and lost."""


def race(workload: Workload, scratch: Path, on_gpu: bool, restarts: int, rivals: Rivals, tries: int | None) -> Race:
    # Going first, these runs also warm the file cache for the others. They are not timed, so they can share a GPU.
    with ThreadPoolExecutor(GPU_PROBES_AT_ONCE if on_gpu else 1) as pool:
        start = pool.submit(PlainRun(workload, scratch, num_train_epochs=0).outcome)
        fitting, search = _probe(workload, scratch, pool)
        untrained = start.result()
        pool.shutdown(cancel_futures=True)
    search |= _time_widths(workload, scratch, fitting, TimeCost.on(on_gpu).overhead, tries)
    finished = [width for width, outcome in search.items() if outcome.ending == FINISHED]
    if not finished:
        raise Broken(f"One row of {workload.longest:,} tokens does not fit {workload.memory_limit}. Raise the limit.")
    fastest = min(finished, key=lambda width: search[width].wall_seconds)
    reference = search.pop(fastest)
    entries = [
        _told(Entry(TUNEGUARD, "", TuneguardRun(workload, scratch).outcome())),
        Entry(HAND_TUNED, _split(workload, fastest), reference),
        *map(_told, _rivals(workload, scratch, max(fitting), reference, restarts, rivals)),
    ]
    measured = [
        replace(entry, distance=distance(entry.outcome.output, reference.output, untrained.output))
        if entry.outcome.ending == FINISHED
        else entry
        for entry in entries
    ]
    return Race(workload, measured, dict(sorted(search.items())))


def distance(output: Path, reference: Path, untrained: Path) -> float:
    """As a share of the norm of the reference's own update."""
    weights, expected, before = (
        load_file(each / "model" / "adapter_model.safetensors") for each in (output, reference, untrained)
    )
    apart, update = (
        sum(float((expected[name].double() - other[name].double()).square().sum()) for name in expected)
        for other in (weights, before)
    )
    return float((apart / update) ** 0.5)


def _fixed(workload: Workload, scratch: Path, width: int, **options: object) -> PlainRun:
    accumulation = workload.batch_size // width
    return PlainRun(
        workload, scratch, per_device_train_batch_size=width, gradient_accumulation_steps=accumulation, **options
    )


def _split(workload: Workload, width: int) -> str:
    return f"{width} x {workload.batch_size // width}"


def _probe(workload: Workload, scratch: Path, pool: ThreadPoolExecutor) -> tuple[list[int], dict[int, Outcome]]:
    """Tries each divisor of the batch on its worst micro-batch alone, until one runs out."""

    def try_width(width: int) -> Outcome:
        worst = max(workload.micro_batches(width), key=lambda rows: sorted(map(len, rows), reverse=True))
        return _fixed(replace(workload, rows=worst, batch_size=width), scratch, width).outcome()

    fitting, widths = [1], [each for each in range(2, workload.batch_size + 1) if workload.batch_size % each == 0]
    for width, outcome in zip(widths, pool.map(try_width, widths), strict=True):
        _told(Entry("probe", _split(workload, width), outcome))
        if outcome.ending != FINISHED:
            return fitting, {width: outcome}
        fitting.append(width)
    return fitting, {}


def _time_widths(
    workload: Workload, scratch: Path, widths: list[int], overhead: int, tries: int | None
) -> dict[int, Outcome]:
    """The likeliest goes first, so that the others can be stopped as soon as they have lost."""

    def guess(width: int) -> int:
        return sum(overhead + width * max(map(len, rows)) for rows in workload.micro_batches(width))

    outcomes: dict[int, Outcome] = {}
    for width in sorted(widths, key=guess)[:tries]:
        best = min((each.wall_seconds for each in outcomes.values() if each.ending == FINISHED), default=None)
        outcomes[width] = _fixed(workload, scratch, width).outcome(patience=best)
        _told(Entry("TRL", _split(workload, width), outcomes[width]))
    return outcomes


def _rivals(
    workload: Workload, scratch: Path, widest: int, reference: Outcome, restarts: int, rivals: Rivals
) -> Iterator[Entry]:
    if rivals is Rivals.NONE:
        return
    # A pack is as long as the longest row, and a step keeps about as many tokens as it had.
    packs = max(round(workload.tokens / workload.steps / workload.longest), 1)
    width = max(each for each in range(1, widest + 1) if packs % each == 0)
    packed = _fixed(replace(workload, batch_size=packs), scratch, width, packing=True)
    yield Entry("(c) TRL, packing", f"{width} x {packs // width} packs", packed.outcome())
    if rivals is Rivals.PACKING:
        return
    for name, options in OTHER_SAMPLERS.items() if rivals is Rivals.MORE else ():
        yield Entry(name, _split(workload, widest), _fixed(workload, scratch, widest, **options).outcome())

    whole = workload.batch_size
    automatic = _fixed(workload, scratch, whole, auto_find_batch_size=True)
    patience = AUTO_PATIENCE * reference.wall_seconds
    yield Entry("(d) TRL, auto_find_batch_size", f"from {whole} x 1", automatic.outcome(patience))
    restarted = _fixed(workload, scratch, whole, save_strategy="steps", save_steps=max(workload.steps // 10, 1))
    yield Entry(RESTARTED, f"{whole} x 1", restarted.outcome(restarts=restarts))


def _told(entry: Entry) -> Entry:
    outcome = entry.outcome
    print(f"  {entry.contender} {entry.settings}: {outcome.wall_seconds:.1f} s, {outcome.ending}", file=sys.stderr)
    return entry
