"""Fills the templates. The page has no script, and its policy lets it load nothing."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tuneguard.api.quantity import readable
from tuneguard.report import story
from tuneguard.report.comparison import compare
from tuneguard.report.memory_charts import memory_charts
from tuneguard.report.overview import overview_of
from tuneguard.report.run import Run
from tuneguard.report.speed_chart import speed_chart
from tuneguard.report.training_charts import answer_charts, length_chart, loss_chart

MAX_TEXT = 2000


def _shown(value: object) -> object:
    """Control characters, and those that turn text around, are spelled out."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return round(value, 2) if isinstance(value, float) else value
    text = value if len(value) <= MAX_TEXT else f"{value[:MAX_TEXT]}\N{HORIZONTAL ELLIPSIS}"
    return "".join(char if char.isprintable() or char.isspace() else ascii(char)[1:-1] for char in text)


def render(run: Run, other: Run | None = None, *more: Run) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"readable": readable, "counted": story.counted, "grouped": "{:,}".format}
    templates.globals |= {
        "story": story,
        "memory_charts": memory_charts,
        "loss_chart": loss_chart,
        "answer_charts": answer_charts,
        "speed_chart": speed_chart,
        "length_chart": length_chart,
    }
    style = files(__package__).joinpath("templates/style.css").read_text(encoding="utf-8")
    return templates.get_template("page.html").render(
        run=run,
        other=other,
        overview=overview_of([run, other, *more]) if other else None,
        comparison=compare(run, other) if other and not more else None,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=version("tuneguard"),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
