"""Boils an attempt's timelines down, as they are read, to what a page can show."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tuneguard.api.timeline import ContainerSample, StepSample
from tuneguard.storage.output import read_timeline

MAX_POINTS = 600


class Point(NamedTuple):
    time: float
    peak: int
    floor: int
    limit: int | None
    reserved: int | None = None

    def worst(self, other: "Point") -> "Point":
        return Point(
            time=max(self.time, other.time),
            peak=max(self.peak, other.peak),
            floor=max(self.floor, other.floor),
            limit=min(filter(None, (self.limit, other.limit)), default=None),
            reserved=max(filter(None, (self.reserved, other.reserved)), default=None),
        )


class Envelope:
    """Joins the points of one position, and ever more neighbours as the points become many. No peak is lost."""

    def __init__(self) -> None:
        self._width = 1
        self._points: dict[int, Point] = {}

    def add(self, position: int, point: Point) -> None:
        self._join(position // self._width, point)
        while len(self._points) > MAX_POINTS:
            narrow, self._points, self._width = self._points, {}, self._width * 2
            for key, each in narrow.items():
                self._join(key // 2, each)

    def _join(self, key: int, point: Point) -> None:
        earlier = self._points.get(key)
        self._points[key] = earlier.worst(point) if earlier else point

    @property
    def points(self) -> list[Point]:
        return sorted(self._points.values(), key=lambda point: point.time)


class SliceKey(NamedTuple):
    rows: int
    tokens: int
    recoveries: int
    keeps_activations: bool = False
    """By the job's own choice."""


class Work(NamedTuple):
    """Of one step."""

    tokens: int
    padded_tokens: int
    seconds: float
    waiting_seconds: float | None


@dataclass
class Trace:
    began: float = float("inf")
    ended: float = float("-inf")
    steps: Envelope = field(default_factory=Envelope)
    """For each step, the worst of all ranks."""
    container: list[Point] = field(default_factory=list)
    """Of the node that had the highest peak."""
    node: int = 0
    nodes: int = 0
    highest: dict[int, StepSample] = field(default_factory=dict)
    """By rank."""
    losses: dict[int, float] = field(default_factory=dict)
    work: dict[int, Work] = field(default_factory=dict)
    """By step."""
    slice_peaks: dict[SliceKey, int] = field(default_factory=dict)
    recovered_by: dict[int, float] = field(default_factory=dict)
    """For a number of recoveries, the time of the first sample that had that many."""

    def time_of_recovery(self, number: int) -> float:
        return min((time for count, time in self.recovered_by.items() if count >= number), default=self.ended)

    def host_spike_before(self, time: float) -> float:
        """When the node was fullest, within the step that ended at `time`."""
        since = max((point.time for point in self.steps.points if point.time < time), default=self.began)
        within = (point for point in self.container if since < point.time <= time)
        spike = max(within, key=lambda point: point.peak, default=None)
        return spike.time if spike else time

    def _add_step(self, sample: StepSample) -> None:
        self.steps.add(sample.step, Point(sample.time, sample.peak, sample.floor, sample.limit, sample.reserved))
        if sample.peak > self.highest.setdefault(sample.rank, sample).peak:
            self.highest[sample.rank] = sample
        if sample.loss is not None:
            self.losses[sample.step] = sample.loss
        if sample.rank == 0 and sample.seconds and sample.seconds > 0 and 0 < sample.tokens <= sample.padded_tokens:
            self.work[sample.step] = Work(sample.tokens, sample.padded_tokens, sample.seconds, sample.waiting_seconds)
        if sample.slice and sample.slice_peak:
            key = SliceKey(sample.slice.rows, sample.slice.tokens, sample.recoveries, sample.slice.recomputes is False)
            self.slice_peaks[key] = max(sample.slice_peak, self.slice_peaks.get(key, 0))
        self.recovered_by.setdefault(sample.recoveries, sample.time)

    def add_node(self, node: int, path: Path) -> None:
        envelope = Envelope()
        for position, sample in enumerate(read_timeline(path)):
            self.began, self.ended = min(self.began, sample.time), max(self.ended, sample.time)
            if isinstance(sample, ContainerSample):
                envelope.add(position, Point(sample.time, sample.peak, sample.floor, sample.limit))
            else:
                self._add_step(sample)
        self.nodes += 1
        if highest_peak(envelope.points) > highest_peak(self.container):
            self.container, self.node = envelope.points, node


def highest_peak(points: Iterable[Point]) -> int:
    return max((point.peak for point in points), default=0)


def read_trace(timelines: list[tuple[int, Path]]) -> Trace | None:
    trace = Trace()
    for node, path in timelines:
        trace.add_node(node, path)
    return trace if trace.began <= trace.ended else None
