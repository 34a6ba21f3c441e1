"""Runs a trainer's `train()` so that it loses no work, and exports its model."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from peft import PeftModel
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from tuneguard.api.records import Activity
from tuneguard.api.status import Cause
from tuneguard_trainer.checkpoints.store import Origin
from tuneguard_trainer.compat import sharding, token_rows
from tuneguard_trainer.compat import trainers as internals
from tuneguard_trainer.engine.best import find_best_again
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.divergence import DivergenceWatch
from tuneguard_trainer.engine.journal import Journal
from tuneguard_trainer.engine.last_step import LastStep
from tuneguard_trainer.engine.loop import SliceLoop
from tuneguard_trainer.engine.new_length import follow_new_length
from tuneguard_trainer.engine.retry import Retrier
from tuneguard_trainer.engine.saving import Saver
from tuneguard_trainer.engine.slicing.costs import GenerationCost
from tuneguard_trainer.engine.snapshots.keeper import Snapshots
from tuneguard_trainer.engine.snapshots.room import Room
from tuneguard_trainer.engine.step_memory import StepMeter
from tuneguard_trainer.engine.stopping import StopRequests
from tuneguard_trainer.engine.stragglers import Stragglers
from tuneguard_trainer.engine.trackers import as_one_run
from tuneguard_trainer.models.description import describe
from tuneguard_trainer.models.export import export_model
from tuneguard_trainer.models.export_check import ExportCheck
from tuneguard_trainer.models.push import push_model
from tuneguard_trainer.models.strategies import innermost_optimizer, parameter_share
from tuneguard_trainer.resources.preflight import Preflight


class StepTotals(NamedTuple):
    """Over all ranks."""

    loss: float
    tokens: int
    padded_tokens: int
    waiting_seconds: float | None = None
    """For how long the mean rank waited for the others."""
    began: float | None = None
    """By this rank's monotonic clock."""
    metrics: Mapping[str, float] = {}
    """The method's own, beside the loss."""
    has_signal: bool | None = None
    """Whether there was anything to learn from. None leaves that to the loss."""


class Engine(TrainerCallback):
    """A built-in method or a script cuts each step into slices, and runs them with `retrier` and `loop`."""

    def __init__(self, trainer: Trainer, context: Context, origin: Origin, preflight: Preflight) -> None:
        self.context, self.origin = context, origin
        self.retrier, self.stop = Retrier(trainer, context), StopRequests(context.ranks)
        self._trainer, self._preflight, self.meter = trainer, preflight, StepMeter(context)
        self._divergence = DivergenceWatch(loss_may_be_nan=context.spec.is_script)
        self.snapshots = Snapshots(trainer, context, origin, Room(context.launch, self.meter, preflight))
        self._journal = Journal(context)
        self.saver = Saver(trainer, context, origin, self._divergence, self.snapshots, self._journal)
        self.loop = SliceLoop(trainer, context.reporter, self.stop, self.meter)
        self.generation_cost: GenerationCost | None = None

    def train(self, step_totals: Callable[[], StepTotals], dtype: torch.dtype | None, **options: object) -> TrainOutput:
        """`dtype` is that of the exported weights, where it is not the model's own."""
        trainer, context, self._step_totals = self._trainer, self.context, step_totals
        if context.resumed:
            options["resume_from_checkpoint"] = str(context.resumed.folder)
            # An evaluation that the uninterrupted job does not have would count towards its patience.
            if (is_owed := context.resumed.manifest.owes_evaluation) or not context.spec.is_script:
                trainer.args.eval_on_start = is_owed
        if trainer.is_fsdp_enabled:
            sharding.end_forward_of_all_groups(trainer.model)
            sharding.gather_head_with_embedding(trainer.model)
            if context.launch.attempt.settings.offload or not context.ranks.on_gpu:
                sharding.unpin_offload(trainer.accelerator)
        self._divergence.scaler = trainer.accelerator.scaler
        if context.ranks.is_leader:
            describe(trainer, context.output.description, context.launch.job.metadata.uid, dtype)
        self.snapshots.open()  # its thread's stack must not count against the cap
        runs = ExitStack()
        runs.enter_context(as_one_run(trainer, context))  # and nor must theirs
        context.memory.model_loaded()
        trainer.add_callback(self)
        if context.ranks.size > 1:
            trainer.add_callback(stragglers := Stragglers(context.ranks))
            runs.callback(trainer.remove_callback, stragglers)
        with (
            runs,
            closing(self.stop),
            closing(self._journal),
            internals.exact_checkpoints(trainer),
            internals.one_optimizer_state(trainer) if trainer.is_fsdp_enabled else nullcontext(),
            token_rows.keeping_rows_tied(trainer.accelerator, trainer.model)
            if trainer.is_fsdp_enabled
            else nullcontext(),
            internals.watching_gradients(trainer, self._divergence.note_gradient),
            self.saver.in_place_of_the_trainers(),
            closing(self.snapshots),
        ):
            try:
                result = trainer.train(**options)
            except BaseException as error:
                context.memory.lift_cap()
                LastStep(trainer, context, self.saver, self._divergence).keep(error)
                raise
        trainer.remove_callback(self)
        context.reporter.begin(Activity.SAVE, timed=False)
        return result

    def export(
        self, dtype: torch.dtype, check: ExportCheck | None, merge_from: Callable[[Path], PeftModel] | None = None
    ) -> None:
        context, on_host = self.context, bool(self.context.launch.attempt.settings.gather_on_cpu)
        export_model(self._trainer, dtype, context.output, context.store, context.ranks, on_host, check, merge_from)
        context.share_warnings()
        if destination := context.spec.export.push:
            context.ranks.on_leader(lambda: push_model(context.output.model, destination))

    def on_train_begin(self, *_: object, model: PreTrainedModel, optimizer: object, **__: object) -> None:
        self.context.reporter.holds(parameter_share(self.context.spec, model))
        internals.before_each_update(optimizer, self._update_begins)
        follow_new_length(self._trainer, self.context)
        find_best_again(self._trainer.state, self.context)
        self._journal.open(self._trainer.state)
        self.snapshots.training_begins()
        self.context.memory.training_begins()
        self.meter.start()
        self.stop.listen()
        self.saver.start_clock(self._preflight.checkpoint_bytes)

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._journal.step_begins(float(innermost_optimizer(self._trainer).param_groups[0].get("lr") or 0))

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.snapshots.state_changes()  # a step that float16 skips never reaches the optimizer

    def _update_begins(self) -> None:
        self.snapshots.state_changes()
        if self.context.reporter.heartbeat.activity is Activity.TRAIN:
            self.context.reporter.begin(Activity.OPTIMIZER)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """In this order, a step that has diverged is neither counted nor saved."""
        loss, tokens, padded_tokens, waiting, began, metrics, has_signal = self._step_totals()
        self._preflight.step_ended(state)
        is_finite = self._divergence.check(loss, state.global_step, state.max_steps, args.mixed_precision == "fp16")
        finite_loss = loss if is_finite else None
        self.context.reporter.step_ended(state.global_step, finite_loss, tokens, padded_tokens, waiting, has_signal)
        self.context.reporter.answered(metrics)
        self.context.reporter.step_took(seconds := time.monotonic() - began if began else 0)
        effort = {"tokens": tokens, "seconds": round(seconds, 6)}
        self._journal.step_ended(
            state, {"loss": loss, "grad_norm": self._divergence.gradient_norm, **metrics, **effort}
        )
        advice = self.meter.tell_guard(tokens, padded_tokens, waiting, began)
        self.context.reporter.leaks(advice.leak)
        if advice.restart:
            self.stop.ask(Cause.MEMORY_LEAK, str(advice.leak))
        self.saver.step_ended(control, advice)

    def on_evaluate(self, args: object, state: object, control: TrainerControl, **given: dict[str, float]) -> None:
        self.context.reporter.evaluated(given["metrics"])
        self._journal.evaluated(self._trainer.state, given["metrics"])
        self.saver.evaluated(control, given["metrics"])

    def on_epoch_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        self.saver.epoch_ended(control)

    def on_save(self, *_: object, **__: object) -> None:
        self.saver.commit()
