"""Runs each way of training one workload, in turns."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from pathlib import Path

from benchmarks.hand_tuning import search
from benchmarks.hand_tuning.processes import FINISHED, Broken, Outcome, PlainRun, TuneguardRun
from benchmarks.hand_tuning.search import Trial
from benchmarks.hand_tuning.workload import Workload
from safetensors.torch import load_file

TUNEGUARD, HAND_TUNED = "(a) Tuneguard, no tuning", "(b) TRL, fastest fixed micro-batch"
EXPERT, PACKING = "(c) TRL, an expert's settings", "(d) TRL, packing"
AUTOMATIC, RESTARTED = "(e) TRL, auto_find_batch_size", "(f) TRL, restarted unchanged"
AUTO_PATIENCE = 3
"""auto_find_batch_size is stopped at this multiple of the hand-tuned time."""


class Rivals(StrEnum):
    """Each adds to the one before."""

    NONE = "none"
    EXPERT = "expert"
    PACKING = "packing"
    MORE = "more"


@dataclass
class Entry:
    contender: str
    settings: str
    outcomes: list[Outcome]
    again: Callable[[], Outcome] | None = None
    distance: float | None = None

    @property
    def outcome(self) -> Outcome:
        """The median run, unless one did not finish."""
        ranked = sorted(self.outcomes, key=lambda each: each.wall_seconds)
        return next((each for each in ranked if each.ending != FINISHED), ranked[len(ranked) // 2])


@dataclass(frozen=True)
class Race:
    workload: Workload
    entries: list[Entry]
    search: dict[str, Outcome] = field(default_factory=dict)
    """The settings that were tried and lost."""


def race(workload: Workload, scratch: Path, on_gpu: bool, runs: int, rivals: Rivals, tries: int | None) -> Race:
    untrained = PlainRun(workload, scratch, num_train_epochs=0).outcome()  # which also warms the file cache
    lost: dict[str, Outcome] = {}
    entries = [_tuneguard(TUNEGUARD, workload, scratch)]
    families = {HAND_TUNED: search.with_defaults, EXPERT: search.as_an_expert, PACKING: search.packed}
    for name, trials in list(families.items())[: list(Rivals).index(rivals) + 1]:
        if (found := search.fastest(trials(workload), scratch, on_gpu, tries, lost)) is None:
            if name == EXPERT:  # nothing but the defaults fits
                continue
            raise Broken(
                f"One row of {workload.longest:,} tokens does not fit {workload.memory_limit}. Raise the limit."
            )
        entries.append(Entry(name, str(found[0]), [found[1]], partial(found[0].run, scratch)))
    _take_turns(entries, runs)
    reference = entries[1].outcome
    entries += _untuned(workload, scratch, reference) if rivals is Rivals.MORE else ()
    for entry in entries:
        if entry.outcome.ending == reference.ending == FINISHED:
            entry.distance = distance(entry.outcome.output, reference.output, untrained.output)
    return Race(workload, entries, lost)


def skewed_and_mixed(workload: Workload, scratch: Path, runs: int) -> Race:
    """Tuneguard twice, on the same steps: with each step's long rows first, and with them spread over its halves."""
    steps = [sorted(rows, key=len, reverse=True) for rows in workload.micro_batches(workload.batch_size)]
    orders = {"long rows first": steps, "evenly mixed": [rows[::2] + rows[1::2] for rows in steps]}
    entries = [
        _tuneguard(f"Tuneguard, {name}", replace(workload, rows=[row for rows in each for row in rows]), scratch)
        for name, each in orders.items()
    ]
    _take_turns(entries, runs)
    return Race(workload, entries)


def _tuneguard(name: str, workload: Workload, scratch: Path) -> Entry:
    def run() -> Outcome:
        outcome = TuneguardRun(workload, scratch).outcome()
        print(f"  {name}: {outcome.wall_seconds:.1f} s, {outcome.ending}", file=sys.stderr)
        return outcome

    return Entry(name, "", [run()], run)


def _take_turns(entries: list[Entry], runs: int) -> None:
    """Each has run once. Every further round goes in the opposite order to the one before."""
    for number in range(1, runs):
        for entry in reversed(entries) if number % 2 else entries:
            entry.outcomes += [entry.again()] if entry.again else []


def _untuned(workload: Workload, scratch: Path, reference: Outcome) -> Iterator[Entry]:
    whole = workload.batch_size
    automatic = Trial(workload, whole, {"auto_find_batch_size": True})
    yield Entry(AUTOMATIC, f"from {automatic}", [automatic.run(scratch, AUTO_PATIENCE * reference.wall_seconds)])
    restarted = Trial(workload, whole, {"save_strategy": "steps", "save_steps": max(workload.steps // 10, 1)})
    yield Entry(RESTARTED, str(restarted), [restarted.run(scratch, restarts=1)])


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
