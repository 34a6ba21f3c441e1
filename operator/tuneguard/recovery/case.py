"""A failure, with all that a remedy or a sentence may look at."""

from dataclasses import dataclass, replace

from tuneguard.api.records import Activity, HostRoom, ScriptFacts, SliceShape, Stage, Verdict
from tuneguard.api.spec import Spec
from tuneguard.api.status import GPU_OOM, OUT_OF_MEMORY, Attempt, Cause, Settings


@dataclass(frozen=True)
class Case:
    spec: Spec
    attempts: list[Attempt]
    """The last is the one that failed."""
    verdict: Verdict
    host: str | None = None
    """The Kubernetes node that it failed on."""
    in_step: bool = False
    """The trainer is alive, and asks whether it can go on."""
    undisturbed: bool = False
    """Nothing but the verdict says that the attempt was preempted."""
    nodes_wait: bool = False
    """The next attempt could run in the same pods."""
    unheard: bool = False
    """It may have committed a later step than is known."""
    waited: int = 0
    """For how many seconds its pods have failed to start."""

    @property
    def settings(self) -> Settings:
        return self.attempts[-1].settings

    @property
    def activity(self) -> Activity:
        if self.verdict.heartbeat:
            return self.verdict.heartbeat.activity
        return Activity.SCRIPT if self.spec.is_script else Activity.LOAD

    @property
    def script(self) -> ScriptFacts | None:
        """Absent until a script calls `tuneguard_trainer.train`."""
        return self.verdict.heartbeat.script if self.verdict.heartbeat else None

    @property
    def host_room(self) -> HostRoom | None:
        """Absent until the trainer knows the model's size."""
        return self.verdict.heartbeat.host if self.verdict.heartbeat else None

    @property
    def slice(self) -> SliceShape | None:
        return self.verdict.heartbeat.slice if self.verdict.heartbeat else None

    @property
    def stage(self) -> Stage | None:
        return self.slice.stage if self.slice else None

    @property
    def on_device(self) -> bool:
        """Whether the memory that ran out is the one that holds the tensors."""
        heartbeat = self.verdict.heartbeat
        return self.verdict.cause in GPU_OOM or heartbeat is None or heartbeat.device == "cpu"

    @property
    def min_length(self) -> int:
        return self.spec.recovery.min_length or max(self.attempts[0].settings.max_length // 4, 2)

    @property
    def in_float16(self) -> bool:
        return self.spec.model.dtype == "float16" and not self.settings.bf16

    @property
    def previous(self) -> Attempt | None:
        """The last earlier attempt that failed through no outside hand."""
        return next((each for each in reversed(self.attempts[:-1]) if each.cause is not Cause.PREEMPTED), None)

    @property
    def got_further(self) -> bool:
        """Whether the attempt committed a step that no earlier one had."""
        *earlier, own = (attempt.committed_step or 0 for attempt in self.attempts)
        return own > max(earlier, default=0)

    @property
    def _previous_in_vain(self) -> Attempt | None:
        """None if a new step has been committed since, also by an attempt that was then preempted."""
        furthest = max(self.attempts, key=lambda attempt: attempt.committed_step or 0)
        return self.previous if self.previous and furthest.number <= self.previous.number else None

    @property
    def moves_in_vain(self) -> int:
        """How many faults of a node came just before this failure, since the last new step."""
        return (self._previous_in_vain and self._previous_in_vain.moves) or 0

    @property
    def waited_in_vain(self) -> int:
        """The seconds for which the job has waited for a service, since the last new step."""
        return self.waited + ((self._previous_in_vain and self._previous_in_vain.waited_seconds) or 0)


def blame_job_without_nodes(case: Case) -> Case:
    """A local run cannot move, so it is for the user to mend the machine."""
    if case.verdict.cause is not Cause.NODE_FAILURE or case.host:
        return case
    return replace(case, verdict=case.verdict.model_copy(update={"cause": Cause.USER_ERROR}))


def blame_leak(case: Case) -> Case:
    """Memory that ran out while it was leaking calls for a restart. A smaller batch would only put the end off."""
    verdict, heartbeat = case.verdict, case.verdict.heartbeat
    if verdict.cause not in OUT_OF_MEMORY or heartbeat is None or heartbeat.leak is None:
        return case
    other_memory = heartbeat.leak.on_host == case.on_device
    restarted_in_vain = case.previous and case.previous.cause is Cause.MEMORY_LEAK and not case.got_further
    if other_memory or restarted_in_vain:
        return case
    leaked = {"cause": Cause.MEMORY_LEAK, "detail": f"{heartbeat.leak}, and ran out"}
    return replace(case, verdict=verdict.model_copy(update=leaked))
