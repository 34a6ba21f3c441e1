"""Memory over time, with each failure marked."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import groupby

from tuneguard.api.quantity import readable
from tuneguard.api.status import Cause
from tuneguard.report.chart import XY, Chart, Rule, bytes_axis, time_axis
from tuneguard.report.run import Run
from tuneguard.report.story import Event, counted, events
from tuneguard.report.trace import Envelope, Point, Trace, highest_peak

# In percent of the width. Marks that are closer than this share a label.
MARK_WIDTH = 7
# The share of the width that is left between the attempts.
GAP = 0.015
MAX_DOTS = 60
_MARKS = {
    "recovered": "out of memory, went on",
    "oom": "out of memory, attempt ended",
    "other": "attempt ended otherwise",
}


class Clock:
    """Lays the attempts end to end, so that a night in a queue does not squeeze them into a corner."""

    def __init__(self, run: Run) -> None:
        self._traces = run.traces
        spans = {number: trace.ended - trace.began for number, trace in run.traces.items()}
        numbers = sorted({*spans, *(attempt.number for attempt in run.attempts)})
        gap = max(sum(spans.values()), 1) * GAP / len(numbers)
        self._starts, self.total = {}, 0.0
        for number in numbers:
            self._starts[number] = self.total
            self.total += spans.get(number, 0) + gap

    def at(self, attempt: int, time: float) -> float:
        return self._starts[attempt] + time - self._traces[attempt].began

    def of(self, event: Event, on_host: bool) -> float:
        if (trace := self._traces.get(event.attempt)) is None:
            return self._starts[event.attempt]
        time = trace.time_of_recovery(event.recovery) if event.recovery else trace.ended
        if on_host and event.recovery and event.cause is Cause.HOST_OOM:
            time = trace.host_spike_before(time)
        return self.at(event.attempt, time)


def memory_charts(run: Run) -> list[Chart]:
    charts = []
    if samples := run.highest_by_rank:
        top, ranks = samples[0], len(samples)
        chart = _chart(run, "GPU memory" if top.device == "cuda" else "Memory", on_host=False)
        chart.caption = f"It counts {run.measure}{f', on the fullest of {ranks:,} ranks' if ranks > 1 else ''}. "
        chart.caption += f"The highest peak was {readable(top.peak)}, at step {top.step:,}"
        if ranks > 1:
            chart.caption += f" on rank {top.rank}; rank {samples[-1].rank} stayed within {readable(samples[-1].peak)}"
        chart.caption += ". The floor is what stays in use between steps."
        if top.limit and top.device == "cpu":
            chart.caption += " The limit lies deviceMemoryLimit above the loaded model."
        charts.append(chart)
    if (fullest := max(run.traces.values(), key=_host_peak, default=None)) and fullest.container:
        chart = _chart(run, "Host memory", on_host=True)
        chart.caption = "It counts all processes of a node, less page cache, and can miss a short spike. "
        chart.caption += f"The highest reading was {readable(_host_peak(fullest))}"
        chart.caption += f", on node {fullest.node} of {counted(fullest.nodes, 'node')}." if fullest.nodes > 1 else "."
        if not samples:
            chart.caption += " No rank reported a step, so there are no figures for a device or a slice."
        charts.append(chart)
    return charts


def _host_peak(trace: Trace) -> int:
    return highest_peak(trace.container)


def _stretches(run: Run, clock: Clock, on_host: bool) -> list[list[Point]]:
    """One for each attempt, on the clock. However many attempts there are, the points are few."""
    timed = [
        [
            point._replace(time=clock.at(attempt, point.time))
            for point in (trace.container if on_host else trace.steps.points)
        ]
        for attempt, trace in run.traces.items()
    ]
    envelope = Envelope()
    for position, point in enumerate(point for points in timed for point in points):
        envelope.add(position, point)
    ends = [points[-1].time for points in timed if points]
    return [list(each) for _, each in groupby(envelope.points, lambda point: bisect_left(ends, point.time))]


def _chart(run: Run, title: str, on_host: bool) -> Chart:
    clock = Clock(run)
    stretches = _stretches(run, clock, on_host)
    points = [point for stretch in stretches for point in stretch]
    most = max(max(point.peak, point.limit or 0, point.reserved or 0) for point in points)
    chart = Chart(title, time_axis(max(clock.total, 1), "running time"), bytes_axis(most))

    def series(figure: Callable[[Point], int | None]) -> list[list[XY]]:
        return [[(point.time, value) for point in each if (value := figure(point))] for each in stretches]

    peaks, floors = series(lambda point: point.peak), series(lambda point: point.floor)
    chart.areas("peak", ([*above, *reversed(below)] for above, below in zip(peaks, floors, strict=True)))
    chart.areas("floor", ([(each[0][0], 0), *each, (each[-1][0], 0)] for each in floors if each))
    chart.line("reserved", series(lambda point: point.reserved), "reserved")
    chart.line("floor", floors, "floor")
    chart.line("peak", peaks, "peak")
    if len(points) <= MAX_DOTS:
        chart.dots("peak", (point for each in peaks for point in each))
    if limits := [point for each in series(lambda point: point.limit) for point in each]:
        first, last = readable(int(limits[0][1])), readable(int(limits[-1][1]))
        label = f"limit, {last}" if first == last else f"limit, from {first} to {last}"
        chart.line("limit", [[(0, limits[0][1]), *limits, (chart.x.high, limits[-1][1])]], label)
    _mark(chart, [(chart.x.share(clock.of(event, on_host)), event) for event in events(run)])
    return chart


def _mark(chart: Chart, placed: list[tuple[float, Event]]) -> None:
    groups: list[list[tuple[float, Event]]] = []
    for x, event in placed:
        if not groups or x - groups[-1][0][0] >= MARK_WIDTH * (1 if len(groups[-1]) == 1 else 2):
            groups.append([])
        groups[-1].append((x, event))
        chart.legend[f"mark {event.style}"] = _MARKS[event.style]
    for (x, first), *others in groups:
        lines = {(round(at, 1), event.style) for at, event in others}
        chart.rules += [Rule(at, style) for at, style in sorted(lines)]
        label = f"{first.number}\N{EN DASH}{others[-1][1].number}" if others else str(first.number)
        chart.rules.append(Rule(x, first.style, label, first.message))
