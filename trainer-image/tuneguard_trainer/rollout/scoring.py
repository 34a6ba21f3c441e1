"""Scores a step's answers in slices: with the reward functions, with the reward models, and with the reference."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from tuneguard.api.base import BadInput
from tuneguard.api.records import Activity, SliceShape, Stage
from tuneguard.api.status import Cause
from tuneguard_trainer.compat.grpo import per_token
from tuneguard_trainer.compat.sharding import without_zero_init
from tuneguard_trainer.data.prompts import columns_of
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.loop import Batch, Slice
from tuneguard_trainer.engine.slicing.limits import Layout, Positions, slice_limits
from tuneguard_trainer.engine.slicing.step import plan_step
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.base import CAUSAL_LM, SEQ_CLS, BaseModel
from tuneguard_trainer.models.flat_rows import laid_flat, without_adapter
from tuneguard_trainer.models.strategies import reshard
from tuneguard_trainer.rollout.answers import Answer, padded
from tuneguard_trainer.rollout.frozen import RewardModel, copies_reference, load_frozen, place
from tuneguard_trainer.rollout.functions import Logged, RewardFunction
from tuneguard_trainer.runtime.errors import Stopped

log = logging.getLogger("tuneguard")


class Scorer:
    """Every rank calls its methods with the whole step, does a share of the work, and gets all the results."""

    def __init__(
        self,
        trainer: SlicedTrainer,
        context: Context,
        base: BaseModel,
        found: dict[str, RewardModel],
        dtype: torch.dtype,
    ) -> None:
        spec, ranks, inputs = context.spec, context.ranks, context.launch.inputs
        self._trainer, self._context = trainer, context
        self._functions = {str(each): RewardFunction(each, inputs) for each in spec.named_rewards if each.function}
        self._models: dict[RewardModel, torch.nn.Module] = {}
        for each in found.values():
            with each.as_subject():
                self._models[each] = load_frozen(spec, each.base, SEQ_CLS, dtype, ranks)
            place(self._models[each], spec, ranks)
        self._reference = load_frozen(spec, base, CAUSAL_LM, dtype, ranks) if copies_reference(spec, base) else None
        if self._reference is not None:
            trainer.give_head_to(without_adapter(self._reference))
            place(self._reference, spec, ranks)

    def rewards(self, groups: list[list[Answer]], activity: Activity) -> tuple[torch.Tensor, list[Logged]]:
        """By group, answer and reward. Also what each rank's functions have logged."""
        retrier, answers = self._trainer.engine.retrier, list(chain(*groups))
        columns, logged = retrier.run(partial(self._call_functions, groups, activity))
        for each in self._models:
            rows = list(map(each.row, answers))
            columns[each.entry] = retrier.run(partial(self._ask_model, each, rows, activity))
            if not all(map(math.isfinite, columns[each.entry])):
                raise self._refusal(f"rewards: {each.entry} gave an answer a score that is not finite", activity)
        scores = torch.tensor([columns[entry] for entry in self._context.spec.rewards or ()], dtype=torch.float32)
        return scores.T.reshape(len(groups), len(groups[0]), -1), logged

    def reference_logps(self, rows: list[Row], activity: Activity) -> list[np.ndarray]:
        """For each token of a row but the first."""
        trainer, layout = self._trainer, self._trainer.layout
        model = trainer.model if self._reference is None else self._reference

        def compute(batch: Batch) -> list[np.ndarray]:
            with laid_flat(model, layout.multiple) if layout.flat else nullcontext():
                return list(per_token(model, batch).log_probs.float().cpu().numpy())

        trainer.model_wrapped.eval()
        # Under ZeRO-3, TRL's head would take the copy's weights for ZeRO's.
        with trainer.model.disable_adapter() if self._reference is None else without_zero_init():
            try:
                found = self._per_row(rows, layout, activity, compute)
            finally:
                reshard(trainer.model)  # peft switches on the weights that it finds in the model
        return [logps[: len(row.first) - 1] for logps, row in zip(found, rows, strict=True)]

    def rehearse(self, rows: list[Row], activity: Activity) -> None:
        """A reward model gets as many tokens as the rows have, though its tokenizer may make more or fewer of them."""

        def first_round(layout: Layout) -> list[Row]:
            return [rows[position] for each in self._plan(rows, layout)[0] for position in each]

        for each in self._models:
            made_up = ([token % each.base.vocabulary for token in row.first.input_ids] for row in first_round(Layout()))
            self._ask_model(each, [each.within_context(Tokens(ids, ids)) for ids in made_up], activity)
        if self._trainer.beta:
            self.reference_logps(first_round(self._trainer.layout), activity)

    def _call_functions(
        self, groups: list[list[Answer]], activity: Activity
    ) -> tuple[dict[str, list[float]], list[Logged]]:
        ranks, data, logged, fault = self._context.ranks, self._trainer.data, Logged(), None
        own = groups[len(groups) * ranks.rank // ranks.size : len(groups) * (ranks.rank + 1) // ranks.size]
        scores: dict[str, list[float]] = {entry: [] for entry in self._functions}
        for part in _within(own, self._trainer.engine.retrier.settings.scoring_budget):
            answers = list(chain(*part))
            lengths = list(map(len, answers))
            shape = SliceShape(rows=len(part), length=max(lengths), flat_tokens=sum(lengths), stage=Stage.SCORING)
            self._context.reporter.begin(activity, shape, timed=False)
            try:
                for entry, function in self._functions.items():
                    scores[entry] += function(answers, columns_of(data), self._trainer.state, logged, len(part) > 1)
            except BadInput as error:
                log.error("%s", error, exc_info=error.__cause__)
                fault = str(error)
                break
        everyones, logs, faults = zip(*ranks.gather((scores, logged, fault)), strict=True)
        if fault := next(filter(None, faults), None):
            raise self._refusal(fault, activity)
        return {entry: [score for each in everyones for score in each[entry]] for entry in scores}, list(logs)

    def _refusal(self, fault: str, activity: Activity) -> BaseException:
        """All ranks raise it, so they can commit the last step together."""
        done = self._trainer.state.global_step
        told = f"At step {done + 1:,}, {fault}" if activity is Activity.TRAIN else f"In an evaluation, {fault}"
        return Stopped(Cause.USER_ERROR, told) if self._trainer.may_stop_in(activity) else BadInput(told)

    def _ask_model(self, named: RewardModel, rows: list[Row], activity: Activity) -> list[float]:
        def compute(batch: Batch) -> Any:
            ids = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, named.padding)
            scored = self._models[named](input_ids=ids, attention_mask=batch["attention_mask"])
            return scored.logits[:, 0].tolist()

        return self._per_row(rows, Layout(), activity, compute)

    def _plan(self, rows: list[Row], layout: Layout) -> list[list[Positions]]:
        limits = slice_limits(self._trainer.engine.retrier.settings, Stage.SCORING, self._trainer.time_cost, layout)
        return [each.slices for each in plan_step(layout.lengths_of(rows), self._context.ranks.size, limits)]

    def _per_row(
        self, rows: list[Row], layout: Layout, activity: Activity, compute: Callable[[Batch], Any]
    ) -> list[Any]:
        trainer, ranks = self._trainer, self._context.ranks

        def of(positions: Positions) -> Slice:
            members = [rows[position] for position in positions] or [rows[0].truncated(2)]
            shape = layout.shape(members).model_copy(update={"stage": Stage.SCORING})
            return Slice(
                positions, shape, 0, partial(padded, members, 1 if layout.flat else layout.multiple, ranks.device)
            )

        slices = [of(each[ranks.rank]) for each in self._plan(rows, layout)]
        with torch.no_grad(), trainer.accelerator.autocast():
            found = trainer.loop.run(
                slices, activity, lambda piece: compute(piece.batch()), trainer.may_stop_in(activity)
            )
        pairs = (zip(piece.positions, values, strict=False) for piece, values in zip(slices, found, strict=True))
        return ranks.in_order(dict(chain(*pairs)))


def _within(groups: list[list[Answer]], budget: int | None) -> list[list[list[Answer]]]:
    """A function always gets whole groups, since it may compare their answers."""
    parts: list[list[list[Answer]]] = []
    room = -math.inf
    for group in groups:
        if (tokens := sum(map(len, group))) > room:
            parts.append([])
            room = budget or math.inf
        parts[-1].append(group)
        room -= tokens
    return parts
