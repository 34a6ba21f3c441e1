"""What a decision means for the pods that exist."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from tuneguard.api.job import FineTuneJob
from tuneguard.api.status import Phase
from tuneguard.controller import kueue, names
from tuneguard.controller.pod_view import Pod

# Peers of a failed rank sit in a collective and hold GPUs, so they get little time.
PEER_GRACE_SECONDS = 5
# After a success, the other pods end by themselves and keep their logs.
LINGER = timedelta(seconds=60)


@dataclass(frozen=True)
class Chores:
    release: list[Pod]
    delete: list[tuple[Pod, int]]
    """Each with its grace period."""

    def __bool__(self) -> bool:
        return bool(self.release or self.delete)


def chores(job: FineTuneJob, stop: bool, pods: list[Pod], now: datetime) -> Chores:
    status = job.status
    ended = status.attempts[-1].ended_at if status.attempts else None
    over = status.phase is Phase.FAILED or (ended is not None and now >= ended + LINGER)
    delete = []
    for pod in pods:
        if pod.leaving:
            continue
        if pod.attempt < status.attempt or (over and not pod.state(names.TRAINER).terminated):
            delete.append((pod, PEER_GRACE_SECONDS))
        elif stop:
            delete.append((pod, max(job.spec.termination_grace_period_seconds, 1)))  # 0 would not wait for the end
    return Chores(kueue.to_release(job, pods, now), delete)
