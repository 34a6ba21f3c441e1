"""The geometry of a chart. Places are percentages of the plot: it fits any width, and its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

XY = tuple[float, float]
MAX_TICKS = 5
_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


@dataclass
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    title: str = ""
    logarithmic: bool = False

    def share(self, value: float) -> float:
        low, high = self.low, self.high
        if self.logarithmic:
            low, high, value = (math.log(max(each, low)) for each in (low, high, value))
        return 100 * (value - low) / (high - low)


def _stride(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / MAX_TICKS))
    return next(each * power for each in (1, 2, 5, 10) if span / (each * power) <= MAX_TICKS)


def _axis(low: float, high: float, stride: float, label: Callable[[float], str], title: str = "") -> Axis:
    values = (n * stride for n in range(math.ceil(low / stride), math.floor(high / stride + 1e-9) + 1))
    return Axis(low, high, {value: label(value) for value in values}, title)


def _short(count: float) -> str:
    for size, unit in ((1e6, "M"), (1e4, "k")):
        if count >= size:
            return f"{count / (1e6 if unit == 'M' else 1e3):g}{unit}"
    return f"{count:,.0f}"


def count_axis(most: float, title: str = "") -> Axis:
    most = max(most, 1)
    return _axis(0, most, max(_stride(most), 1), _short, title)


def number_axis(low: float, high: float) -> Axis:
    margin = 0.08 * max(high - low, abs(high) * 1e-3, 1e-6)
    low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    return _axis(low, high, _stride(high - low), lambda value: f"{value:.5g}")


def bytes_axis(most: float) -> Axis:
    high = max(most, 2**20) * 1.08
    size, unit = next(each for each in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB")) if high >= each[0])
    return _axis(0, high, _stride(high / size) * size, lambda value: f"{value / size:g} {unit}" if value else "0")


def time_axis(seconds: float, title: str) -> Axis:
    stride = (
        next((each for each in _SECONDS if seconds / each <= MAX_TICKS), None) or _stride(seconds / 86_400) * 86_400
    )
    size, unit = next(each for each in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if stride >= each[0])
    return _axis(0, seconds, stride, lambda value: f"{value / size:g} {unit}" if value else "0", title)


def doubling_axis(least: float, most: float, title: str) -> Axis:
    first, last = math.floor(math.log2(max(least, 1))), math.ceil(math.log2(max(most, least, 1) * 1.05))
    powers = range(last, first - 1, -math.ceil((last - first) / MAX_TICKS))
    return Axis(2**first, 2**last, {2**power: f"{2**power:,}" for power in powers}, title, logarithmic=True)


class Shape(NamedTuple):
    style: str
    path: str


class Rule(NamedTuple):
    """An upright line, with a label above it."""

    x: float
    style: str
    label: str = ""
    tip: str = ""
    row: int = 0


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    caption: str = ""
    shapes: list[Shape] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    """By style."""

    def _places(self, points: Iterable[XY]) -> list[str]:
        return [f"{self.x.share(x):.2f} {100 - self.y.share(y):.2f}" for x, y in points]

    def _draw(self, style: str, paths: Iterable[str], label: str = "") -> None:
        if path := "".join(paths):
            self.shapes.append(Shape(style, path))
            if label:
                self.legend[style] = label

    def line(self, style: str, stretches: Iterable[Sequence[XY]], label: str = "") -> None:
        """A stretch of one point shows as a dot."""
        self._draw(f"line {style}", (f"M{'L'.join(self._places(each))}h0" for each in stretches if each), label)

    def dots(self, style: str, points: Iterable[XY], label: str = "") -> None:
        self._draw(f"dots {style}", (f"M{place}h0" for place in self._places(points)), label)

    def areas(self, style: str, outlines: Iterable[Sequence[XY]], label: str = "") -> None:
        self._draw(f"area {style}", (f"M{'L'.join(self._places(each))}Z" for each in outlines if each), label)
