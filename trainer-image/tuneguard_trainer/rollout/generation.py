"""Generates a step's answers in slices, with transformers' `generate`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, StoppingCriteriaList

from tuneguard.api.records import Activity, SliceShape, Stage
from tuneguard_trainer.compat.generation import drawing_with, kept_whole
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.engine.engine import Engine
from tuneguard_trainer.engine.flat_check import sees_padding
from tuneguard_trainer.engine.slicing.generation import GenerationLimits, plan_generation
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.flat_rows import without_adapter
from tuneguard_trainer.models.strategies import reshard
from tuneguard_trainer.rollout.draws import Draws, Key
from tuneguard_trainer.runtime.user_warnings import warn

PASSES_BETWEEN_CHECKS = 16
REHEARSED_PIECE = 64
"""The rehearsal fills the cache so many tokens at a time."""
# cuDNN keeps a graph in host memory for each length that it meets, so growing answers would be a leak.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Request(NamedTuple):
    prompt: list[int]
    key: Key


class Generator:
    def __init__(self, trainer: SlicedTrainer) -> None:
        self._trainer, self._engine = trainer, trainer.engine
        self._config: GenerationConfig = copy.deepcopy(trainer.generation_config)
        self._config.use_cache = True
        self._may_pad = not any(self._engine.context.ranks.gather(sees_padding(trainer)))
        if not self._may_pad:
            warn("The model does not ignore padding, so it generates one answer at a time, which is slower.")

    def answers(self, requests: list[Request], limit: int, activity: Activity) -> list[list[int]]:
        """Every rank gets them all. An answer includes the token that ends it."""
        ranks, found = self._engine.context.ranks, dict[int, list[int]]()
        rounds, gathered = self._plan(requests, limit)
        with self._generating(requests[0], limit, activity, gathered) as watch:
            for slices in rounds:
                # A rank without a row repeats another's, since a sharded model runs on all ranks or on none.
                members = [requests[position] for position in slices[ranks.rank] or slices[0]]
                self._announce(members, limit, activity)
                found |= zip(slices[ranks.rank], self._generate(members, watch, max_new_tokens=limit), strict=False)
                if watch.must_stop:
                    break
        return ranks.in_order(found)

    def rehearse(self, requests: list[Request], limit: int, activity: Activity) -> None:
        """The first slice is the fullest. Its prompts are read, and then its cache is filled to the last token."""
        ((first, *_), *_), gathered = self._plan(requests, limit)
        members = [requests[position] for position in first]
        answered = [each._replace(prompt=each.prompt + each.prompt[-1:] * (limit - 1)) for each in members]
        piece = min(len(members[0].prompt), REHEARSED_PIECE)
        with self._generating(requests[0], limit, activity, gathered) as watch:
            self._announce(members, limit, activity)
            self._generate(members, watch, max_new_tokens=1)
            if getattr(self._trainer.model.config.get_text_config(), "num_attention_heads", 0):  # else nothing grows
                self._generate(answered, watch, max_new_tokens=1, prefill_chunk_size=piece)

    def _plan(self, requests: list[Request], limit: int) -> tuple[list[list[list[int]]], bool]:
        engine = self._engine
        spec, lowered = engine.context.spec, engine.retrier.settings.generation_budget
        may_gather = spec.shards_weights and self._trainer.args.ds3_gather_for_generation and lowered is None
        budget = min(filter(None, (lowered, spec.training.token_budget)), default=None) if self._may_pad else 1
        limits = GenerationLimits(limit, budget, engine.generation_cost, may_gather)
        return plan_generation([len(each.prompt) for each in requests], engine.context.ranks.size, limits)

    def _announce(self, members: list[Request], limit: int, activity: Activity) -> None:
        shape = SliceShape(rows=len(members), length=len(members[0].prompt) + limit, stage=Stage.GENERATION)
        self._engine.context.reporter.begin(activity, shape)

    @contextmanager
    def _generating(self, first: Request, limit: int, activity: Activity, gathered: bool) -> Iterator["_Watch"]:
        trainer, engine = self._trainer, self._engine
        watch = _Watch(
            engine, trainer.may_stop_in(activity), in_lockstep=engine.context.spec.shards_weights and not gathered
        )
        self._announce([first], limit, activity)
        trainer.model_wrapped.eval()  # dropout would draw from the rank's random numbers
        with (
            kept_whole(trainer) if gathered else nullcontext(),
            trainer.model.get_input_embeddings().register_forward_pre_hook(watch.before_pass),
            # The model's own would fill in what is not set, such as a time limit or a search with beams.
            overriding(without_adapter(trainer.model), generation_config=GenerationConfig()),
            trainer.accelerator.autocast(),
            sdpa_kernel(_KERNELS),
        ):
            yield watch
        reshard(trainer.model)
        if watch.must_stop:
            engine.stop.check()

    def _generate(self, members: list[Request], watch: "_Watch", **options: Any) -> list[list[int]]:
        trainer, width = self._trainer, len(members[0].prompt)
        tensor = partial(torch.tensor, device=trainer.args.device)
        # Padded with its own first token, a prompt holds no other for a repetition penalty to see.
        ids = tensor([each.prompt[:1] * (width - len(each.prompt)) + each.prompt for each in members])
        mask = tensor([[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in members])
        config = copy.deepcopy(self._config)
        config.update(**options)
        with drawing_with(without_adapter(trainer.model), Draws([each.key for each in members])):
            whole = trainer.model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=config,
                stopping_criteria=StoppingCriteriaList([watch.stops]),
                synced_gpus=watch.in_lockstep,
            )
        watch.await_the_others()
        ends = set(trainer.eos_token_ids)
        return [
            answer[: next((index + 1 for index, token in enumerate(answer) if token in ends), None)]
            for answer in whole[:, width:].tolist()
        ]


class _Watch:
    """A slice may outlast a pod's grace period. So every few tokens, the ranks tell each other whether to stop."""

    def __init__(self, engine: Engine, may_stop: bool, in_lockstep: bool) -> None:
        self._engine, self._may_stop, self._passes = engine, may_stop, 0
        self.in_lockstep, self.must_stop = in_lockstep, False

    def before_pass(self, *_: object) -> None:
        self._passes += 1
        if self._passes % PASSES_BETWEEN_CHECKS == 1:
            self._confer(is_busy=True)

    def stops(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(ids),), self.must_stop, device=ids.device)

    def await_the_others(self) -> None:
        self._passes = 0
        while self._confer(is_busy=False):
            pass

    def _confer(self, is_busy: bool) -> bool:
        """Returns whether any rank is still generating."""
        context = self._engine.context
        context.reporter.publish()
        busy, stopping = context.ranks.total([is_busy, self._may_stop and self._engine.stop.is_asked])
        self.must_stop = stopping > 0
        return busy > 0
