"""Adds what a strategy keeps on one device to a traced slice. Unlike the trace, this is arithmetic."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tuneguard.api.base import BadInput
from tuneguard.api.offload import offloaded
from tuneguard.api.plan import Parts
from tuneguard.api.spec import Spec
from tuneguard_trainer.models.strategies import deepspeed_config
from tuneguard_trainer.plan.trace import Moment, Tracer, Update, Weight
from tuneguard_trainer.resources.host import shard_count
from tuneguard_trainer.resources.sizes import FLOAT32


class Footprint:
    """DDP, or one rank: everything is whole. The optimizer's state is counted, as in every step after the first."""

    def __init__(self, spec: Spec, tracer: Tracer) -> None:
        self.spec, self.tracer = spec, tracer
        self.trained = [each for each in tracer.weights if each.trained]
        self.offloaded = offloaded(spec, bool(spec.distributed.offload)) if tracer.on_gpu else {}
        self.gradients = sum(each.size for each in self.trained)
        """On one device, at the end of a backward pass."""

    def during(self, moments: list[Moment], follows_another: bool) -> Iterator[Parts]:
        """`follows_another`: an earlier slice of the step has left its gradients."""
        rest, finished = self.at_update(), 0
        state = self._update(self.trained).state
        for moment in moments:
            new = moment.finished.size if moment.finished and not follows_another else 0
            finished += new
            gradients = rest.gradients if follows_another else finished
            changes = {"gradients": gradients, "optimizer": state, "activations": moment.activations - new}
            yield rest.model_copy(update=changes)

    def at_update(self) -> Parts:
        update, gradients = self._update(self.trained), self.gradients
        return Parts(
            weights=self.tracer.model_bytes + self.tracer.frozen_bytes,
            gradients=gradients,
            optimizer=update.state + update.scratch,
            buffers=gradients if self.spec.ranks > 1 else 0,  # DDP's buckets
        )

    def between_steps(self) -> int:
        rest = self.at_update()
        return rest.weights + self._update(self.trained).state + rest.buffers

    def _update(self, weights: Iterable[Weight]) -> Update:
        if self.tracer.on_gpu and "paged" in self.tracer.optimizer:  # the driver moves its state out of the way
            return Update(0, 0)
        return self.tracer.update((each.shape, each.dtype) for each in weights)

    def _by_block(self, weights: Iterable[Weight]) -> Counter[int | None]:
        """The bytes of each block's weights, gathered."""
        sizes: Counter[int | None] = Counter()
        for each in weights:
            sizes[each.block] += (
                each.elements * (self.tracer.compute if each.dtype.is_floating_point else each.dtype).itemsize
            )
        return sizes


class Fsdp(Footprint):
    """Each tensor is cut along its first dimension. A block is gathered while it runs, and so is the next one."""

    def __init__(self, spec: Spec, tracer: Tracer) -> None:
        super().__init__(spec, tracer)
        self.ways = shard_count(spec)
        shards = [self._shard(each) for each in tracer.weights]
        self.weights = sum(each.size for each in shards)
        self.gradients = sum(each.size for each in shards if each.trained)
        self.update = self._update(each for each in shards if each.trained)
        if self.offloaded:
            self.weights, self.gradients, self.update = 0, 0, Update(0, 0)
        if spec.shards_quantized:  # every rank holds all scales
            self.weights += tracer.model_bytes - sum(each.size for each in tracer.weights)
        self.weights += tracer.frozen_bytes

    def _shard(self, weight: Weight) -> Weight:
        first, *others = weight.shape or (1,)
        shape = (math.ceil(first / self.ways), *others)
        return Weight(shape, math.prod(shape), weight.dtype, weight.trained, weight.block)

    def during(self, moments: list[Moment], follows_another: bool) -> Iterator[Parts]:
        whole, trained = self._by_block(self.tracer.weights), self._by_block(self.trained)
        share = self.gradients / max(trained.total(), 1)
        waiting: Counter[int | None] = Counter()  # whole gradients, until their block is done
        reduced = sending = 0

        def parts(activations: int, buffers: int, reduced: int) -> Parts:
            return Parts(
                weights=self.weights,
                gradients=self.gradients if follows_another else int(reduced * share),
                optimizer=self.update.state,
                activations=activations,
                buffers=whole[None] + buffers,
            )

        for moment, after in zip(moments, [*moments[1:], None], strict=True):
            block = moment.block
            running = 0 if block is None else whole[block]
            if not moment.backward:
                # What was gathered is copied into the block's own tensors, and is freed only after the next gather.
                yield parts(moment.activations, 2 * running, 0)
                continue
            coming = whole[max(filter(None, whole), default=0) if block is None else block - 1]
            yield parts(moment.activations, running + coming + sending + waiting.total(), reduced)
            if moment.finished:
                waiting[moment.finished.block] += moment.finished.elements * self.tracer.compute.itemsize
            if after is None or (block is not None and after.block != block):
                done = sum(waiting.pop(each, 0) for each in ([block] if after else list(waiting)))
                # The gradients are copied into one tensor, which is reduced into this rank's share.
                yield parts(0, coming + waiting.total() + 2 * done + done // self.ways, reduced)
                reduced, sending = reduced + done, done or sending

    def at_update(self) -> Parts:
        return Parts(weights=self.weights, gradients=self.gradients, optimizer=self.update.state + self.update.scratch)

    def between_steps(self) -> int:
        return self.weights + self.update.state


class Zero(Footprint):
    """The optimizer works on a flat float32 copy of the rank's share. Stage 3 shards the weights too."""

    def __init__(self, spec: Spec, tracer: Tracer) -> None:
        super().__init__(spec, tracer)
        self._options: dict[str, Any] = deepspeed_config(spec)["zero_optimization"]
        self.width, self.third_stage = tracer.compute.itemsize, spec.zero_stage == 3
        self.share = math.ceil(sum(each.elements for each in self.trained) / spec.ranks)
        self.weights = self._by_block(tracer.weights).total() // (spec.ranks if self.third_stage else 1)
        self.gradients = self.share * self.width
        self.group = min(self.share, self._option("sub_group_size", 1e9)) if self.third_stage else self.share
        update = self._update([Weight((self.group,), self.group, torch.float32, True, None)])
        self.state, self.scratch = self.share * FLOAT32 + update.state * self.share // self.group, update.scratch
        overlapping = self._options.get("overlap_comm") and not self.third_stage
        self.bucket = self._option("reduce_bucket_size", tracer.hidden_size**2) * self.width * (2 if overlapping else 1)
        if "optimizer" in self.offloaded:
            self.gradients = self.state = self.scratch = self.group = 0
            if not self.third_stage:
                self.bucket += max(each.elements for each in self.trained) * self.width
        if "weights" in self.offloaded:
            self.weights = 0
        self.weights += tracer.frozen_bytes

    def _option(self, name: str, automatic: float) -> int:
        value = self._options.get(name, "auto")
        try:
            return max(int(automatic if value == "auto" else float(value)), 1)
        except (TypeError, ValueError, OverflowError):
            raise BadInput(f"distributed.config.zero_optimization.{name} must be a number, not {value!r}") from None

    def during(self, moments: list[Moment], follows_another: bool) -> Iterator[Parts]:
        gathered = self._gathered() if self.third_stage else {}
        reducing = finished = 0
        for moment in moments:
            # Stage 2 collects each slice's share in a new tensor, and then adds it to the earlier slices'.
            gradients = self.gradients * (1 if self.third_stage else follows_another + bool(finished))
            # A gradient that is larger than the bucket is reduced by itself, once the next one has come.
            buffers = gathered.get(moment.block, 0) + reducing + self.bucket * (moment.backward or self.third_stage)
            yield self._parts(gradients, buffers, moment.activations)
            if moment.finished:
                size, finished = moment.finished.elements * self.width, finished + 1
                reducing = size if size > self.bucket else 0

    def _gathered(self) -> dict[int | None, int]:
        """While each block runs. A weight stays gathered if it is small, or if the backward pass needs it soon."""
        tracer = self.tracer
        small = self._option("stage3_param_persistence_threshold", 10 * tracer.hidden_size)
        large = [each for each in tracer.weights if each.elements > small]
        sizes = self._by_block(large)
        always = self._by_block(tracer.weights).total() - sizes.total()
        always += self._option("stage3_prefetch_bucket_size", 0.9 * tracer.hidden_size**2) * self.width
        reach = self._option("stage3_max_reuse_distance", 1e9) * self.width
        later, kept, gathered = sizes.total(), 0, {}
        for block in [*sorted(each for each in sizes if each is not None), None]:
            later -= sizes[block]
            gathered[block] = always + kept + sizes[block]
            kept += sizes[block] if 2 * later < reach else 0
        return gathered

    def at_update(self) -> Parts:
        wide = self.group * FLOAT32
        # The gradients are joined, and then widened.
        widening = self.gradients + self.group * self.width + (wide if self.width < FLOAT32 else 0)
        gradients, scratch = max((widening, 0), (self.gradients + wide, self.scratch), key=sum)
        return self._parts(gradients, self.bucket * self.third_stage, scratch=scratch)

    def between_steps(self) -> int:
        return self.weights + self.state + (self.gradients + self.bucket) * self.third_stage

    def _parts(self, gradients: int, buffers: int, activations: int = 0, scratch: int = 0) -> Parts:
        held = {"weights": self.weights, "optimizer": self.state + scratch}
        return Parts(**held, gradients=gradients, activations=activations, buffers=buffers)


def footprint(spec: Spec, tracer: Tracer) -> Footprint:
    return {"ddp": Footprint, "fsdp": Fsdp, "deepspeed": Zero}[spec.distributed.strategy](spec, tracer)
