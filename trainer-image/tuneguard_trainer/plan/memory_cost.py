"""Fits the cost model's memory curves to traces. `plan` and the job both size their slices by them."""

from tuneguard.recovery.start import chooses_recomputation, first_settings
from tuneguard_trainer.engine.slicing.costs import MemoryCost, MemoryCurve
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.room import Limits
from tuneguard_trainer.plan.workload import MOST_TOKENS, Demand, RowMaker

MOST_GUESSES, CLOSE_ENOUGH = 3, 0.05
BETWEEN_TRACES = 0.98
"""Of the room. A size between two that were traced may need a little more than the line between them says."""


def memory_cost(job: Estimator, densest: RowMaker, limits: Limits) -> MemoryCost:
    """One trace is enough for a job whose largest slice fits as it is. Any other takes about five."""
    spec, settings, layout = job.spec, first_settings(job.spec), job.tracer.layout
    (longest,) = layout.lengths_of(densest.rows(1))
    rows = min(settings.micro_batch_size, -(-spec.batch_size // spec.ranks), -(-settings.token_budget // longest))
    rows = max(min(rows, MOST_TOKENS // longest), 1)
    is_choice, rest = chooses_recomputation(spec), job.footprint.between_steps()

    def trace(tokens: int, recomputes: bool | None) -> tuple[int, int]:
        """The tokens of the worst slice within so many, and what it adds to the memory between steps."""
        maker = densest if tokens >= longest else densest.stretched_to(max(tokens, 2))
        demand = Demand(maker.rows(max(tokens // longest, 1)), spec.batch_size > spec.ranks, recomputes=recomputes)
        size = layout.tokens(layout.lengths_of(demand.rows[:1]) * len(demand.rows))
        return size, job.in_slice(demand).total - rest

    first_kind = False if is_choice else None
    largest, _ = trace(rows * longest, first_kind)
    room = int((min(each.usable(job) for each in limits) - rest) * BETWEEN_TRACES)

    def curve(recomputes: bool | None) -> MemoryCurve:
        traced = {largest: trace(rows * longest, recomputes)[1]}
        if traced[largest] > room:
            traced[0] = trace(2, first_kind)[1]
            for _ in range(MOST_GUESSES):
                guess = MemoryCurve.through(traced).tokens_within(room)
                if any(abs(guess - tokens) <= CLOSE_ENOUGH * guess for tokens in traced):
                    break
                tokens, growth = trace(guess, recomputes)
                traced[tokens] = growth
        return MemoryCurve.through(traced)

    first = curve(first_kind)
    needs_both = is_choice and first.tokens_within(room) < largest
    return MemoryCost(first, curve(True) if needs_both else first, room, largest)
