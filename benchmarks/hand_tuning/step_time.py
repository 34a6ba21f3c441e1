"""Compares step times to within a few percent, on a machine whose speed drifts by more than that.

Both contenders stay alive and take turns: one runs while the other is suspended, each on a clock of its own. So the
two times of a step come from the same few seconds.
"""

import contextlib
import math
import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil
from benchmarks.hand_tuning.processes import Broken, PlainRun, Run, TuneguardRun, family
from benchmarks.hand_tuning.workload import Workload

CPU_TURN_SECONDS, POLL_SECONDS = 0.1, 0.005
WARM_UP_STEPS = 2
STEP_LINE = b"{'loss': "
RESAMPLES = 2000


@dataclass(frozen=True)
class StepTimes:
    workload: Workload
    tuneguard: list[float]
    plain: list[float]

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.tuneguard, self.plain, strict=True)]

    @property
    def interval(self) -> tuple[float, float]:
        """The bootstrap's 95% interval for the median ratio."""
        rng, ratios = random.Random(0), self.ratios
        medians = [statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(RESAMPLES)]
        cuts = statistics.quantiles(medians, n=40)
        return cuts[0], cuts[-1]


class _Player:
    def __init__(self, run: Run, process: psutil.Process) -> None:
        self._run, self._process = run, process
        self._family = [process]
        self._clock = 0.0
        self.step_ends: list[float] = []

    def take_turn(self, seconds: float) -> None:
        """Until the time is up or a step ends."""
        start, done = time.perf_counter(), len(self.step_ends)
        for member in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.resume()
        while (logged := self._steps_logged()) == done and time.perf_counter() - start < seconds:
            if self._process.status() == psutil.STATUS_ZOMBIE and self._steps_logged() == done:
                raise self._run.broken()
            time.sleep(POLL_SECONDS)
        if not done:
            self._family = family(self._process)
        for member in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.suspend()
        self._clock += time.perf_counter() - start
        self.step_ends += [self._clock] * (logged - done)

    def _steps_logged(self) -> int:
        log = self._run.trainer_log
        return log.read_bytes().count(STEP_LINE) if log.exists() else 0


def step_times(workload: Workload, scratch: Path, on_gpu: bool, options: dict[str, object] | None = None) -> StepTimes:
    """`options` are plain TRL's. Without them, its step is one micro-batch."""
    # A GPU works on while its process is suspended, so there a turn is a whole step.
    turn = math.inf if on_gpu else CPU_TURN_SECONDS
    runs = (
        TuneguardRun(workload, scratch),
        PlainRun(workload, scratch, **options or {"per_device_train_batch_size": workload.batch_size}),
    )
    with contextlib.ExitStack() as stack:
        players = []
        for run in runs:
            players.append(_Player(run, stack.enter_context(run.started())))
            players[-1].take_turn(math.inf)
        for step in range(2, workload.steps + 1):
            while behind := [player for player in players if len(player.step_ends) < step]:
                for player in behind if step % 2 else reversed(behind):
                    player.take_turn(turn)
    ours, theirs = ([end - start for start, end in pairwise(each.step_ends[WARM_UP_STEPS - 1 :])] for each in players)
    if not all(ours + theirs):
        raise Broken(f"A step takes less than {POLL_SECONDS} s, which is too short to time.")
    return StepTimes(workload, ours, theirs)
