"""What generating a step's answers takes, from traces of the model with its key-value cache."""

import math

from tuneguard.api.records import SliceShape, Stage
from tuneguard_trainer.engine.slicing.costs import GenerationCost
from tuneguard_trainer.engine.slicing.generation import GenerationLimits
from tuneguard_trainer.plan.estimate import Estimator, Peak
from tuneguard_trainer.plan.trace import Moment
from tuneguard_trainer.plan.workload import MOST_TOKENS, RowMaker
from tuneguard_trainer.resources.host import shard_count
from tuneguard_trainer.resources.sizes import FLOAT32

LOGIT_COPIES, SORTED_LOGIT_COPIES = 4, 7
"""In float32, beside the model's own: those that drawing a token takes, and the further ones of a filter that sorts."""


def generation_cost(job: Estimator, longest: RowMaker) -> GenerationCost:
    """A line through a narrow slice and a wide one, both of the longest prompts."""
    spec, tracer, prompt = job.spec, job.tracer, max(longest.length - longest.answer, 1)
    few, many = 2, max(min(spec.rows_per_rank, MOST_TOKENS // longest.length), 4)

    def growth(moments: list[Moment]) -> int:
        held = job.footprint.during(moments, follows_another=False)
        return max(each.total for each in held) - job.footprint.between_steps()

    narrow, wide = (tracer.trace_generation(rows, prompt, longest.length) for rows in (few, many))
    reading = (growth(wide.reading) - growth(narrow.reading)) / (many - few)
    last = (growth(wide.last_token) - growth(narrow.last_token)) / (many - few)
    args, vocabulary = spec.training.args, longest.recipe.base.vocabulary
    sorts = args.get("top_p") not in (None, 1) or "typical_p" in (args.get("generation_kwargs") or {})
    whole = sum(each.elements * min(each.dtype.itemsize, tracer.compute.itemsize) for each in tracer.weights)
    return GenerationCost(
        fixed=int(max(growth(narrow.reading) - few * reading, growth(narrow.last_token) - few * last, 0)),
        per_row=vocabulary * FLOAT32 * (LOGIT_COPIES + SORTED_LOGIT_COPIES * sorts),
        per_prompt_token=reading / prompt,
        per_token=last / longest.length,
        cached_per_token=wide.cache / many / longest.length,
        gathering=whole if spec.shards_weights and (shard_count(spec) > 1 or spec.distributed.offload) else 0,
    )


def generation_peak(job: Estimator, cost: GenerationCost, longest: RowMaker, rows: int | None = None) -> Peak:
    """Of the fullest slice that the job would cut, or of one with so many rows and sharded weights."""
    spec, prompt, answer = job.spec, max(longest.length - longest.answer, 1), longest.answer
    may_gather = (
        rows is None and spec.shards_weights and spec.training.args.get("ds3_gather_for_generation") is not False
    )
    limits = GenerationLimits(answer, spec.training.token_budget, cost, may_gather)
    gathered = limits.gathers(prompt, spec.rows_per_rank)
    rows = rows or limits.rows(prompt, spec.rows_per_rank, gathered)
    is_reading = cost.per_prompt_token * prompt > cost.per_token * longest.length
    cache = math.ceil(rows * cost.cached_per_token * (prompt if is_reading else longest.length))
    rest = job.footprint.at_update()
    parts = rest.model_copy(
        update={
            "gradients": 0,
            "optimizer": job.footprint.between_steps() - rest.weights - rest.buffers,
            "buffers": rest.buffers + cost.gathering * gathered,
            "activations": cost.fixed + math.ceil(rows * cost.of_row(prompt, answer)) - cache,
            "cache": cache,
        }
    )
    return Peak(parts, "generation", SliceShape(rows=rows, length=longest.length, stage=Stage.GENERATION))
