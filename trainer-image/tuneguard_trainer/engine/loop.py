"""The one loop over slices. A slice is a micro-batch whose size can change without changing the step's gradient.

The library's trainer gives the mean loss of a slice. Weighted by the slice's share of the step's items (its trained
tokens, or its rows), those means add up to the mean over the whole step.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from tuneguard.api.records import Activity, SliceShape
from tuneguard_trainer.compat.models import keeping_activations
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.compat.sharding import set_sync_gradients
from tuneguard_trainer.engine.step_memory import StepMeter
from tuneguard_trainer.engine.stopping import StopRequests
from tuneguard_trainer.models.long_rows import Thrift
from tuneguard_trainer.runtime.heartbeat import Reporter

Batch = dict[str, Any]
T = TypeVar("T")

COUPLED_DPO_LOSSES = {"sft", "aot", "aot_unpaired"}
"""These sort or average over a batch's rows, so their value would depend on the slices."""


@dataclass(frozen=True)
class Slice:
    positions: Sequence[int]
    """Of its rows, among those that were cut. A filler, which keeps a rank in step with the others, has none."""
    shape: SliceShape
    weight: float
    batch: Callable[[], Batch]
    """Called once the heartbeat names the slice, since making it can run out of memory too."""
    idle: float = 0
    """The share of its round for which the other ranks' slices are longer, by the cost model."""


class SliceLoop:
    def __init__(
        self, trainer: Trainer, reporter: Reporter, stop: StopRequests | None = None, meter: StepMeter | None = None
    ) -> None:
        self._trainer, self._reporter, self._stop, self._meter = trainer, reporter, stop, meter
        self.thrift = Thrift()
        self.waited = 0.0
        """The seconds for which this rank has waited for the others, before slices and within them."""

    def run(
        self, slices: list[Slice], activity: Activity, work: Callable[[Slice], T], may_stop: bool = True
    ) -> list[T]:
        results = []
        for piece in slices:
            self._reporter.begin(activity, piece.shape)
            if may_stop and self._stop:
                began = time.monotonic()
                self._stop.check()
                self.waited += time.monotonic() - began
            # A slice that may keep its activations is small enough as it is.
            with nullcontext() if piece.shape.recomputes is False else self.thrift.applied_to(self._trainer.model):
                results.append(work(piece))
        return results

    def train(self, slices: list[Slice], step: Callable[[Slice], T], ends_step: bool, may_stop: bool = True) -> list[T]:
        """`step` calls the library's `training_step`. With `ends_step`, the update follows the last slice."""

        def accumulate(piece: Slice) -> T:
            is_last, model, began = piece is slices[-1], self._trainer.model_wrapped, time.monotonic()
            set_sync_gradients(self._trainer.accelerator, ends_step and is_last)
            if isinstance(model, FSDPModule):  # hybrid sharding then reduces across nodes once a step
                model.set_requires_all_reduce(is_last)
            with (
                self._meter.measuring(piece.shape) if self._meter else nullcontext(),
                nullcontext() if is_last else self.without_all_reduce(),
                keeping_activations(self._trainer.model) if piece.shape.recomputes is False else nullcontext(),
                self._loss_times(piece.weight),
            ):
                result = step(piece)
            if is_last or not isinstance(model, DistributedDataParallel):  # no clock sees a wait inside a collective
                self.waited += piece.idle * (time.monotonic() - began)
            self._reporter.slice_fitted(piece.shape)
            return result

        return self.run(slices, Activity.TRAIN, accumulate, may_stop)

    def without_all_reduce(self) -> AbstractContextManager[None]:
        """Only for DDP. FSDP2 must reduce after every slice: without that it keeps whole, unsharded gradients."""
        model = self._trainer.model_wrapped
        return model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()

    def _loss_times(self, weight: float) -> AbstractContextManager[None]:
        loss_of = self._trainer.compute_loss
        if weight == 1:
            return nullcontext()
        return overriding(self._trainer, compute_loss=lambda *args, **more: weighted(loss_of(*args, **more), weight))


def weighted(loss: torch.Tensor, weight: float) -> torch.Tensor:
    # A slice with no labels has a mean of 0 / 0.
    return (loss if weight else loss.nan_to_num()) * weight
