"""Slices whose rows lie end to end. Any rows may share one, so cutting a step is packing bins."""

import heapq
from bisect import bisect_right

from tuneguard_trainer.engine.slicing.limits import Positions, SliceLimits


class FlatCutter:
    def __init__(self, lengths: list[int], ranks: int, limits: SliceLimits) -> None:
        self._lengths, self._ranks, self._limits = lengths, ranks, limits
        self._work = list(map(limits.time.of_row, lengths))

    def work(self, positions: Positions) -> float:
        return sum(map(self._work.__getitem__, positions))

    def stands_out(self, rest: Positions) -> bool:
        """Whether the longest row spoils an even spread for a reason other than its length. Here it never does."""
        return False

    def beside_longest(self, rest: Positions, budget: int) -> list[Positions]:
        """Takes one slice for each rank out of `rest`, which is sorted shortest first: as much as the longest row."""
        lengths, work, height = self._lengths, self._work, self._work[rest[-1]]
        slices = [[rest.pop()] if rest else [] for _ in range(self._ranks)]
        for members in filter(None, slices):
            time, tokens = height - work[members[0]], budget - lengths[members[0]]
            while len(members) < self._limits.rows and (fitting := self._count_within(rest, time, tokens)):
                members.append(row := rest.pop(fitting - 1))
                time, tokens = time - work[row], tokens - lengths[row]
        return slices

    def _count_within(self, rest: Positions, time: float, tokens: int) -> int:
        in_time = bisect_right(rest, time, key=self._work.__getitem__)
        return bisect_right(rest, tokens, hi=in_time, key=self._lengths.__getitem__)

    def spread(self, rest: Positions, budget: int, rounds: int) -> list[list[Positions]]:
        """Slices of even work, in so many rounds or as few more as it takes."""
        slices = self._deal(rest, budget, rounds * self._ranks)
        if len(slices) > rounds * self._ranks:  # those that were opened late hold little
            slices = self._deal(rest, budget, len(slices))
        slices.sort(key=self.work, reverse=True)
        return [slices[start : start + self._ranks] for start in range(0, len(slices), self._ranks)]

    def _deal(self, rest: Positions, budget: int, count: int) -> list[Positions]:
        """Each row, longest first, joins the slice that has the least work so far."""
        slices: list[Positions] = [[] for _ in range(count)]
        lightest = [(0.0, 0, index) for index in range(count)]
        for row in reversed(rest):
            if not lightest or lightest[0][1] + self._lengths[row] > budget:
                for _ in range(self._ranks):
                    heapq.heappush(lightest, (0.0, 0, len(slices)))
                    slices.append([])
            work, tokens, index = heapq.heappop(lightest)
            slices[index].append(row)
            if len(slices[index]) < self._limits.rows:
                heapq.heappush(lightest, (work + self._work[row], tokens + self._lengths[row], index))
        return slices
