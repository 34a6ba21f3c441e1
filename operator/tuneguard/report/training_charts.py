"""The loss, the rewards and answers of GRPO, and the lengths of the rows."""

import math
from statistics import fmean

from tuneguard.report.chart import XY, Chart, Rule, count_axis, doubling_axis, number_axis
from tuneguard.report.run import Run
from tuneguard.report.story import counted
from tuneguard.storage.facts import Bin

MAX_POINTS, MAX_DOTS = 300, 60
# Of the height, so that one long row among a million can be seen.
LEAST_BAR = 0.02
# No float32 is larger, and sums of these stay finite.
_LARGEST_LOSS = 1e39
_OF_ANSWERS = (
    ("Reward", "reward", 1),
    ("Answer length, in tokens", "completions/mean_length", 1),
    ("Answers cut off, in percent", "completions/clipped_ratio", 100),
)


def _kept_losses(run: Run) -> dict[int, float]:
    """A step that was lost, or rolled back, is not part of the result."""
    starts = {attempt.number: attempt.resumed_from_step for attempt in run.attempts}
    losses: dict[int, float] = {}
    for number in sorted({*starts, *run.traces}):
        own = run.traces[number].losses if number in run.traces else {}
        if (start := starts.get(number)) is None:
            start = min(own, default=0) - 1 if own else None
        losses = {step: loss for step, loss in losses.items() if start is None or step <= start} | own
    return losses


def _finite(losses: dict[int, float]) -> list[XY]:
    return sorted((step, loss) for step, loss in losses.items() if abs(loss) < _LARGEST_LOSS)


def _groups(points: list[XY], most: int) -> list[list[XY]]:
    size = max(math.ceil(len(points) / most), 1)
    return [points[start : start + size] for start in range(0, len(points), size)]


def _means(groups: list[list[XY]]) -> list[XY]:
    return [(each[-1][0], fmean(loss for _, loss in each)) for each in groups]


def _losses(run: Run) -> tuple[dict[int, float], dict[int, float]]:
    """By step: in training, and in evaluations."""
    logged = {each.step: each.loss for each in run.history if each.loss is not None}
    evaluated = {each.step: each.eval_loss for each in run.history if each.eval_loss is not None}
    sampled, last_logged = _kept_losses(run), max(logged, default=0)
    losses = sampled if len(sampled) > len(logged) else logged | {n: sampled[n] for n in sampled if n > last_logged}
    return losses, evaluated


def _metric(run: Run, name: str, scale: int = 1) -> tuple[dict[int, float], dict[int, float]]:
    """By step: in training, and in evaluations."""

    def by_step(key: str) -> dict[int, float]:
        return {int(each["step"]): scale * each[key] for each in run.metrics if key in each}

    return by_step(name), by_step(f"eval_{name}")


def losses_chart(runs: dict[str, Run], styles: dict[str, str], by_reward: bool = False) -> Chart | None:
    """Of several runs, by their letters."""
    title, name = ("Rewards", "reward") if by_reward else ("Losses", "loss")
    found = {letter: [*map(_finite, _metric(run, name) if by_reward else _losses(run))] for letter, run in runs.items()}
    drawn = {it: (_means(_groups(a, MAX_POINTS)), _means(_groups(b, MAX_DOTS))) for it, (a, b) in found.items()}
    if not (points := [point for training, evaluations in drawn.values() for point in training + evaluations]):
        return None
    values = [loss for _, loss in points]
    chart = Chart(title, count_axis(max(step for step, _ in points), "step"), number_axis(min(values), max(values)))
    for letter, (training, evaluations) in drawn.items():
        chart.line(styles[letter], [training], letter)
        chart.dots(styles[letter], evaluations)
    chart.caption = f"A line is the {name} in training, and a dot is an evaluation."
    if absent := [letter for letter, (training, evaluations) in drawn.items() if not training + evaluations]:
        chart.caption += f" No finite {name} is on record for {', '.join(absent)}."
    return chart


def loss_chart(run: Run) -> Chart | None:
    return _course("Loss", *_losses(run))


def answer_charts(run: Run) -> list[Chart]:
    return list(filter(None, (_course(title, *_metric(run, name, scale)) for title, name, scale in _OF_ANSWERS)))


def _course(title: str, trained: dict[int, float], evaluated: dict[int, float]) -> Chart | None:
    training, evaluations = _finite(trained), _means(_groups(_finite(evaluated), MAX_DOTS))
    if not (points := training + evaluations):
        return None
    values = [value for _, value in points]
    chart = Chart(title, count_axis(max(step for step, _ in points), "step"), number_axis(min(values), max(values)))
    groups = _groups(training, MAX_POINTS)
    if len(groups) < len(training):
        highs, lows = ([(each[-1][0], pick(value for _, value in each)) for each in groups] for pick in (max, min))
        chart.areas("peak", [highs + lows[::-1]])
        chart.caption = f"The line is the mean of {len(groups[0]):,} readings at a time, and the band is their range. "
    chart.line("peak", [_means(groups)], "training")
    if len(training) <= MAX_DOTS:
        chart.dots("peak", training)
    chart.dots("second", evaluations, "evaluation")
    if training:
        (first, high), (last, low) = training[0], training[-1]
        chart.caption += f"From {high:.4g} at step {first:,} to {low:.4g} at step {last:,}. " if last > first else ""
    if broken := len(trained) + len(evaluated) - len(training) - len(_finite(evaluated)):
        chart.caption += f"Not finite, and not drawn: {counted(broken, 'reading')}."
    return chart


def length_chart(run: Run) -> Chart | None:
    if (lengths := run.lengths) is None:
        return None
    limit, bins = lengths.max_length, lengths.bins
    asked = run.attempts[0].settings.max_length if run.attempts else 0
    x = doubling_axis(min(bins[0].above, limit or math.inf), max(bins[-1].up_to, limit or 0, asked), "tokens in a row")
    chart = Chart("Row lengths", x, count_axis(1.08 * max(each.rows for each in bins)))

    def bar(each: Bin) -> list[XY]:
        left, right, top = each.above, max(each.up_to, 1.1), max(each.rows, LEAST_BAR * chart.y.high)
        return [(left, 0), (left, top), (right, top), (right, 0)]

    cut = [each for each in bins if limit and each.above >= limit]
    chart.areas("bar", (bar(each) for each in bins if each not in cut), "rows")
    chart.areas("bar cut", map(bar, cut), "longer than maxLength")
    if limit:
        chart.rules.append(Rule(x.share(limit), "note", f"maxLength {limit:,}"))
        if asked > limit:
            chart.rules.append(Rule(x.share(asked), "note", f"asked for {asked:,}", row=1))

    rows = counted(sum(each.rows for each in bins), "row")
    chart.caption = f"A sample of {rows} of {lengths.sampled_from:,}" if lengths.sampled_from else rows
    chart.caption += ", each a prompt with the longest answer allowed" if run.settings.get("method") == "grpo" else ""
    chart.caption += ", as the script's trainer holds them" if run.is_script else ""
    chart.caption += (
        f": median {lengths.median:,} tokens, 99th percentile {lengths.p99:,}, longest {lengths.longest:,}."
    )
    if limit:
        chart.caption += f" Longer than maxLength: {counted(sum(each.rows for each in cut), 'row') if cut else 'none'}."
    return chart
