"""Decides which steps are saved, and commits their checkpoints."""

import math
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerControl

from tuneguard.api.records import Activity, Advice
from tuneguard_trainer.checkpoints.store import SAVE_SECONDS, Origin
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.divergence import DivergenceWatch
from tuneguard_trainer.engine.portable import PortableCheckpoints
from tuneguard_trainer.models.strategies import has_finite_weights
from tuneguard_trainer.resources.storage import keeps_best
from tuneguard_trainer.runtime.errors import Diverged


class Saver:
    def __init__(self, trainer: Trainer, context: Context, origin: Origin, divergence: DivergenceWatch) -> None:
        self._trainer, self._context, self._origin, self._divergence = trainer, context, origin, divergence
        self.portable = PortableCheckpoints(trainer, context)
        self._due = self._put_off = False
        self._advised = 0

    def start_clock(self) -> None:
        self._began = self._saved = time.monotonic()

    def step_ended(self, control: TrainerControl, advice: Advice) -> None:
        """A script's own checkpoints are in `control` already."""
        state, every = self._trainer.state, self._context.spec.training.save_steps
        self._due |= state.global_step % every == 0 if every else time.monotonic() - self._saved >= SAVE_SECONDS
        self._due |= advice.commits > self._advised and not advice.restart
        self._advised = advice.commits
        # The ranks' clocks and guards differ, and they must save the same step.
        self._due = self._context.ranks.total([self._due])[0] > 0
        # A rollback must find the steps that float16 has skipped still ahead of it.
        # The last step is saved too, so that a failed export repeats no training.
        control.should_save |= (self._due and not self._divergence.bad_steps) or state.global_step >= state.max_steps
        ends_epoch = float(state.epoch).is_integer() or control.should_training_stop
        if ends_epoch and self._trainer.args.eval_strategy == "epoch":
            # Saved after the epoch's evaluation, or a resumed job would miss that.
            self._put_off, control.should_save = control.should_save, False
        self._announce(control)

    def epoch_ended(self, control: TrainerControl) -> None:
        control.should_save |= self._put_off
        self._put_off = False
        self._announce(control)

    def evaluated(self, control: TrainerControl, metrics: dict[str, float]) -> None:
        if keeps_best(self._context.spec):
            self._save_if_best(control, metrics)
        self._announce(control)

    def _save_if_best(self, control: TrainerControl, metrics: dict[str, float]) -> None:
        args, state, resumed = self._trainer.args, self._trainer.state, self._context.resumed
        value = metrics[f"eval_{args.metric_for_best_model.removeprefix('eval_')}"]
        sign, step = 1 if args.greater_is_better else -1, state.global_step
        is_better = math.isfinite(value) and (state.best_metric is None or sign * value > sign * state.best_metric)
        if is_better and step and not self._divergence.bad_steps:
            if resumed and resumed.manifest.step == step:  # an evaluation that it owed
                folder = resumed.folder
            else:
                folder, control.should_save = self._context.store.folder / f"checkpoint-{step}", True
            state.best_metric, state.best_global_step, state.best_model_checkpoint = value, step, str(folder)

    def _announce(self, control: TrainerControl) -> None:
        if control.should_save and not control.should_evaluate:  # an evaluation goes first
            self._context.reporter.begin(Activity.SAVE)
            if self._context.launch.attempt.settings.gather_on_cpu:
                torch.cuda.empty_cache()

    def commit(self, owes_evaluation: bool = False) -> None:
        """Every rank calls this, once Trainer has written the step's checkpoint."""
        state, store, reporter = self._trainer.state, self._context.store, self._context.reporter
        if reporter.has_committed(state.global_step):
            return
        # A finite gradient can still overflow the weights. The last step is saved too, so this also guards the export.
        if not has_finite_weights(self._trainer.model, self._context.ranks):
            raise Diverged("the weights are no longer finite")
        store.pinned = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
        progress, hashed = reporter.progress, self.portable.hashed
        store.commit(state.global_step, progress.tokens, self._origin, progress.padded_tokens, owes_evaluation, hashed)
        self._due, self._saved = False, time.monotonic()
        reporter.committed(state.global_step, self._context.spec.is_portable, self._saved - self._began)
        reporter.begin(Activity.SAVE)
        store.prune()
