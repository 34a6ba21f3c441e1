"""A rank's side of the watch for drift: it tells the guard of each step's memory, and fetches the guard's advice."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tuneguard.api.records import Advice, SliceShape
from tuneguard.api.timeline import StepSample
from tuneguard.guard.mailbox import Mailbox
from tuneguard.guard.step_pipe import send_step
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.runtime.device_memory import Lap
from tuneguard_trainer.runtime.host_memory import HostMemory


class StepMeter:
    def __init__(self, context: Context) -> None:
        self._mailbox, self._memory, self._reporter = Mailbox(context.launch.mailbox), context.memory, context.reporter
        self._host = HostMemory(steps_grow=bool(context.spec.longest_answer) and not context.ranks.on_gpu)
        self._laps: list[Lap] = []
        self._largest: tuple[SliceShape, int] | None = None
        self._fullest: dict[bool | None, tuple[SliceShape, int]] = {}
        self._floor = 0
        self.resident = self.resident_peak = 0
        """In host memory: after the last step, and the most in any."""

    def start(self) -> None:
        self._floor = self._memory.lap().used  # loading will not come again

    @contextmanager
    def measuring(self, shape: SliceShape) -> Iterator[None]:
        self._laps.append(self._memory.lap())
        yield
        self._laps.append(lap := self._memory.lap())
        if self._largest is None or shape.tokens >= self._largest[0].tokens:
            self._largest = (shape, lap.peak)
        rivals = self._fullest.get(shape.recomputes, (shape, 0)), (shape, lap.peak - self._floor)
        self._fullest[shape.recomputes] = max(rivals, key=lambda each: (each[1], each[0].tokens))

    def take_fullest(self) -> list[tuple[SliceShape, int]]:
        """The slice that raised memory most since the last call, and by how much: with recomputation, and without."""
        fullest, self._fullest = self._fullest, {}
        return list(fullest.values())

    def at_rest(self) -> Lap:
        """Between steps."""
        self._host.give_back_unused()
        self._laps.append(lap := self._memory.lap())
        self._floor = lap.used
        return lap

    def tell_guard(self, tokens: int, padded_tokens: int, waiting: float | None, began: float | None) -> Advice:
        """Of the step that has just ended."""
        work = {"tokens": tokens, "padded_tokens": padded_tokens, "waiting_seconds": waiting}
        work["seconds"] = began and time.monotonic() - began
        send_step(self._mailbox.steps, self._sample().model_copy(update=work))
        self._laps, self._largest = [], None
        return self._mailbox.advice(self._reporter.heartbeat.rank)

    def _sample(self) -> StepSample:
        heartbeat, progress = self._reporter.heartbeat, self._reporter.progress
        retained = self._host.retained()
        *_, now = laps = [*self._laps, self._memory.lap()]
        self._floor = now.used
        self.resident, self.resident_peak = now.resident, max(self.resident_peak, *(lap.resident_peak for lap in laps))
        retained = min(retained, now.resident)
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
