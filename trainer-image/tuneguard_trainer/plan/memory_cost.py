"""Fits the cost model's memory curves to traces. `plan` and the job both size their slices by them."""

from dataclasses import replace

from tuneguard.recovery.start import chooses_recomputation, first_settings
from tuneguard_trainer.engine.slicing.costs import MemoryCost, MemoryCurve
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.generation import generation_cost
from tuneguard_trainer.plan.room import Limits
from tuneguard_trainer.plan.workload import MOST_TOKENS, Demand, RowMaker

MOST_GUESSES, CLOSE_ENOUGH = 3, 0.05
BETWEEN_TRACES = 0.98
"""Of the room. A size between two that were traced may need a little more than the line between them says."""
MALLOC_WASTE = 2
"""Resident bytes for each byte in tensors, when glibc's malloc is left to itself. Measured on SmolLM2-135M."""


def memory_cost(job: Estimator, densest: RowMaker, longest: RowMaker, limits: Limits) -> MemoryCost:
    """One trace is enough for a job whose largest slice fits as it is. Any other takes about five."""
    spec, curves = job.spec, _Curves(job, densest)
    room = int((min(each.usable(job) for each in limits) - job.footprint.between_steps()) * BETWEEN_TRACES)
    recomputes = bool(first_settings(spec).activation_checkpointing)
    generation = generation_cost(job, longest) if spec.longest_answer else None

    def fitted(room: int, may_keep: bool) -> MemoryCost:
        first = curves.around(room, recomputes and not may_keep)
        needs_both = recomputes and may_keep and first.tokens_within(room) < curves.largest
        second = curves.around(room, True) if needs_both else first
        return MemoryCost(first, second, room, curves.largest, generation=generation and replace(generation, room=room))

    if job.tracer.on_gpu or spec.device_memory_limit is not None:
        return fitted(room, chooses_recomputation(spec))
    # What a recomputing layer frees lies between tensors that stay, so the heap grows almost as if nothing were freed.
    exact = fitted(room // MALLOC_WASTE, may_keep=True)
    wasted = exact.keeping.times(MALLOC_WASTE), exact.recomputing.times(MALLOC_WASTE).at_least(exact.keeping)
    wasteful = MemoryCost(*wasted, room, curves.largest, generation=exact.generation)
    if wasteful.budget(recomputes) >= curves.longest:
        return wasteful
    return replace(fitted(room, chooses_recomputation(spec)), needs_thrifty_malloc=True)


class _Curves:
    def __init__(self, job: Estimator, densest: RowMaker) -> None:
        self._job, self._densest = job, densest
        spec, settings, layout = job.spec, first_settings(job.spec), job.tracer.layout
        (self.longest,) = layout.lengths_of(densest.rows(1))
        share, in_budget = spec.rows_per_rank, -(-settings.token_budget // self.longest)
        self._most_rows = max(min(settings.micro_batch_size, share, in_budget, MOST_TOKENS // self.longest), 1)
        self.largest = layout.tokens([self.longest] * self._most_rows)

    def around(self, room: int, recomputes: bool) -> MemoryCurve:
        """It is most exact where it reaches `room`."""
        traced = {self.largest: self._trace(self._most_rows * self.longest, recomputes)[1]}
        if traced[self.largest] > room:
            traced[0] = self._trace(2, recomputes)[1]
            for _ in range(MOST_GUESSES):
                guess = MemoryCurve.through(traced).tokens_within(room)
                if any(abs(guess - tokens) <= CLOSE_ENOUGH * guess for tokens in traced):
                    break
                tokens, growth = self._trace(guess, recomputes)
                traced[tokens] = growth
        return MemoryCurve.through(traced)

    def _trace(self, tokens: int, recomputes: bool) -> tuple[int, int]:
        """The tokens of the worst slice within so many, and what it adds to the memory between steps."""
        job, spec, layout = self._job, self._job.spec, self._job.tracer.layout
        maker = self._densest if tokens >= self.longest else self._densest.stretched_to(max(tokens, 2))
        rows = maker.rows(max(tokens // self.longest, 1))
        peak = job.in_slice(Demand(rows, follows_another=spec.rows_per_step > spec.ranks, recomputes=recomputes))
        return layout.tokens(layout.lengths_of(rows[:1]) * len(rows)), peak.total - job.footprint.between_steps()
