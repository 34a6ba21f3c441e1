"""A rank's heartbeat."""

import faulthandler
import math
import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tuneguard.api.launch import Launch
from tuneguard.api.records import (
    MAX_WARNINGS,
    Activity,
    Answers,
    Card,
    Error,
    Heartbeat,
    HostRoom,
    Leak,
    Memory,
    Progress,
    ScriptFacts,
    SliceShape,
    Snapshots,
    Stage,
    Verdict,
)
from tuneguard.api.spec import Remedy
from tuneguard.api.status import InStepRecovery, Settings
from tuneguard.guard.mailbox import STACK_SIGNAL, Mailbox
from tuneguard.recovery.diagnosis import Evidence, diagnose, one_line
from tuneguard.recovery.ledger import MAX_WARNING_BYTES
from tuneguard.redaction import Redactor, secrets_of
from tuneguard_trainer.runtime.errors import as_evidence
from tuneguard_trainer.runtime.user_warnings import listening

PATIENCE_FACTOR = 10


class Pace:
    """Learns how long the job takes from one heartbeat to the next, for each activity."""

    def __init__(self) -> None:
        self._longest: dict[Activity | Stage, float] = {}
        self._most_tokens: dict[Activity | Stage, int] = defaultdict(int)
        self._current: tuple[Activity | Stage, int, float] | None = None

    def patience(self, activity: Activity | Stage, tokens: int, now: float, timed: bool = True) -> float | None:
        """Times the work that ends now. None if the work that begins is untimed, new, or larger than any before."""
        if self._current:
            ended, size, began = self._current
            self._longest[ended] = max(self._longest.get(ended, 0), now - began)
            self._most_tokens[ended] = max(self._most_tokens[ended], size)
        self._current = (activity, tokens, now) if timed and activity is not Activity.LOAD else None
        if self._current is None or activity not in self._longest or tokens > self._most_tokens[activity]:
            return None
        return PATIENCE_FACTOR * self._longest[activity]


class Reporter:
    """The one owner of a rank's heartbeat. Other parts tell it what they do. They may read it, and set no field."""

    def __init__(self, mailbox: Mailbox | None, rank: int, secrets: Redactor | None = None) -> None:
        """Without a mailbox, as in `plan`, nobody hears of it."""
        self.heartbeat = Heartbeat(rank=rank, pid=os.getpid(), time=0)
        self._mailbox, self._secrets, self._pace = mailbox, secrets or Redactor(), Pace()
        self._measure: Callable[[], Memory | None] = lambda: None
        self._read_card: Callable[[], Card | None] = lambda: None
        if mailbox:  # faulthandler answers from C, so also while the rank is blocked in a collective
            faulthandler.register(STACK_SIGNAL, os.open(mailbox.stack(rank), os.O_WRONLY | os.O_CREAT, 0o644))

    @property
    def progress(self) -> Progress:
        if self.heartbeat.progress is None:
            raise RuntimeError("there is no progress before the data is prepared")
        return self.heartbeat.progress

    def runs_on(self, gpu: bool, has_bf16: bool, measure: Callable[[], Memory]) -> None:
        self.heartbeat.device, self.heartbeat.has_bf16, self._measure = "cuda" if gpu else "cpu", has_bf16, measure

    def follows_card(self, read: Callable[[], Card | None]) -> None:
        self._read_card = read

    def starts_from(self, progress: Progress) -> None:
        self.heartbeat.progress = progress

    def will_train(self, summary: str) -> None:
        self.heartbeat.summary = summary

    def model_takes(self, remedies: list[Remedy]) -> None:
        self.heartbeat.model_takes = remedies

    def cannot_shard_further(self) -> None:
        self.heartbeat.can_shard_further = False

    def script_allows(self, facts: ScriptFacts) -> None:
        self.heartbeat.script = facts.model_copy()

    def will_take(self, total_steps: int) -> None:
        self.progress.total_steps = total_steps

    def holds(self, parameter_share: float) -> None:
        self.progress.parameter_share = parameter_share

    def begin(self, activity: Activity, shape: SliceShape | None = None, timed: bool = True) -> None:
        """`timed` is false for work whose time says nothing of the activity's usual one."""
        heartbeat = self.heartbeat
        if heartbeat.error is None:  # after a failure, what the rank was doing is evidence
            kind, tokens = (shape.stage or activity, shape.tokens) if shape else (activity, 0)
            heartbeat.patience = self._pace.patience(kind, tokens, time.monotonic(), timed)
            heartbeat.activity, heartbeat.slice, heartbeat.memory = activity, shape, self._measure()
        self._post()

    def rehearsing(self, now: bool, step: int | None = None) -> None:
        self.heartbeat.rehearsing, self.heartbeat.rehearsed_step = now, step

    def slice_fitted(self, shape: SliceShape) -> None:
        largest = self.heartbeat.largest_slice
        if largest is None or shape.tokens > largest.tokens:
            self.heartbeat.largest_slice = shape

    def step_ended(
        self,
        step: int,
        loss: float | None,
        tokens: int,
        padded_tokens: int,
        waited: float | None,
        has_signal: bool | None = None,
    ) -> None:
        """`loss` is None for a step that was not finite. Without `has_signal`, a loss of 0 means there was none."""
        progress = self.progress
        progress.step = step
        progress.tokens += tokens
        progress.padded_tokens += padded_tokens
        if waited is not None:
            progress.waiting_seconds = (progress.waiting_seconds or 0) + waited
        if loss is not None:
            learns = bool(loss) if has_signal is None else has_signal
            progress.loss, progress.zero_loss_steps = loss, 0 if learns else progress.zero_loss_steps + 1

    def answered(self, metrics: Mapping[str, float]) -> None:
        """With the step's metrics, whether or not it generated anything."""
        if (length := metrics.get("completions/mean_length")) is not None:
            first = self.progress.answers.first_length if self.progress.answers else length
            reward, cut_off = _finite(metrics.get("reward")), metrics["completions/clipped_ratio"]
            self.progress.answers = Answers(reward=reward, length=length, cut_off=cut_off, first_length=first)

    def step_took(self, seconds: float) -> None:
        self.progress.step_seconds = round(self.progress.step_seconds + seconds, 4)

    def takes_snapshots(self, facts: Snapshots) -> None:
        self.heartbeat.snapshots = facts

    def publish(self) -> None:
        """For news that begins no other work."""
        self._post()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        if (loss := metrics.get("eval_loss")) is not None:
            self.progress.eval_loss = _finite(loss)
        if "eval_completions/mean_length" in metrics:
            self.progress.eval_reward = _finite(metrics.get("eval_reward"))

    def exports(self, step: int) -> None:
        self.progress.exported_step = step

    def has_committed(self, step: int) -> bool:
        return step == self.progress.committed_step

    def committed(self, step: int, portable: bool, seconds: float | None = None) -> None:
        self.progress.committed_step, self.progress.portable = step, portable
        self.progress.committed_seconds = seconds or self.progress.committed_seconds

    def recovered(self, recovery: InStepRecovery, settings: Settings) -> None:
        self.heartbeat.recoveries.append(recovery)
        self.heartbeat.settings = settings

    def resized(self, settings: Settings) -> None:
        self.heartbeat.settings = settings

    def leaks(self, leak: Leak | None) -> None:
        self.heartbeat.leak = leak

    def warn(self, message: str) -> None:
        told, message = self.heartbeat.warnings, one_line(self._secrets.plainly(message), MAX_WARNING_BYTES)
        if message not in told and len(told) < MAX_WARNINGS:
            told.append(message)
            self._post()

    def host_room(self, room: HostRoom) -> None:
        self.heartbeat.host = room
        self._post()

    def verdict_on(self, error: BaseException) -> Verdict:
        """What the controller would make of it, if the rank ended now."""
        return diagnose(Evidence(self.heartbeat.model_copy(update={"error": as_evidence(error)})))

    def fail(self, error: Error) -> None:
        # The device may be unusable by now, so its memory is not measured again.
        self.heartbeat.error = error.model_copy(update={"text": self._secrets.plainly(error.text)})
        self.heartbeat.patience = None
        self._post()

    def _post(self) -> None:
        self.heartbeat.time, self.heartbeat.card = time.time(), self._read_card()
        if self._mailbox:
            self._mailbox.post_heartbeat(self.heartbeat)


def _finite(figure: float | None) -> float | None:
    return figure if figure is not None and math.isfinite(figure) else None


@contextmanager
def reporting(launch: Launch) -> Iterator[Reporter]:
    """Warnings within the block, and an error that ends it, reach this rank's heartbeat."""
    rank = int(os.environ.get("RANK", "0"))
    reporter = Reporter(Mailbox(launch.mailbox), rank, secrets_of(launch.job.spec, os.environ))
    data_limit = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        try:
            reporter.begin(Activity.LOAD)
            with listening(reporter.warn):
                yield reporter
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, data_limit)  # reporting needs memory too
    except BaseException as error:
        reporter.fail(as_evidence(error))
        raise
