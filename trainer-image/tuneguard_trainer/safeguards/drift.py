"""A rank's side of the watch for drift: it tells the guard of each step's memory, and follows the guard's advice."""

import time
from typing import Any

from transformers import TrainerCallback

from tuneguard.api.records import Launch, SliceShape
from tuneguard.api.status import Cause
from tuneguard.api.timeline import StepSample
from tuneguard.guard.mailbox import Mailbox
from tuneguard.guard.step_pipe import send_step
from tuneguard_trainer.callbacks import CheckpointCallback
from tuneguard_trainer.device_memory import DeviceMemory, Lap
from tuneguard_trainer.host_memory import HostMemory
from tuneguard_trainer.reporter import Reporter
from tuneguard_trainer.safeguards.stopping import StopRequests


class StepMeter(TrainerCallback):
    def __init__(
        self, launch: Launch, memory: DeviceMemory, reporter: Reporter, saves: CheckpointCallback, stop: StopRequests
    ) -> None:
        self._mailbox, self._memory, self._reporter = Mailbox(launch.mailbox), memory, reporter
        self._saves, self._stop, self._host = saves, stop, HostMemory()
        self._laps: list[Lap] = []
        self._largest: tuple[SliceShape, int] | None = None
        self._commits = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._memory.lap()  # loading will not come again
        self._reporter.meter = self

    def slice_begins(self) -> None:
        self._laps.append(self._memory.lap())

    def slice_fitted(self, shape: SliceShape) -> None:
        self._laps.append(lap := self._memory.lap())
        if self._largest is None or shape.tokens >= self._largest[0].tokens:
            self._largest = (shape, lap.peak)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        send_step(self._mailbox.steps, self._sample())
        self._laps, self._largest = [], None
        heartbeat = self._reporter.heartbeat
        advice = self._mailbox.advice(heartbeat.rank)
        heartbeat.leak = advice.leak
        if advice.restart:
            self._stop.ask(Cause.MEMORY_LEAK, str(advice.leak))
        elif advice.commits > self._commits:
            self._saves.ask()
        self._commits = advice.commits

    def _sample(self) -> StepSample:
        heartbeat, progress = self._reporter.heartbeat, self._reporter.progress
        *_, now = laps = [*self._laps, self._memory.lap()]
        retained = min(self._host.retained(), now.resident)
        shape, slice_peak = self._largest or (None, None)
        return StepSample(
            time=time.time(),
            rank=heartbeat.rank,
            step=progress.step,
            total_steps=progress.total_steps,
            device=heartbeat.device,
            loss=progress.loss,
            floor=now.used if now.limit else now.used - retained,
            peak=max(lap.peak for lap in laps),
            limit=now.limit,
            reserved=max((lap.reserved for lap in laps if lap.reserved is not None), default=None),
            allocator_retries=now.allocator_retries,
            resident=now.resident - retained,
            retained=retained,
            resident_peak=max(lap.resident_peak for lap in laps),
            slice=shape,
            slice_peak=slice_peak,
            recoveries=len(heartbeat.recoveries),
        )
