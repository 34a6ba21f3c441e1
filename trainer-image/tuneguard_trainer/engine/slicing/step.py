"""Plans a step as rounds. In a round each rank runs one slice, and the round lasts as long as its slowest slice."""

import math
from typing import NamedTuple

from tuneguard_trainer.engine.slicing.flat import FlatCutter
from tuneguard_trainer.engine.slicing.limits import Positions, SliceLimits
from tuneguard_trainer.engine.slicing.padded import PaddedCutter


class Round(NamedTuple):
    slices: list[Positions]
    """By rank. Every rank has one, since each slice takes part in collectives."""
    recomputes: bool
    """The same on all ranks: ZeRO-3 gathers a layer's weights once more to recompute it."""
    times: list[float]
    """By rank, as the cost model has them."""


def plan_step(lengths: list[int], ranks: int, limits: SliceLimits) -> list[Round]:
    """The faster of narrow slices that keep their activations, and wide ones that recompute them.

    The longest rows come first, so that a step that cannot fit fails early.
    """
    planner = _Planner(lengths, ranks, limits)
    budgets = sorted({limits.tokens, int(min(limits.tokens, limits.recompute_above))} - {0})
    return min(map(planner.within, budgets), key=time_of)


def time_of(rounds: list[Round]) -> float:
    return sum(max(each.times) for each in rounds)


class _Planner:
    def __init__(self, lengths: list[int], ranks: int, limits: SliceLimits) -> None:
        self._lengths, self._ranks, self._limits = lengths, ranks, limits
        self._cutter = (FlatCutter if limits.layout.flat else PaddedCutter)(lengths, ranks, limits)

    def within(self, budget: int) -> list[Round]:
        """A row that is above the budget, or above an even share, gets a round that the other ranks fill up."""
        lengths, ranks, limits, cutter = self._lengths, self._ranks, self._limits, self._cutter
        rest, tokens, cut = sorted(range(len(lengths)), key=lambda row: (lengths[row], -row)), sum(lengths), []
        while rest:
            rounds = math.ceil(max(tokens / budget, len(rest) / limits.rows) / ranks)
            longest = lengths[rest[-1]]
            if longest <= budget and (ranks == 1 or not (longest * ranks * rounds > tokens or cutter.stands_out(rest))):
                cut += cutter.spread(rest, budget, rounds)
                break
            cut.append(cutter.beside_longest(rest, budget if longest <= budget else limits.tokens))
            tokens -= sum(lengths[row] for members in cut[-1] for row in members)
        return self._joined([self._round(slices) for slices in cut])

    def _joined(self, rounds: list[Round]) -> list[Round]:
        """A round joins the one before it if that is allowed and faster."""
        kept = rounds[:1]
        for later in rounds[1:]:
            pairs = zip(_by_time(kept[-1]), reversed(_by_time(later)), strict=True)
            slices = [first + second for first, second in pairs]
            if all(map(self._is_allowed, slices)):
                joined = self._round([sorted(each, key=self._lengths.__getitem__, reverse=True) for each in slices])
                if time_of([joined]) < time_of([kept[-1], later]):
                    kept[-1] = joined
                    continue
            kept.append(later)
        return kept

    def _tokens(self, positions: Positions) -> int:
        return self._limits.layout.tokens([self._lengths[row] for row in positions])

    def _is_allowed(self, positions: Positions) -> bool:
        rows = len(positions)
        return rows <= 1 or (rows <= self._limits.rows and self._tokens(positions) <= self._limits.tokens)

    def _round(self, slices: list[Positions]) -> Round:
        recomputes = max(map(self._tokens, slices)) > self._limits.recompute_above
        times = [self._limits.time.of_slice(self._cutter.work(each), recomputes) for each in slices]
        return Round(slices, recomputes, times)


def _by_time(one: Round) -> list[Positions]:
    """The slowest first."""
    return [one.slices[rank] for rank in sorted(range(len(one.slices)), key=one.times.__getitem__, reverse=True)]
