"""Slices whose rows are padded to the longest. Only rows of like length should share one."""

from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tuneguard_trainer.engine.slicing.limits import Positions, SliceLimits


class PaddedCutter:
    """Its methods mean what FlatCutter's do."""

    def __init__(self, lengths: list[int], ranks: int, limits: SliceLimits) -> None:
        self._lengths, self._ranks, self._limits = lengths, ranks, limits

    def work(self, positions: Positions) -> float:
        return len(positions) * self._limits.time.of_row(max(map(self._lengths.__getitem__, positions), default=0))

    def stands_out(self, rest: Positions) -> bool:
        """Dealt in turn, the last rank's rows would be far shorter than the first's."""
        first, last = self._lengths[rest[-1]], self._lengths[rest[-min(self._ranks, len(rest))]]
        return first - last > max(last, self._limits.time.overhead)

    def beside_longest(self, rest: Positions, budget: int) -> list[Positions]:
        height, slices = self.work(rest[-1:]), []
        for later_ranks in reversed(range(self._ranks)):
            fitting = min(int(height / self.work(rest[-1:])), budget // self._lengths[rest[-1]]) if rest else 0
            width = max(min(fitting, self._limits.rows, len(rest) - later_ranks), bool(rest))
            slices.append([rest.pop() for _ in range(width)])
        return slices

    def spread(self, rest: Positions, budget: int, rounds: int) -> list[list[Positions]]:
        """The ranks take the sorted rows in turn, so the cuts that suit the first rank suit them all."""
        shares = [rest[::-1][rank :: self._ranks] for rank in range(self._ranks)]
        cuts = _cheapest_cuts([self._lengths[row] for row in shares[0]], replace(self._limits, tokens=budget))
        return [[share[start:end] for share in shares] for start, end in pairwise(cuts)]


class _Opening(NamedTuple):
    """A slice that opens at row `start`. Up to `end`, the plan costs `slope * end + intercept + end**2`."""

    start: int
    last_end: int
    slope: int
    intercept: int
    best_from: int


def _cheapest_cuts(descending: list[int], limits: SliceLimits) -> list[int]:
    """The cuts with the least padded tokens plus overhead. Among equals, the fewest slices, then the most even.

    The three aims are digits of one integer, in which a slice's unevenness is the square of its rows. A later opening
    has a lower slope and reaches as far, so once it is cheaper it stays so. That makes the dynamic programme linear.
    """
    count = len(descending)
    per_slice = count**2 + 1
    per_token = per_slice * (count + 1)
    openings: deque[_Opening] = deque()
    cost, start_of = 0, [0]
    for start, length in enumerate(descending):
        end, per_row = start + 1, length * per_token
        slope = per_row - 2 * start
        intercept = cost + limits.time.overhead * per_token + per_slice - start * per_row + start**2
        best_from = end
        while openings:
            rival = openings[-1]
            best_from = min(rival.last_end + 1, -((rival.intercept - intercept) // (rival.slope - slope)))
            if best_from > rival.best_from:
                break
            openings.pop()
        width = max(min(limits.rows, limits.tokens // length), 1)
        openings.append(_Opening(start, start + width, slope, intercept, best_from))
        while len(openings) > 1 and openings[1].best_from <= end:
            openings.popleft()
        best = openings[0]
        cost = best.slope * end + best.intercept + end**2
        start_of.append(best.start)
    cuts = [count]
    while cuts[-1]:
        cuts.append(start_of[cuts[-1]])
    return cuts[::-1]
