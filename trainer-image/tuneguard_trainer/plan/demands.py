"""The slices that will need the most memory, as the job's own slicer cuts them."""

from dataclasses import replace

from tuneguard.api.records import Activity
from tuneguard.api.status import Settings
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.engine.slicing.limits import SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step
from tuneguard_trainer.engine.slicing.worst import worst_slices
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import MOST_TOKENS, Demand, RowMaker, Workload


def worst_demands(workload: Workload, settings: Settings, tracer: Tracer) -> list[Demand]:
    data, recipe, held_out = workload.data, workload.longest.recipe, workload.longest_held_out
    training, evaluating = (tracer.limits(settings, each) for each in (Activity.TRAIN, Activity.EVAL))
    if data is None:
        demands = _of_made_up(workload.longest, training)
    else:
        steps = list(recipe.schedule(len(data.train)).steps_to_search(0))
        demands = _of_data(data.train, steps, recipe.spec.ranks, training)
    if settings.recompute_above is None:
        demands = [replace(each, recomputes=None) for each in demands]
    if data and data.eval and recipe.evaluates:
        steps = list(enumerate(Schedule(len(data.eval), recipe.spec.batch_size)))
        evaluated = _of_data(data.eval, steps, recipe.spec.ranks, evaluating)
    else:
        evaluated = _of_made_up(held_out, evaluating) if held_out else []
    return demands + [Demand(each.rows, training=False) for each in evaluated]


def _of_data(source: Rows, steps: list[tuple[int, list[int]]], ranks: int, limits: SliceLimits) -> list[Demand]:
    """A smaller slice can need more, if it finds the gradients of its step's earlier slices in memory."""
    steps = [(step, numbers * source.copies) for step, numbers in steps]
    search = worst_slices(steps, limits.layout.lengths(*source.cut_lengths), source.answer_lengths, ranks, limits)
    return [
        Demand(source.at_their_longest(each.numbers), each.follows_another, recomputes=each.recomputes)
        for each in (*search.slices, *search.largest_later)
    ]


def _of_made_up(maker: RowMaker, limits: SliceLimits) -> list[Demand]:
    spec, (length,) = maker.recipe.spec, limits.layout.lengths_of(maker.rows(1))
    rounds = plan_step([length] * min(spec.rows_per_rank, MOST_TOKENS // length + 1), 1, limits)
    widest = {each.recomputes: len(each.slices[0]) for each in sorted(rounds, key=lambda each: len(each.slices[0]))}
    return [Demand(maker.rows(rows), len(rounds) > 1, recomputes=recomputes) for recomputes, rows in widest.items()]
