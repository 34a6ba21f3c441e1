"""Several runs side by side: their losses, and the settings in which they differ."""

from dataclasses import dataclass
from itertools import count, product
from string import ascii_uppercase

from tuneguard.report.chart import Chart
from tuneguard.report.run import Run
from tuneguard.report.training_charts import losses_chart

TONES, DASHES = 6, 3
"""How many of each the style sheet has."""


@dataclass
class Overview:
    runs: dict[str, Run]
    """By letter, as are the styles."""
    styles: dict[str, str]
    settings: list[str]
    """Those that differ among the runs that have recorded theirs."""
    chart: Chart | None
    by_reward: bool
    """All runs have rewards, which say more than their losses."""


def overview_of(runs: list[Run]) -> Overview:
    letters = ("".join(each) for size in count(1) for each in product(ascii_uppercase, repeat=size))
    named = dict(zip(letters, runs, strict=False))
    styles = {letter: f"tone-{at % TONES} dash-{at // TONES % DASHES} run-{letter}" for at, letter in enumerate(named)}
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for each in known for name in each)
    differing = [name for name in names if len({each.get(name) for each in known}) > 1]
    by_reward = all(run.metrics for run in runs)
    return Overview(named, styles, differing, losses_chart(named, styles, by_reward), by_reward)
