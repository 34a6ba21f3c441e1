"""Starts a contender as a fresh process, and reads what it leaves behind."""

import contextlib
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from benchmarks.hand_tuning.workload import Workload

from tuneguard.api.quantity import amount
from tuneguard.api.status import OUT_OF_MEMORY, Status
from tuneguard.guard.cgroup import resident
from tuneguard.recovery.diagnosis import Evidence, diagnose
from tuneguard.storage.output import OutputFolder

FINISHED, RAN_OUT, STOPPED = "finished", "out of memory", "stopped"
POLL_SECONDS = 0.05


class Broken(Exception):
    """A contender failed for a reason that says nothing about it."""


@dataclass(frozen=True)
class Outcome:
    ending: str
    wall_seconds: float
    loop_seconds: float | None
    step: int
    total_steps: int | None
    steps_lost: int
    padded_tokens: int | None
    launches: int
    output: Path
    rehearsal_seconds: float = 0
    recoveries: int = 0


class Run:
    """A folder with a workload in it, and the command that trains it there."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self.workload = workload
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.job_file = workload.write(self.folder)
        self.output = OutputFolder(self.folder / "output")
        self.transcript = self.folder / "transcript.txt"

    @property
    def command(self) -> list[str]:
        raise NotImplementedError

    @property
    def trainer_log(self) -> Path:
        return self.transcript

    @contextlib.contextmanager
    def started(self) -> Iterator[psutil.Popen]:
        with self.transcript.open("wb") as sink:
            environment = self.workload.rank_environment()
            process = psutil.Popen(self.command, env=environment, stdout=sink, stderr=subprocess.STDOUT)
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in family(process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()

    def timed(self, patience: float | None) -> tuple[str, float]:
        start = time.perf_counter()
        with self.started() as process:
            while (code := process.poll()) is None:
                if time.perf_counter() - start > (patience or math.inf):
                    return STOPPED, time.perf_counter() - start
                if self.is_over_limit(process):
                    return RAN_OUT, time.perf_counter() - start
                time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - start
        if code and not self.ran_out():
            raise self.broken()
        return RAN_OUT if code else FINISHED, seconds

    def ran_out(self) -> bool:
        raise NotImplementedError

    def is_over_limit(self, process: psutil.Process) -> bool:
        """Tuneguard's own guard holds it to a limit on resident memory."""
        return False

    def broken(self) -> Broken:
        return Broken(f"{' '.join(self.command)} failed:\n{self.transcript.read_text(errors='replace')[-4000:]}")

    def last_logged(self, key: str) -> Any:
        history = json.loads(self.output.history.read_text())["log_history"] if self.output.history.exists() else []
        return next((entry[key] for entry in reversed(history) if key in entry), None)


class TuneguardRun(Run):
    @property
    def command(self) -> list[str]:
        program = Path(sys.executable).with_name("tuneguard")
        return [str(program), "run", str(self.job_file), "--output", str(self.output.root)]

    @property
    def trainer_log(self) -> Path:
        return self.output.log(attempt=1, node=0)

    @property
    def status(self) -> Status:
        return Status.model_validate_json(self.output.status.read_text())

    def ran_out(self) -> bool:
        return self.output.status.exists() and self.status.last_cause in OUT_OF_MEMORY

    def outcome(self) -> Outcome:
        ending, seconds = self.timed(None)
        status, logs = self.status, "".join(path.read_text() for path in self.trainer_log.parent.glob("*.log"))
        return Outcome(
            ending=ending,
            wall_seconds=seconds,
            loop_seconds=self.last_logged("train_runtime") if status.attempt == 1 else None,
            step=status.step,
            total_steps=status.total_steps,
            steps_lost=status.steps_lost,
            padded_tokens=self.last_logged("padded_tokens"),
            launches=status.attempt,
            rehearsal_seconds=sum(map(float, re.findall(r"The rehearsal took ([\d.]+) s", logs))),
            recoveries=sum(len(attempt.remedies) for attempt in status.attempts),
            output=self.output.root,
        )


class PlainRun(Run):
    def __init__(self, workload: Workload, scratch: Path, **options: object) -> None:
        super().__init__(workload, scratch)
        self.options = options

    @property
    def command(self) -> list[str]:
        script = Path(__file__).with_name("plain_trl.py")
        return [sys.executable, str(script), str(self.job_file), str(self.output.root), json.dumps(self.options)]

    def ran_out(self) -> bool:
        return diagnose(Evidence(output=self.transcript.read_text(errors="replace"))).cause in OUT_OF_MEMORY

    def is_over_limit(self, process: psutil.Process) -> bool:
        return self.workload.is_resident and resident(process.pid) > amount(self.workload.memory_limit or 0)

    def outcome(self, patience: float | None = None, restarts: int = 0) -> Outcome:
        launches = [self.timed(patience)]
        while launches[-1][0] == RAN_OUT and len(launches) <= restarts:
            launches.append(self.timed(patience))
        journal = self.output.root / "journal.jsonl"
        events = [json.loads(line) for line in journal.read_text().splitlines()] if journal.exists() else []
        steps = [event for event in events if "step" in event]
        last = steps[-1] if steps else {"step": 0, "of": None}
        return Outcome(
            ending=launches[-1][0],
            wall_seconds=sum(seconds for _, seconds in launches),
            loop_seconds=next((event["loop_seconds"] for event in events if "loop_seconds" in event), None),
            step=last["step"],
            total_steps=last["of"],
            steps_lost=len(steps) - last["step"],
            padded_tokens=sum(event.get("padded_tokens", 0) for event in events),
            launches=len(launches),
            output=self.output.root,
        )


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
