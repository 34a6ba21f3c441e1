"""Reads an output folder. Whatever is absent or damaged, short of the status, is left out."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from tuneguard.api.base import BadInput
from tuneguard.api.job import FineTuneJob
from tuneguard.api.status import Attempt, Status
from tuneguard.api.timeline import StepSample
from tuneguard.redaction import Redactor
from tuneguard.report.trace import Point, Trace, read_trace
from tuneguard.storage.facts import Facts, Lengths, public_settings, redactor_for
from tuneguard.storage.metrics import Figures, figures_in
from tuneguard.storage.output import OutputFolder

T = TypeVar("T")

# The only sample of a very short attempt can be this much older than its facts.
SAMPLE_SECONDS = 3


class Logged(BaseModel):
    """An entry of the trainer's log. A loss here may be NaN."""

    step: int = 0
    loss: float | None = None
    eval_loss: float | None = None


class _History(BaseModel):
    log_history: list[Logged]


@dataclass
class Run:
    folder: Path
    name: str
    status: Status | None
    """A cluster job has none before its first checkpoint."""
    facts: dict[int, Facts] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)
    history: list[Logged] = field(default_factory=list)
    metrics: list[Figures] = field(default_factory=list)
    """Of each step and evaluation, for a job that generates answers."""
    settings: dict[str, str] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)
    """The files that could not be read."""

    @property
    def attempts(self) -> list[Attempt]:
        return self.status.attempts if self.status else []

    def newest(self, fact: Callable[[Facts], T]) -> T | None:
        """An attempt that died early has only some of its facts."""
        return next(filter(None, map(fact, reversed(self.facts.values()))), None)

    @property
    def versions(self) -> dict[str, str]:
        return self.newest(lambda facts: facts.versions) or {}

    @property
    def options(self) -> dict[str, str]:
        return self.newest(lambda facts: facts.options) or {}

    @property
    def device(self) -> str | None:
        return self.newest(lambda facts: facts.device)

    @property
    def lengths(self) -> Lengths | None:
        return self.newest(lambda facts: facts.lengths)

    @property
    def is_script(self) -> bool:
        return self.settings.get("method") == "script"

    @property
    def highest_by_rank(self) -> list[StepSample]:
        """Each rank's sample with the highest peak. The highest of all comes first."""
        samples = [sample for trace in self.traces.values() for sample in trace.highest.values()]
        by_rank = {sample.rank: sample for sample in sorted(samples, key=lambda sample: sample.peak)}
        return sorted(by_rank.values(), key=lambda sample: (-sample.peak, sample.rank))

    @property
    def fullest(self) -> Point | None:
        """The highest peak of a rank or, for a script that reports no steps, of a node."""
        steps = [point for trace in self.traces.values() for point in trace.steps.points]
        nodes = [point for trace in self.traces.values() for point in trace.container]
        return max(steps or nodes, key=lambda point: point.peak, default=None)

    @property
    def measure(self) -> str | None:
        """What the ranks' figures count."""
        if not (samples := self.highest_by_rank):
            return None
        if samples[0].device == "cuda":
            return "tensors on the GPU"
        return "the data segment on a CPU" if samples[0].limit else "resident memory on a CPU"


def read_run(folder: Path) -> Run:
    output = OutputFolder(folder)
    try:
        os.scandir(folder).close()
        run = Run(folder, folder.resolve().name, _status(output))
        _fill(run, output)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    if not (run.status or run.facts or run.traces):
        raise BadInput(f"{folder} is not a job's output folder: it has no {output.status.name}.")
    return run


def _status(output: OutputFolder) -> Status | None:
    try:
        status = Status.model_validate_json(output.status.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        status = None
    if status is None or "phase" not in status.model_fields_set:
        raise BadInput(f"{output.status} is damaged, or is not a job's status.")
    return status


def _fill(run: Run, output: OutputFolder) -> None:
    def read(path: Path, parse: Callable[[bytes], T]) -> T | None:
        try:
            return parse(path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            run.damaged.append(str(path.relative_to(output.root)))
        return None

    job = read(output.stored_job, FineTuneJob.model_validate_json)
    redactor = redactor_for(job.spec if job else None, os.environ)
    found = {n: facts for n, path in output.all_facts().items() if (facts := read(path, Facts.model_validate_json))}
    # A job that left no result may be followed by another in the same folder, and its files stay.
    uid = job.metadata.uid if job else max(found.values(), key=lambda facts: facts.time).uid if found else None
    run.facts = {attempt: facts for attempt, facts in found.items() if facts.uid == uid}
    for attempt, timelines in output.all_timelines().items():
        try:
            facts, trace = found.get(attempt), read_trace(timelines)
        except OSError:
            run.damaged.append(f"the timeline of attempt {attempt}")
            continue
        if trace and (facts is None or (facts.uid == uid and facts.time <= trace.ended + SAMPLE_SECONDS)):
            run.traces[attempt] = trace

    histories = map(partial(read, parse=_History.model_validate_json), _history_files(output))
    run.history = next((each.log_history for each in histories if each), [])
    run.name = run.newest(lambda facts: facts.name) or (job.metadata.name if job else run.name)
    run.settings = run.newest(lambda facts: facts.settings) or (public_settings(job.spec, redactor) if job else {})
    if run.settings.get("method") == "grpo":
        run.metrics = read(output.metrics, lambda lines: list(filter(None, map(figures_in, lines.splitlines())))) or []
    if run.status:
        _redact(run.status, redactor)


def _history_files(output: OutputFolder) -> list[Path]:
    """The final one, and then those of the committed checkpoints, newest first."""

    def age(folder: Path) -> list[tuple[int, str]]:
        return [(len(name), name) for name in (folder.parent.name, folder.name)]

    committed = [path.parent for path in output.checkpoints.glob("*/*/manifest.json")]
    return [output.history, *(each / output.history.name for each in sorted(committed, key=age, reverse=True))]


def _redact(status: Status, redactor: Redactor) -> None:
    """A message may quote an error, and an error may quote anything."""
    status.message = redactor.text(status.message)
    status.warnings = [redactor.text(each) for each in status.warnings]
    for condition in status.conditions:
        condition.message = redactor.text(condition.message)
    for attempt in status.attempts:
        attempt.message = attempt.message and redactor.text(attempt.message)
        for recovery in attempt.recoveries:
            recovery.message = redactor.text(recovery.message)
