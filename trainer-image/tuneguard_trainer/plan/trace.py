"""Runs slices through the job's trainer on fake tensors, and records what is held from moment to moment."""

import copy
import gc
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedModel

from tuneguard.api.base import BadInput
from tuneguard.api.records import Activity
from tuneguard.api.spec import Remedy
from tuneguard.api.status import Settings
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.compat.fake_tensors import FakeTensors
from tuneguard_trainer.compat.gpu_kernels import as_on_a_gpu
from tuneguard_trainer.compat.models import layers
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.data.tokens import Row
from tuneguard_trainer.engine.reference import ReferenceTrainer
from tuneguard_trainer.engine.slicing.limits import Layout, SliceLimits, slice_limits
from tuneguard_trainer.engine.trainer import Turn
from tuneguard_trainer.models.flat_rows import without_adapter
from tuneguard_trainer.models.long_rows import Fetch, Thrift, remedies_for
from tuneguard_trainer.plan.weightless import planned_dtype, weightless_trainer
from tuneguard_trainer.resources.sizes import ADAM_STATES, Sizes, sizes_of, trained_dtype
from tuneguard_trainer.rollout.frozen import copies_reference
from tuneguard_trainer.runtime.errors import as_bad_input

Shapes = tuple[tuple[tuple[int, ...], torch.dtype], ...]


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    elements: int
    dtype: torch.dtype
    """As it is stored. A sharded job may compute in another."""
    trained: bool
    block: int | None
    """The block that it is gathered with, or None if it is not in one."""

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class Moment:
    activations: int
    """The most bytes since the moment before, apart from weights and finished gradients."""
    block: int | None
    backward: bool
    finished: Weight | None
    """The weight whose gradient is complete at its end."""


@dataclass(frozen=True)
class Update:
    state: int
    scratch: int


class Generation(NamedTuple):
    reading: list[Moment]
    """Of the pass over the prompts."""
    last_token: list[Moment]
    cache: int
    """Its bytes by then."""


class Tracer:
    def __init__(self, recipe: Recipe, on_gpu: bool, folder: Path) -> None:
        spec, base = recipe.spec, recipe.base
        self.on_gpu, self.compute = on_gpu, planned_dtype(spec, on_gpu)
        self._subject = f"Cannot trace {base.source} without its weights"
        self._fakes = FakeTensors()
        self._updates: dict[Shapes, Update] = {}
        self._traces: dict[object, list[Moment]] = {}
        self._remedies: Collection[Remedy] = ()
        self.stowed_bytes = 0
        """The most that offloadActivations took off the device, in any slice that was traced so far."""
        with self._faking():
            self._trainer = weightless_trainer(recipe, on_gpu, folder)
            model = self._trainer.model
            self._trained = trained_dtype(spec, self.compute)
            self._sizes = sizes_of(model, self.compute, base.stored_dtype, self._trained, state_width=0)
            self._blocks = _blocks(model)
            block_of = {each: index for index, block in enumerate(self._blocks) for each in block.parameters()}
            self._weights = {
                each: Weight(tuple(each.shape), each.numel(), each.dtype, each.requires_grad, block_of.get(each))
                for each in model.parameters()
            }
            if isinstance(self._trainer, ReferenceTrainer) or spec.model.quantization:  # modules that they replaced
                gc.collect()
            self.model_bytes = self._fakes.live
            """With the buffers, and the scales of quantized weights."""
            if spec.distributed.strategy != "ddp" and spec.model.master_weights:
                for each in filter(torch.is_floating_point, model.parameters()):  # as they are gathered
                    each.data = each.data.to(self.compute)
        self._at_rest = self._fakes.live
        self.weights = list(self._weights.values())
        self.hidden_size: int = model.config.get_text_config().hidden_size
        self.optimizer: str = self._trainer.args.optim.value
        self.parameters: int = model.get_nb_trainable_parameters()[1] if spec.lora else model.num_parameters()
        frozen = recipe.reward_parameters + self.parameters * copies_reference(spec, base)
        self.frozen_bytes = frozen * self.compute.itemsize // (spec.ranks if spec.shards_weights else 1)
        """Of the reference's copy and the reward models, on one device."""

    def with_remedies(self, remedies: Collection[Remedy]) -> Self:
        """The same model, with its layers run as tileLayers or offloadActivations would."""
        other = copy.copy(self)
        other._remedies, other._traces, other.stowed_bytes = remedies, {}, 0
        return other

    @property
    def model_takes(self) -> list[Remedy]:
        return remedies_for(self._trainer)

    @cached_property
    def sizes(self) -> Sizes:
        if "paged" in self.optimizer:  # its memory comes from the driver, where no trace can follow
            return replace(self._sizes, state_width=ADAM_STATES * (1 if "8bit" in self.optimizer else 4))
        state = self.update((each.shape, self._trained) for each in self.weights if each.trained).state
        return replace(self._sizes, state_width=state / self._sizes.trained)

    @contextmanager
    def _faking(self) -> Iterator[None]:
        try:
            with self._fakes, as_on_a_gpu() if self.on_gpu else nullcontext():
                yield
        except BadInput:
            raise
        except Exception as error:  # the model's code may raise anything
            raise BadInput(f"{self._subject}: {type(error).__name__}: {error}") from error

    @property
    def layout(self) -> Layout:
        return self._trainer.layout

    @property
    def has_used_every_weight(self) -> bool:
        """Whether each trained weight got a gradient, in each slice that was traced so far."""
        trained = sum(each.trained for each in self.weights)
        return all(sum(bool(each.finished) for each in moments) == trained for moments in self._traces.values())

    def limits(self, settings: Settings, activity: Activity) -> SliceLimits:
        return slice_limits(settings, activity, self._trainer.time_cost, self.layout)

    def trace(self, rows: list[Row], training: bool = True, recomputes: bool | None = None) -> list[Moment]:
        """With `recomputes` False, a job that has activation checkpointing runs this slice without."""
        sizes = ((row.label, *((len(each), each.trained) for each in row.sequences)) for row in rows)
        if (key := (training, recomputes is False, *sizes)) not in self._traces:
            try:
                with self._faking():
                    self._traces[key] = self._run(rows, training, recomputes)
            except BadInput:
                if not self.layout.flat:
                    raise
                self._trainer.layout = self._trainer.padded_layout  # as the job would, when its test fails
                return self.trace(rows, training, recomputes)
        return self._traces[key]

    def _run(self, rows: list[Row], training: bool, recomputes: bool | None) -> list[Moment]:
        if self._fakes.live > self._at_rest:  # garbage that is collected midway would hide as much of the slice
            gc.collect()
            self._at_rest = self._fakes.live
        trainer, recorder = self._trainer, _Recorder(self._fakes)
        trainer.loop.thrift = Thrift(self._remedies, recorder.stow)
        # Enough for the ids of two padded sequences a row.
        self._fakes.most_real_integers = max(4 * len(rows) * max(row.length for row in rows), 2**16)
        with (
            recorder.watching(self._blocks, self._weights),
            overriding(trainer.accelerator, backward=recorder.run_back),
        ):
            whole = Turn(list(range(len(rows))), recomputes)
            trainer.run_slices(rows, [whole], Activity.TRAIN if training else Activity.EVAL, scale=0)
            recorder.enter(None)
        self.stowed_bytes = max(self.stowed_bytes, recorder.stowed_bytes)
        return recorder.moments

    def trace_generation(self, rows: int, prompt: int, length: int) -> Generation:
        """For prompts of so many tokens, one of them padded, that are answered up to `length`."""
        model = self._trainer.model.eval()
        takes = inspect.signature(without_adapter(model).forward).parameters
        options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})

        def run(new: int, whole: int, **cache: object) -> Any:
            mask = torch.ones(rows, whole, dtype=torch.long)
            mask[0, 0] = whole == 1
            return model(
                input_ids=torch.ones(rows, new, dtype=torch.long), attention_mask=mask, **options, **cache
            ).cache

        def recorded(recorder: _Recorder, work: Callable[[], object]) -> list[Moment]:
            self._fakes.take_peak()
            with recorder.watching(self._blocks, {}):
                work()
                recorder.enter(None)
            return recorder.moments

        gc.collect()
        self._fakes.most_real_integers = max(4 * rows * length, 2**16)
        with self._faking(), torch.no_grad():
            first, second, floor = _Recorder(self._fakes), _Recorder(self._fakes), self._fakes.live
            with self._trainer.accelerator.autocast():
                reading = recorded(first, partial(run, prompt, prompt))
                cache = run(max(length - 1, 1), max(length - 1, 1))
                last_token = recorded(second, partial(run, 1, max(length, 2), cache=cache))
            return Generation(reading, last_token, self._fakes.live - floor)

    def update(self, shapes: Iterable[tuple[tuple[int, ...], torch.dtype]]) -> Update:
        """What the job's optimizer keeps for tensors of these shapes, and what more it needs for a moment."""
        key = tuple(shapes)
        if key not in self._updates:
            with self._faking(), as_bad_input(f"training.args.optim: cannot plan {self.optimizer}", Exception):
                self._updates[key] = self._step(key)
        return self._updates[key]

    def _step(self, shapes: Shapes) -> Update:
        tensors = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape, dtype in shapes]
        for each in tensors:
            each.grad = torch.empty_like(each)
        kind, options = self._trainer.get_optimizer_cls_and_kwargs(self._trainer.args, self._trainer.model)
        before = self._fakes.live
        optimizer = kind(tensors, **options)
        for group in optimizer.param_groups:
            if self.on_gpu and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # torch's choice on a GPU
        getattr(optimizer, "train", lambda: None)()
        self._fakes.take_peak()
        optimizer.step()
        return Update(self._fakes.live - before, self._fakes.take_peak() - self._fakes.live)


def _blocks(model: PreTrainedModel) -> list[torch.nn.Module]:
    """As accelerate wraps them, in the order in which they run. The head, with what is tied to it, stays gathered."""
    plain = without_adapter(model)
    embedding, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    found = layers(plain)
    alone = not tied and not any(embedding in set(each.modules()) for each in found)
    return [embedding, *found] if alone else found


class _Recorder:
    def __init__(self, fakes: FakeTensors) -> None:
        self.moments: list[Moment] = []
        self.backward, self.stowed_bytes = False, 0
        self._fakes, self._floor = fakes, fakes.live
        self._block: int | None = None
        fakes.take_peak()

    def enter(self, block: int | None, *_: Any) -> None:
        self._close(None)
        self._block = block

    def stow(self, tensor: torch.Tensor) -> Fetch:
        self.stowed_bytes += tensor.nbytes
        return partial(torch.empty, tensor.shape, dtype=tensor.dtype)

    def run_back(self, loss: torch.Tensor, **_: object) -> None:
        self.enter(None)
        self.backward = True
        loss.backward()

    def _close(self, finished: Weight | None) -> None:
        self.moments.append(Moment(self._fakes.take_peak() - self._floor, self._block, self.backward, finished))

    def _leave(self, block: int, module: Any, inputs: Any, output: Any) -> None:
        if not self.backward:  # else it is being recomputed
            self.enter(None)
            first = output[0] if isinstance(output, tuple | list) else output
            if torch.is_tensor(first) and first.requires_grad:
                first.register_hook(partial(self.enter, block))

    def _finish(self, weight: Weight, parameter: torch.Tensor) -> None:
        """Where a gradient goes from here is the strategy's business."""
        self._close(weight)
        parameter.grad = None
        self._fakes.take_peak()

    @contextmanager
    def watching(self, blocks: list[torch.nn.Module], weights: dict[Any, Weight]) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, block in enumerate(blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self.enter, index)))
                hooks.enter_context(block.register_forward_hook(partial(self._leave, index)))
            for parameter, weight in weights.items():
                if weight.trained:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._finish, weight)))
            yield
