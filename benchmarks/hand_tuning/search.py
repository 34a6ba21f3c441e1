"""Finds the settings that tuning by hand would: the fastest that fit, among TRL's defaults or among an expert's."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.hand_tuning.processes import FINISHED, Outcome, PlainRun
from benchmarks.hand_tuning.workload import Workload

from tuneguard_trainer.data.tokens import Tokens
from tuneguard_trainer.engine.slicing.costs import TimeCost

GPU_PROBES_AT_ONCE = 6
_FLAT, _REBALANCED = {"padding_free": True}, {"train_sampling_strategy": "batch_rebalance"}
_KEEPING = {"activation_checkpointing": False}
REBALANCED_PADDING = 1.05
"""A guess, which only orders the trials."""


@dataclass(frozen=True)
class Trial:
    workload: Workload
    width: int
    options: dict[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        words = {"padding_free": "padding_free", "train_sampling_strategy": "{}", "packing": "packs"}
        words["activation_checkpointing"] = "no checkpointing"
        named = (words[name].format(value) for name, value in self.options.items() if name in words)
        return ", ".join([f"{self.width} x {self.workload.batch_size // self.width}", *named])

    def run(self, scratch: Path, patience: float | None = None, restarts: int = 0) -> Outcome:
        sizes = {
            "per_device_train_batch_size": self.width,
            "gradient_accumulation_steps": self.workload.batch_size // self.width,
        }
        outcome = PlainRun(self.workload, scratch, **sizes | self.options).outcome(patience, restarts)
        print(f"  TRL, {self}: {outcome.wall_seconds:.1f} s, {outcome.ending}", file=sys.stderr)
        return outcome

    def _tokens(self, rows: list[Tokens]) -> int:
        is_tight = self.options.keys() & (_FLAT.keys() | _REBALANCED.keys())
        return sum(map(len, rows)) if is_tight else len(rows) * max(map(len, rows))

    def guess(self, cost: TimeCost) -> float:
        if "packing" in self.options:
            return -self.width
        recomputes = not self.options.keys() & _KEEPING.keys()
        time = sum(cost.of_slice(self._tokens(rows), recomputes) for rows in self.workload.micro_batches(self.width))
        return time * (REBALANCED_PADDING if self.options.keys() & _REBALANCED.keys() else 1)

    def probe(self, scratch: Path) -> Outcome | None:
        """Runs the largest micro-batch alone. Only a whole run shows what a sampler or packing makes of the rows."""
        if self.options.keys() - _FLAT.keys() - _KEEPING.keys():
            return None
        worst = max(self.workload.micro_batches(self.width), key=self._tokens)
        return replace(self, workload=replace(self.workload, rows=worst, batch_size=self.width)).run(scratch)


def _widths(batch_size: int) -> list[int]:
    return [each for each in range(1, batch_size + 1) if batch_size % each == 0]


def with_defaults(workload: Workload) -> list[Trial]:
    return [Trial(workload, width) for width in _widths(workload.batch_size)]


def as_an_expert(workload: Workload) -> list[Trial]:
    """A micro-batch of one row has no padding to remove. With checkpointing, it is among the defaults."""
    return [
        Trial(workload, width, layout | checkpointing)
        for width in _widths(workload.batch_size)
        for layout in ((_FLAT, _REBALANCED) if width > 1 else ({},))
        for checkpointing in (_KEEPING, {})
        if layout | checkpointing
    ]


def packed(workload: Workload) -> list[Trial]:
    """A pack is as long as the longest row, and a step keeps about as many tokens as it had."""
    packs = max(round(workload.tokens / workload.steps / workload.longest), 1)
    return [Trial(replace(workload, batch_size=packs), width, {"packing": True}) for width in _widths(packs)]


def fastest(
    trials: list[Trial], scratch: Path, on_gpu: bool, tries: int | None, lost: dict[str, Outcome]
) -> tuple[Trial, Outcome] | None:
    """The likeliest goes first, so that the others can be stopped once they have lost. Those are added to `lost`."""
    best, timed = None, 0
    for trial in _fitting(sorted(trials, key=lambda each: each.guess(TimeCost.on(on_gpu))), scratch, on_gpu, lost):
        outcome = lost[str(trial)] = trial.run(scratch, patience=best and best[1].wall_seconds)
        if outcome.ending == FINISHED and (best is None or outcome.wall_seconds < best[1].wall_seconds):
            best = trial, outcome
        if (timed := timed + (best is not None)) == tries:
            break
    if best:
        del lost[str(best[0])]
    return best


def _fitting(trials: list[Trial], scratch: Path, on_gpu: bool, lost: dict[str, Outcome]) -> Iterator[Trial]:
    """Probes are not timed, so they can share a GPU."""
    at_once = GPU_PROBES_AT_ONCE if on_gpu else 1
    for group in (trials[start : start + at_once] for start in range(0, len(trials), at_once)):
        with ThreadPoolExecutor(at_once) as pool:
            probes = list(pool.map(lambda each: each.probe(scratch), group))
        for trial, outcome in zip(group, probes, strict=True):
            if outcome is None or outcome.ending == FINISHED:
                yield trial
            else:
                lost[str(trial)] = outcome
