"""Slices of generation. A slice's prompts are padded to the longest, and each needs room for the longest answer."""

import math
from typing import NamedTuple

from tuneguard_trainer.engine.slicing.costs import GenerationCost
from tuneguard_trainer.engine.slicing.limits import Positions


class GenerationLimits(NamedTuple):
    answer: int
    budget: int | None
    """In tokens, from the spec or from a remedy."""
    cost: GenerationCost | None
    may_gather: bool

    def rows(self, prompt: int, wanted: int, gathered: bool) -> int:
        in_room = self.cost.rows_within_room(prompt, self.answer, gathered) if self.cost else wanted
        return max(int(min(wanted, in_room, (self.budget or math.inf) / (prompt + self.answer))), 1)

    def gathers(self, prompt: int, wanted: int) -> bool:
        """Otherwise the ranks gather every layer for every token. That is worth half of a slice's rows."""
        has_room = self.cost is None or self.cost.rows_within_room(prompt, self.answer, gathered=True) >= 1
        return self.may_gather and has_room and 2 * self.rows(prompt, wanted, True) >= self.rows(prompt, wanted, False)


def plan_generation(prompts: list[int], ranks: int, limits: GenerationLimits) -> tuple[list[list[Positions]], bool]:
    """Rounds with a slice for each rank, the longest prompts first. Also whether the weights are gathered for them."""
    rest, rounds = sorted(range(len(prompts)), key=lambda position: -prompts[position]), []
    gathered = limits.gathers(prompts[rest[0]], math.ceil(len(rest) / ranks))
    while rest:
        count = ranks * limits.rows(prompts[rest[0]], math.ceil(len(rest) / ranks), gathered)
        rounds.append([rest[rank:count:ranks] for rank in range(ranks)])
        del rest[:count]
    return rounds, gathered
