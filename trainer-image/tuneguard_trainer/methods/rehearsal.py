"""Runs the worst slices ahead of time, so that a job that will run out of memory does so in its first minute.

Their loss is multiplied by 0, because under ZeRO `zero_grad()` does not discard a gradient.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from tuneguard.api.records import Activity
from tuneguard.api.spec import Remedy
from tuneguard.api.status import Settings
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.methods.optimizer_state import stand_in_for_state
from tuneguard_trainer.methods.stepping import Stepping
from tuneguard_trainer.methods.worst_slices import worst_slices
from tuneguard_trainer.safeguards.random_state import RandomState

log = logging.getLogger("tuneguard")

# The search looks at one pass over the data at the least. Further passes only shuffle the same rows.
MAX_PASSES, MAX_ROWS = 100, 1_000_000


@contextmanager
def _zeroed_gradients(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """0 times a loss that overflows is NaN, which ZeRO would add to the next step's gradient."""
    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(torch.zero_))
        yield


class Rehearsal:
    def __init__(self, trainer: Any, stepping: Stepping) -> None:
        self._trainer, self._stepping = trainer, stepping
        self._held_with: Settings | None = None

    def hold_if_due(self) -> None:
        """Called before each step. It is due at an attempt's first, and at the first after each remedy."""
        stepping, trainer = self._stepping, self._trainer
        retrier, heartbeat = stepping.safeguards.retrier, stepping.reporter.heartbeat
        if not stepping.launch.job.spec.recovery.rehearse or self._held_with is retrier.settings:
            return
        before, began = RandomState(stepping.ranks.device), time.monotonic()
        heartbeat.rehearsing = True
        stepping.reporter.begin(Activity.OPTIMIZER, timed=False)
        state: list[torch.Tensor] = stand_in_for_state(trainer, stepping.launch)
        with _zeroed_gradients(trainer.model.parameters() if stepping.launch.job.spec.zero_stage else ()):
            retrier.run(trainer, self._training, before)
        if stepping.data.eval and trainer.args.eval_strategy != "no":
            retrier.run(trainer, partial(self._evaluation, stepping.data.eval), before)
        state.clear()
        before.restore()
        log.info("The rehearsal took %.1f s", time.monotonic() - began)
        heartbeat.rehearsing, heartbeat.rehearsed_step, self._held_with = False, None, retrier.settings

    def _training(self) -> None:
        schedule = self._stepping.schedule
        horizon = max(len(schedule), min(MAX_PASSES * len(schedule), MAX_ROWS // schedule.batch_size))
        steps = islice(schedule.steps_after(self._trainer.state.global_step), horizon)
        self._run_worst(self._stepping.data.train, steps, Activity.TRAIN)

    def _evaluation(self, source: Rows) -> None:
        self._run_worst(source, enumerate(self._trainer.get_eval_dataloader()), Activity.EVAL)

    def _run_worst(self, source: Rows, steps: Iterable[tuple[int, list[int]]], activity: Activity) -> None:
        stepping, training = self._stepping, activity is Activity.TRAIN
        stepping.reporter.begin(Activity.LOAD)
        lengths, answers = np.minimum(source.lengths, source.max_length), source.answer_lengths
        found = worst_slices(
            steps,
            lambda numbers: self._trainer.padded(lengths[numbers].tolist()),
            lambda numbers: answers[numbers].tolist(),
            stepping.ranks.size,
            stepping.limits(activity),
        )
        for worst in found:
            stepping.reporter.heartbeat.rehearsed_step = worst.step if training else None
            log.info("Rehearsing the worst %s slice: %d x %d tokens", activity, len(worst.numbers), worst.length)
            filler: list[list[int]] = [[]] if training and worst.follows_another else []
            for rows in self._widths(len(worst.numbers)) if training else [len(worst.numbers)]:
                self._trainer.run_rows(source, worst.numbers[:rows], activity, [*filler, list(range(rows))])
                self._trainer.model.zero_grad()

    def _widths(self, rows: int) -> list[int]:
        """Once a relaunch has reduced the batch, the slice grows by doubling. If it fails again, what fits is known."""
        if not any(attempt.remedy is Remedy.REDUCE_BATCH for attempt in self._stepping.launch.job.status.attempts):
            return [rows]
        return sorted({-(-rows >> halvings) for halvings in range(rows.bit_length() + 1)})
