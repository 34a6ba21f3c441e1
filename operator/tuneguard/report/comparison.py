"""What differs between two runs."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from tuneguard.api.quantity import readable
from tuneguard.api.records import SliceShape
from tuneguard.api.spec import Remedy
from tuneguard.report.chart import XY, Chart, bytes_axis, count_axis
from tuneguard.report.run import Run
from tuneguard.report.story import counted, events

NOTICEABLE = 0.02
MAX_PAIRS, COLUMNS = 8, 150
# After one of these the same slice needs less, which would hide what an upgrade has cost.
_SHRINKING = (Remedy.ACTIVATION_CHECKPOINTING, Remedy.OFFLOAD, Remedy.BF16)


class Change(NamedTuple):
    name: str
    before: str | None
    after: str | None


class Slice(NamedTuple):
    tokens: int
    rows: int
    remedies: tuple[Remedy, ...]
    keeps_activations: bool

    def __str__(self) -> str:
        length, uneven = divmod(self.tokens, self.rows)
        told = str(SliceShape(rows=self.rows, length=length or 1, flat_tokens=self.tokens if uneven else None))
        told += ", without checkpointing" * self.keeps_activations
        return f"{told}, after {' and '.join(self.remedies)}" if self.remedies else told


class Pair(NamedTuple):
    slice: Slice
    before: int
    after: int

    @property
    def growth(self) -> float:
        return self.after / self.before - 1

    @property
    def tone(self) -> str:
        return "bad" if self.growth >= NOTICEABLE else "good" if self.growth <= -NOTICEABLE else "plain"

    @property
    def difference(self) -> str:
        return f"{'-' if self.after < self.before else '+'}{readable(abs(self.after - self.before))}"


@dataclass
class Comparison:
    versions: list[Change] | None
    """None if a run has not recorded them. So too the settings and the options."""
    settings: list[Change] | None
    options: list[Change] | None
    tone: str = "plain"
    headline: str = "Memory cannot be compared."
    detail: str = ""
    pairs: tuple[Pair, ...] = ()
    shared: int = 0
    chart: Chart | None = None


def _changes(before: dict[str, str], after: dict[str, str]) -> list[Change] | None:
    if not (before and after):
        return None
    changes = (Change(name, before.get(name), after.get(name)) for name in before | after)
    return [change for change in changes if change.before != change.after]


def _slice_peaks(run: Run) -> dict[Slice, int]:
    """The highest over all ranks and steps, since that is the one that has to fit."""
    peaks: dict[Slice, int] = {}
    shrinking = [event for event in events(run) if event.remedy in _SHRINKING]
    for attempt, trace in run.traces.items():
        for key, peak in trace.slice_peaks.items():
            applied = {
                event.remedy
                for event in shrinking
                if event.attempt < attempt or (event.attempt == attempt and 0 < (event.recovery or 0) <= key.recoveries)
            }
            remedies = tuple(each for each in _SHRINKING if each in applied)
            piece = Slice(key.tokens, key.rows, remedies, key.keeps_activations)
            peaks[piece] = max(peak, peaks.get(piece, 0))
    return peaks


def compare(before: Run, after: Run) -> Comparison:
    found = Comparison(
        versions=_changes(before.versions, after.versions),
        settings=_changes(before.settings, after.settings),
        options=_changes(before.options, after.options),
    )
    if found.versions is not None and before.device and after.device and before.device != after.device:
        found.versions.append(Change("device", before.device, after.device))
    old, new = _slice_peaks(before), _slice_peaks(after)
    if not (old and new):
        lacking = "Run B has no" if old else "Run A has no" if new else "Neither run has a"
        found.detail = f"{lacking} record of the memory that its slices needed."
    elif before.measure != after.measure:
        found.detail = f"Run A counts {before.measure}, and run B counts {after.measure}."
    else:
        found.chart = _chart(old, new)
        _judge(found, old, new)
    return found


def _judge(found: Comparison, old: dict[Slice, int], new: dict[Slice, int]) -> None:
    pairs = [Pair(each, old[each], new[each]) for each in sorted(old.keys() & new.keys(), reverse=True)]
    if not pairs:
        found.headline = "The runs share no slice size, so memory cannot be compared at equal sizes."
        found.detail = f"The largest slice of A was {max(old)}, and that of B was {max(new)}."
        return
    largest, typical = pairs[0], median(pair.growth for pair in pairs)
    more, less = max(largest.growth, typical) >= NOTICEABLE, min(largest.growth, typical) <= -NOTICEABLE
    found.tone, verdict = {
        (True, False): ("bad", "more memory than A"),
        (False, True): ("good", "less memory than A"),
        (True, True): ("warn", "more memory than A for some, and less for others"),
        (False, False): ("plain", "about as much memory as A"),
    }[more, less]
    found.headline = f"At equal slice sizes, B needs {verdict}."
    found.detail = (
        f"For the largest slice that both ran, {largest.slice}, the peak went from {readable(largest.before)} to "
        f"{readable(largest.after)}: {largest.difference}, or {largest.growth:+.1%}."
    )
    if len(pairs) > 1:
        found.detail += f" The median change over {counted(len(pairs), 'shared size')} is {typical:+.1%}."
    shown = min(len(pairs), MAX_PAIRS)
    found.pairs = tuple(pairs[n * (len(pairs) - 1) // max(shown - 1, 1)] for n in range(shown))
    found.shared = len(pairs)


def _chart(old: dict[Slice, int], new: dict[Slice, int]) -> Chart:
    widest = max(each.tokens for each in old | new)
    x = count_axis(1.04 * widest, "tokens in the slice")
    chart = Chart("Peak memory by slice size", x, bytes_axis(max(*old.values(), *new.values())))
    chart.caption = "Each dot is the highest peak of a slice of about that size, whether or not both runs had one."

    def highest(peaks: dict[Slice, int]) -> list[XY]:
        rising = sorted(peaks.items(), key=lambda item: item[1])
        return list({each.tokens * COLUMNS // widest: (each.tokens, peak) for each, peak in rising}.values())

    chart.dots("first", highest(old), "A")
    chart.dots("second", highest(new), "B")
    return chart
