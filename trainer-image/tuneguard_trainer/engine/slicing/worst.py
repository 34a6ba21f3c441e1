"""Finds the slices that will need the most memory, from the rows' lengths alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuneguard_trainer.engine.slicing.costs import IN_PROPORTION, MemoryCost
from tuneguard_trainer.engine.slicing.limits import SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step, time_of

SEARCHED_STEPS = 128
AS_GOOD_AS = 0.9
"""A slice with this share of another's needs stands in for it. The allocator's margin covers the rest."""


class Needs(NamedTuple):
    """What a slice's memory grows with."""

    tokens: int
    scores: int
    """Of attention. Only some kernels keep them."""
    answers: int
    """The tokens that the loss scores, each against the whole vocabulary."""


@dataclass(frozen=True)
class WorstSlice:
    step: int
    numbers: list[int]
    """Its rows, the longest first."""
    needs: Needs
    recomputes: bool
    follows_another: bool
    """An earlier slice of its step will have left gradients in memory."""
    time: float


class Search(NamedTuple):
    slices: list[WorstSlice]
    """Together they have the most of each need: among slices that recompute, and among those that do not."""
    largest_later: list[WorstSlice]
    """The same, in tokens alone, among those that follow another."""
    step_time: float
    """The mean."""


def worst_slices(
    steps: Iterable[tuple[int, list[int]]],
    row_lengths: NDArray[np.integer],
    row_answers: NDArray[np.integer],
    ranks: int,
    limits: SliceLimits,
) -> Search:
    worst: dict[tuple[bool, int], WorstSlice] = {}
    later: dict[bool, WorstSlice] = {}
    times = []
    for step, numbers in _likeliest(list(steps), row_lengths, row_answers):
        lengths, answers = row_lengths[numbers].tolist(), row_answers[numbers].tolist()
        rounds = plan_step(lengths, ranks, limits)
        times.append(time_of(rounds))
        for index, (slices, recomputes, slice_times) in enumerate(rounds):
            for positions, time in zip(slices, slice_times, strict=True):
                if not positions:
                    continue
                needs = _needs([lengths[row] for row in positions], sum(answers[row] for row in positions), limits)
                found = WorstSlice(step, [numbers[row] for row in positions], needs, recomputes, index > 0, time)
                for need, amount in enumerate(needs):
                    rival = worst.setdefault((recomputes, need), found)
                    if (amount, needs, index > 0) > (rival.needs[need], rival.needs, rival.follows_another):
                        worst[recomputes, need] = found
                if index and needs > later.setdefault(recomputes, found).needs:
                    later[recomputes] = found
    chosen: list[WorstSlice] = []
    for (recomputes, need), each in worst.items():
        if all(other.needs[need] < each.needs[need] for other in chosen if other.recomputes == recomputes):
            chosen.append(each)
    return Search(chosen, list(later.values()), fmean(times[:SEARCHED_STEPS] or [0]))


def worth_rehearsing(search: Search, cost: MemoryCost | None, keeps_scores: bool) -> tuple[list[WorstSlice], bool]:
    """The fullest first, and as many more as take no longer than a step. Also whether that leaves none out."""

    def needs(each: WorstSlice) -> Needs:
        return each.needs if keeps_scores else each.needs._replace(scores=0)

    def fullness(each: WorstSlice) -> tuple[float, Needs, bool]:
        """A curve is traced on the longest rows. Where the scores are kept, shorter ones need far less."""
        size = (cost.curve(each.recomputes) if cost else IN_PROPORTION).bytes_for(each.needs.tokens)
        return size * (each.needs.scores / each.needs.tokens if keeps_scores else 1), each.needs, each.follows_another

    def covers(one: WorstSlice, other: WorstSlice) -> bool:
        enough = all(has >= AS_GOOD_AS * wanted for has, wanted in zip(needs(one), needs(other), strict=True))
        return enough and one.recomputes <= other.recomputes and one.follows_another >= other.follows_another

    chosen: list[WorstSlice] = []
    found = search.slices + search.largest_later
    unbeaten = [each for each in found if not any(covers(one, each) and not covers(each, one) for one in found)]
    for each in sorted(unbeaten or found, key=fullness, reverse=True):
        if any(covers(one, each) for one in chosen):
            continue
        if chosen and sum(one.time for one in chosen) + each.time > search.step_time:
            return chosen, False
        chosen.append(each)
    return chosen, True


def _likeliest(
    steps: list[tuple[int, list[int]]], lengths: NDArray[np.integer], answers: NDArray[np.integer]
) -> list[tuple[int, list[int]]]:
    """The first steps, and those with the most tokens, the longest rows and the most answers. Planning all is slow."""
    if len(steps) <= SEARCHED_STEPS:
        return steps
    rows = np.concatenate([numbers for _, numbers in steps])
    starts = np.cumsum([0, *(len(numbers) for _, numbers in steps[:-1])])
    figures = ((np.add, lengths), (np.maximum, lengths), (np.add, answers))
    highest = (np.argsort(-join.reduceat(each[rows].astype(np.int64), starts), kind="stable") for join, each in figures)
    chosen = set(range(SEARCHED_STEPS)).union(*(each[:SEARCHED_STEPS].tolist() for each in highest))
    return [steps[index] for index in sorted(chosen)]


def _needs(lengths: list[int], answers: int, limits: SliceLimits) -> Needs:
    tokens = limits.layout.tokens(lengths)
    return Needs(tokens, sum(each * each for each in lengths) if limits.layout.flat else tokens * lengths[0], answers)
