"""How fast the job trains, and what slows it down."""

import math

from tuneguard.report.chart import Chart, count_axis
from tuneguard.report.run import Run

MAX_POINTS, MAX_DOTS = 300, 60


def speed_chart(run: Run) -> Chart | None:
    """A step that ran twice counts as it ran last."""
    steps = sorted({step: work for _, it in sorted(run.traces.items()) for step, work in it.work.items()}.items())
    if not steps:
        return None
    size = math.ceil(len(steps) / MAX_POINTS)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    points = [(it[-1][0], sum(work.tokens for _, work in it) / sum(work.seconds for _, work in it)) for it in groups]
    chart = Chart("Tokens a second", count_axis(steps[-1][0], "step"), count_axis(max(speed for _, speed in points)))
    chart.line("peak", [points])
    if len(points) <= MAX_DOTS:
        chart.dots("peak", points)

    works = [work for _, work in steps]
    tokens, seconds = sum(work.tokens for work in works), sum(work.seconds for work in works)
    useful = tokens / sum(work.padded_tokens for work in works)
    chart.caption = (
        f"{tokens / seconds:,.0f} tokens a second over all ranks, not counting evaluations and saves. "
        f"{useful:.1%} of the tokens that ran were the data's own, and the rest were padding."
    )
    if waited := sum(work.waiting_seconds or 0 for work in works):
        chart.caption += f" The mean rank waited {waited:,.1f} s for the others: {waited / seconds:.1%} of the time."
    return chart
