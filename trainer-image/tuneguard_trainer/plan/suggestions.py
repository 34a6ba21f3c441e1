"""What to change when not even one row fits. Each figure is a plan of the job with that change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tuneguard.api.base import BadInput
from tuneguard.api.plan import Suggestion
from tuneguard.api.spec import GPU, Distributed, Lora, Remedy, Resources, Spec
from tuneguard.recovery.remedies import first_settings
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.room import Limit
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import Workload

_GPUS_PER_NODE = 8
_GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128)


def _with(spec: Spec, section: str, **changes: Any) -> Spec:
    return spec.model_copy(update={section: getattr(spec, section).model_copy(update=changes)})


def _with_args(spec: Spec, **args: Any) -> Spec:
    return _with(spec, "training", args=spec.training.args | args)


def _on_gpus(spec: Spec, count: int) -> Spec:
    """Each rank keeps its share of a step, which decides only whether a slice finds gradients in memory."""
    each = min(count, _GPUS_PER_NODE)
    shape = {"nodes": count // each, "processes_per_node": each, "sharding": None}
    sharded = Distributed(strategy="fsdp") if spec.distributed.strategy == "ddp" else spec.distributed
    changes = {"distributed": sharded.model_copy(update=shape), "resources": Resources(limits={GPU: each})}
    return _with(spec.model_copy(update=changes), "training", batch_size=max(spec.batch_size, count))


@dataclass(frozen=True)
class Adviser:
    job: Estimator
    workload: Workload
    limit: Limit
    tracer_for: Callable[[Spec], Tracer]

    def suggestions(self) -> list[Suggestion]:
        """Those that fit come first, and among them those that keep the result."""
        found = [*self._of_the_model(), *self._sharded(), *self._shorter()]
        least = self.job.least(self.workload)
        helpful = (each for each in found if each.fits or each.peak_bytes < 0.99 * least)
        return sorted(helpful, key=lambda each: (not each.fits, each.changes_result, each.peak_bytes))

    def _judged(self, change: str, job: Estimator, changes_result: bool, length: int | None = None) -> Suggestion:
        peak = job.least(self.workload, length)
        return Suggestion(
            change=change,
            peak_bytes=peak,
            fits=peak <= self.limit.room(job).usable_bytes,
            changes_result=changes_result,
            host_bytes=job.footprint.host_bytes or None,
        )

    def _tried(self, change: str, spec: Spec, changes_result: bool = True) -> Iterator[Suggestion]:
        try:
            yield self._judged(change, Estimator(spec, self.tracer_for(spec)), changes_result)
        except BadInput:  # this model cannot take the change
            return

    def _of_the_model(self) -> Iterator[Suggestion]:
        """The changes that cost next to nothing add up, and each of the others is tried on top of them."""
        spec, tracer = self.job.spec, self.job.tracer
        made: list[str] = []

        def tried(change: str, changed: Spec, changes_result: bool = True) -> Iterator[Suggestion]:
            return self._tried(" and ".join([*made, change]), changed, changes_result)

        def add(change: str, changed: Spec, changes_result: bool) -> list[Suggestion]:
            nonlocal spec
            if found := list(tried(change, changed, changes_result)):
                spec = changed
                made.append(change)
            return found

        if not first_settings(spec).activation_checkpointing:
            for each in add(
                "training.args.activation_checkpointing: true", _with_args(spec, activation_checkpointing=True), False
            ):
                yield each.model_copy(update={"automatic": spec.recovery.allows(Remedy.ACTIVATION_CHECKPOINTING)})
        if spec.model.attn_implementation == "eager":
            yield from add("model.attnImplementation: sdpa", _with(spec, "model", attn_implementation="sdpa"), False)
        if tracer.on_gpu and tracer.compute is torch.float32:
            yield from add("model.dtype: bfloat16", _with(spec, "model", dtype="bfloat16"), True)
        if spec.lora is None:
            if spec.distributed.strategy == "ddp" and tracer.optimizer.startswith("adamw_torch"):
                yield from tried("training.args.optim: adamw_8bit", _with_args(spec, optim="adamw_8bit"))
            plain, undropped = (spec.model_copy(update={"lora": each}) for each in (Lora(r=16), Lora(r=16, dropout=0)))
            # peft has no dropout for the experts of a mixture.
            yield from add("lora: {r: 16}", plain, True) or add("lora: {r: 16, dropout: 0}", undropped, True)
        if spec.lora and spec.distributed.strategy == "ddp" and spec.model.quantization != "4bit":
            yield from tried("model.quantization: 4bit", _with(spec, "model", quantization="4bit"))

    def _sharded(self) -> Iterator[Suggestion]:
        spec, tracer = self.job.spec, self.job.tracer
        if not tracer.on_gpu or spec.model.quantization:
            return
        if spec.distributed.strategy == "ddp":
            tracer = self.tracer_for(_on_gpus(spec, 2))
        else:
            offloaded = self._judged("offload to host memory", Estimator(spec, tracer, offload=True), False)
            # It is the remedy for a model or an optimizer that does not fit, and not for a slice.
            due = self.job.footprint.at_update().total > self.limit.room(self.job).limit_bytes
            yield offloaded.model_copy(update={"automatic": due and spec.recovery.allows(Remedy.OFFLOAD)})
        stages = [spec, _with(spec, "distributed", zero_stage=3)] if spec.zero_stage == 2 else [spec]
        for stage in stages:
            options = (_on_gpus(stage, count) for count in _GPU_COUNTS if count >= spec.ranks)
            yield from _first_that_fits(self._judged(_sharding(it), Estimator(it, tracer), False) for it in options)

    def _shorter(self) -> Iterator[Suggestion]:
        """Halves the length, as the remedy does, down to an eighth."""
        spec, longest = self.job.spec, self.workload.longest.length
        shortest = spec.recovery.min_length or first_settings(spec).max_length // 4

        def cut_to(length: int) -> Suggestion:
            found = self._judged(f"training.maxLength: {length}", self.job, True, length)
            found.automatic = found.fits and length >= shortest and spec.recovery.allows(Remedy.TRUNCATE)
            return found

        yield from _first_that_fits(cut_to(longest // parts) for parts in (2, 4, 8) if longest // parts >= 2)


def _first_that_fits(options: Iterator[Suggestion]) -> list[Suggestion]:
    """Or else the last, which shows how far the change can go."""
    found = []
    for each in options:
        found = [each]
        if each.fits:
            break
    return found


def _sharding(spec: Spec) -> str:
    strategy = f"deepspeed with zeroStage {spec.zero_stage}" if spec.zero_stage else "fsdp with full sharding"
    return f"distributed.strategy: {strategy}, on {spec.ranks} GPUs"
