"""Answers an OOM inside the process, with the same diagnosis and remedy that a relaunch would get.

Only a lone, unsharded rank may: after a failed backward pass DDP raises, and FSDP2 gives a wrong gradient in silence.
"""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from tuneguard.api.records import MAX_RECOVERIES, Activity
from tuneguard.api.spec import Remedy
from tuneguard.api.status import InStepRecovery, Settings
from tuneguard.recovery import remedies, sentences
from tuneguard.recovery.case import Case, blame_leak
from tuneguard_trainer.compat.autograd import drop_pending_backward
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.models import activations
from tuneguard_trainer.models.strategies import holds_whole_state
from tuneguard_trainer.runtime.errors import drop_frames
from tuneguard_trainer.runtime.random_state import RandomState

log = logging.getLogger("tuneguard")

T = TypeVar("T")

# An optimizer's update that fails has changed some of the weights already.
_REPEATABLE = (Activity.TRAIN, Activity.EVAL, Activity.REFERENCE)


def free_step_memory(trainer: Trainer) -> None:
    trainer.model.zero_grad()
    drop_pending_backward()
    gc.collect()
    torch.cuda.empty_cache()


class Retrier:
    def __init__(self, trainer: Trainer, context: Context) -> None:
        self.settings = context.launch.attempt.settings
        """The attempt's, as the sizing of its slices and the recoveries so far have left them."""
        self._trainer, self._launch, self._reporter = trainer, context.launch, context.reporter

    def resize(self, settings: Settings) -> None:
        if settings != self.settings:
            self.settings = settings
            self._reporter.resized(settings)

    @property
    def can_repeat_a_step(self) -> bool:
        in_ddp = isinstance(self._trainer.model_wrapped, DistributedDataParallel)  # on a CPU, even a script's only rank
        return self._launch.job.spec.ranks == 1 and holds_whole_state(self._trainer) and not in_ddp

    def run(self, work: Callable[[], T], start: RandomState | None = None) -> T:
        """`work` must be a whole step: a failed backward pass has added a part of its gradient, so all are dropped.

        If it fails for good, the random numbers are as they were at `start`, so the last step can still be committed.
        """
        start = start or RandomState(self._trainer.args.device)
        while True:
            try:
                return work()
            except BaseException as error:
                drop_frames(error)
                start.restore()
                if not self._treat(error):
                    raise
            free_step_memory(self._trainer)

    def _treat(self, error: BaseException) -> bool:
        trainer, job, heartbeat = self._trainer, self._launch.job, self._reporter.heartbeat
        is_repeatable = self.can_repeat_a_step and heartbeat.activity in _REPEATABLE
        if not is_repeatable or len(heartbeat.recoveries) == MAX_RECOVERIES:
            return False
        committed = heartbeat.progress.committed_step if heartbeat.progress else None
        attempt = self._launch.attempt.model_copy(update={"settings": self.settings, "committed_step": committed})
        verdict = self._reporter.verdict_on(error)
        case = blame_leak(Case(job.spec, [*job.status.attempts[:-1], attempt], verdict, in_step=True))
        treatment = remedies.choose(case)
        if verdict.cause is None or treatment is None or treatment.remedy not in remedies.IN_STEP_REMEDIES:
            return False

        if treatment.remedy is Remedy.ACTIVATION_CHECKPOINTING:
            activations.turn_on_checkpointing(trainer)
        recovery = InStepRecovery(
            number=len(heartbeat.recoveries) + 1,
            failed_at_step=sentences.failed_step(verdict),
            cause=verdict.cause,
            remedy=treatment.remedy,
            message=sentences.going_on(case, treatment.phrase),
        )
        self.settings = treatment.settings
        self._reporter.recovered(recovery, self.settings)
        log.warning("%s\n%s", verdict.detail, recovery.message)
        return True
