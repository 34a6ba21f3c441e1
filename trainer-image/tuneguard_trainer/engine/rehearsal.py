"""Runs the worst slices ahead of time, so that a job that will run out of memory does so in its first minute.

Their loss is multiplied by 0, because under ZeRO `zero_grad()` does not discard a gradient.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from transformers import TrainerCallback

from tuneguard.api.records import Activity
from tuneguard.api.spec import Remedy
from tuneguard.api.status import Settings
from tuneguard_trainer.compat.attention import attention_of
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.optimizer_state import stand_in_for_state
from tuneguard_trainer.engine.sizing import Sizer
from tuneguard_trainer.engine.slicing.limits import Positions
from tuneguard_trainer.engine.slicing.worst import worst_slices, worth_rehearsing
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.flat_rows import without_adapter
from tuneguard_trainer.runtime.random_state import RandomState

log = logging.getLogger("tuneguard")


@contextmanager
def _zeroed_gradients(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """0 times a loss that overflows is NaN, which ZeRO would add to the next step's gradient."""
    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(torch.zero_))
        yield


class Rehearsal(TrainerCallback):
    def __init__(self, trainer: SlicedTrainer, context: Context, sizer: Sizer) -> None:
        self._trainer, self._context, self._sizer = trainer, context, sizer
        self._held_with: Settings | None = None

    def on_step_begin(self, *_: object, **__: object) -> None:
        """It is due before an attempt's first step, and before the first after a remedy or a rise of the budget."""
        trainer, context, retrier = self._trainer, self._context, self._trainer.engine.retrier
        if self._held_with is retrier.settings:
            return
        before, began = RandomState(context.ranks.device), time.monotonic()
        context.reporter.rehearsing(True)
        context.reporter.begin(Activity.OPTIMIZER, timed=False)
        state = stand_in_for_state(trainer, context.launch)
        with _zeroed_gradients(trainer.model.parameters() if context.spec.zero_stage else ()):
            retrier.run(self._rehearse_training, before)
        self._rehearse_stages(trainer.data.train, Activity.TRAIN)
        if trainer.data.eval and trainer.args.eval_strategy != "no":
            retrier.run(partial(self._run_worst, trainer.data.eval, Activity.EVAL), before)
            self._rehearse_stages(trainer.data.eval, Activity.EVAL)
        state.clear()
        before.restore()
        log.info("The rehearsal took %.1f s", time.monotonic() - began)
        context.reporter.rehearsing(False)
        self._held_with = retrier.settings

    def _rehearse_training(self) -> None:
        rest = self._sizer.before_rehearsal()
        self._sizer.after_rehearsal(rest, is_complete=self._run_worst(self._trainer.data.train, Activity.TRAIN))

    def _steps(self, activity: Activity) -> Iterable[tuple[int, list[int]]]:
        trainer = self._trainer
        if activity is Activity.TRAIN:
            return trainer.schedule.steps_to_search(trainer.state.global_step)
        return enumerate(trainer.get_eval_dataloader())

    def _rehearse_stages(self, source: Rows, activity: Activity) -> None:
        """On the step that has the longest row."""
        if self._context.spec.longest_answer:
            steps = self._steps(activity)
            step, numbers = max(steps, key=lambda each: (source.lengths[each[1]].max(), len(each[1])))
            self._context.reporter.rehearsing(True, step if activity is Activity.TRAIN else None)
            self._trainer.rehearse_stages(source, numbers, activity)

    def _run_worst(self, source: Rows, activity: Activity) -> bool:
        """Returns whether there was time for all of them."""
        trainer, reporter, training = self._trainer, self._context.reporter, activity is Activity.TRAIN
        reporter.begin(Activity.LOAD)
        lengths = trainer.layout.lengths(*source.cut_lengths)
        steps = ((step, numbers * source.copies) for step, numbers in self._steps(activity))
        search = worst_slices(steps, lengths, source.answer_lengths, self._context.ranks.size, trainer.limits(activity))
        keeps_scores = attention_of(without_adapter(trainer.model)) == "eager"
        chosen, is_complete = worth_rehearsing(search, self._sizer.cost, keeps_scores)
        for worst in chosen:
            reporter.rehearsing(True, worst.step if training else None)
            shape = trainer.layout.shape(source.at_their_longest(worst.numbers))
            log.info("Rehearsing the worst %s slice: %s", activity, shape)
            filler: list[Positions] = [[]] if training and worst.follows_another else []
            for width in self._widths(len(worst.numbers)) if training else [len(worst.numbers)]:
                rows = trainer.step_rows(source, worst.numbers[:width], activity)
                turns = [trainer.turn(each, worst.recomputes, activity) for each in (*filler, list(range(width)))]
                with trainer.loop.without_all_reduce() if training else nullcontext():
                    trainer.run_slices(rows, turns, activity, scale=0)
                trainer.model.zero_grad()
        return is_complete

    def _widths(self, rows: int) -> list[int]:
        """Once a relaunch has reduced the batch, the slice grows by doubling. If it fails again, what fits is known."""
        if not any(attempt.remedy is Remedy.REDUCE_BATCH for attempt in self._context.launch.job.status.attempts):
            return [rows]
        return sorted({-(-rows >> halvings) for halvings in range(rows.bit_length() + 1)})
