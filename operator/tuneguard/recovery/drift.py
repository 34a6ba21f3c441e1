"""Tells a leak from warm-up, noise and long rows, and forecasts when it will exhaust the memory.

The floor is what is in use between steps. The swing is the most that a step has needed above its floor, which depends
on the data. Memory runs out when the two together reach the limit, so the headroom is what they leave of it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import median
from typing import NamedTuple

PARTS = 4
# Libraries' caches, such as FSDP's for each new shape, fill slowly and by a few megabytes.
LEAST_RISE = 16 * 2**20
STRIDES = [4**power for power in range(10)]


class Window(NamedTuple):
    points: int
    evenness: float
    """Of the rise over all parts, each must add this share. Warm-up flattens out, and a cache fills in a jump."""
    share: float
    """Of the headroom, the rise must take this share."""


WINDOWS = (Window(8, 0.2, 0.1), Window(16, 0.2, 0.1))
# For a leak that would be over before a longer window has filled. Single steps prove little, so it asks for more.
SHORTEST = Window(4, 0.3, 0.2)


class Point(NamedTuple):
    step: int
    time: float
    floor: int


class Rise(NamedTuple):
    start: Point
    size: int
    per_step: float
    seconds_per_step: float
    least_share: float


@dataclass(frozen=True)
class Drift:
    """A floor that keeps rising, fast enough to matter."""

    bytes_per_step: float
    seconds_per_step: float
    steps: int
    """For how long it has risen."""
    share: float
    """How much it has taken of the headroom that there was."""
    steps_left: float

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_per_step / self.seconds_per_step

    @property
    def seconds_left(self) -> float:
        return self.steps_left * self.seconds_per_step


def _steady_rise(points: Sequence[Point], window: Window) -> Rise | None:
    if len(points) < window.points:
        return None
    size, recent = window.points // PARTS, points[-window.points :]
    # Minima ignore what a step happens to leave behind.
    lows = [min(recent[at : at + size], key=lambda point: point.floor) for at in range(0, window.points, size)]
    first, last = lows[0], lows[-1]
    rise = last.floor - first.floor
    if rise <= 0 or any(later.floor - earlier.floor < window.evenness * rise for earlier, later in pairwise(lows)):
        return None
    rising = recent[size:]  # it may have begun within the first part
    slopes = [(later.floor - each.floor) / (later.step - each.step) for each, later in combinations(rising, 2)]
    per_step = max(median(slopes), rise / (recent[-1].step - first.step) / 2)
    pace = (recent[-1].time - first.time) / (recent[-1].step - first.step)
    steady = min(recent[-1].floor - first.floor, per_step * (recent[-1].step - first.step))  # less a jump at the end
    return Rise(first, int(steady), per_step, max(pace, 1e-6), window.share)


class Floor:
    """One kind of memory. Points at several strides show fast and slow leaks alike, in constant space."""

    def __init__(self, least_headroom: float) -> None:
        """With less headroom than this share of the limit, the allocator's own creep would pass for a leak."""
        self._least_headroom = least_headroom
        self._points: dict[int, deque[Point]] = {stride: deque(maxlen=WINDOWS[-1].points) for stride in STRIDES}
        self._rises: dict[int, list[Rise]] = {}
        self._count = 0
        self._began: Point | None = None

    def add(self, point: Point, swing: int, limit: int) -> Drift | None:
        """The points must come in the order of their steps."""
        for stride, points in self._points.items():
            if self._count % stride:
                break
            points.append(point)
            windows = (SHORTEST, *WINDOWS) if stride == 1 else WINDOWS
            self._rises[stride] = [rise for window in windows if (rise := _steady_rise(list(points), window))]
        self._count += 1

        def headroom(start: Point) -> float:
            return max(limit - swing - start.floor, self._least_headroom * limit, 1)

        rises = [
            rise
            for found in self._rises.values()
            for rise in found
            if min(rise.size, point.floor - rise.start.floor)
            >= max(rise.least_share * headroom(rise.start), LEAST_RISE)
        ]
        if not rises:
            self._began = None
            return None
        self._began = began = min(self._began or point, *(rise.start for rise in rises))
        # The longest rise tells the rate best, unless the leak has plainly grown since.
        longest, shortest = (pick(rises, key=lambda rise: rise.start) for pick in (min, max))
        per_step = shortest.per_step if shortest.per_step > 2 * longest.per_step else longest.per_step
        taken = point.floor - began.floor
        return Drift(
            bytes_per_step=per_step,
            seconds_per_step=longest.seconds_per_step,
            steps=point.step - began.step,
            share=taken / headroom(began),
            steps_left=max(headroom(began) - taken, 0) / per_step,
        )
