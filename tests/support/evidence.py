"""Jobs and heartbeats for the tests of the pure functions."""

from datetime import UTC, datetime, timedelta

from support.jobs import manifest, merged
from tuneguard.api.records import Activity, Error, Heartbeat, Progress, SliceShape, Verdict
from tuneguard.api.validation import parse_job
from tuneguard.recovery.decide import decide
from tuneguard.recovery.diagnosis import Evidence, diagnose
from tuneguard.recovery.observation import Node, Observation

NOW = datetime(2026, 1, 1, tzinfo=UTC)
MIG_OOM = (
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1154, please report a bug '
    "to PyTorch."
)
QUANTIZED_DOES_NOT_FIT = "Some modules are dispatched on the CPU or the disk. Make sure you have enough GPU RAM."
SMALL_SHM = {
    "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}}],
    "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
}


def cuda_oom(
    requested="20.00 MiB",
    allocated="77.89 GiB",
    unallocated="641.53 MiB",
    free="6.62 MiB",
    total="79.11 GiB",
    allowed=None,
):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested}. GPU 0 has a total capacity of "
        f"{total} of which {free} is free. {f'{allowed} allowed; ' if allowed else ''}Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and {unallocated} is reserved by PyTorch but unallocated."
    )


def heartbeat(shape=(8, 8192), activity=Activity.TRAIN, error=None, device="cuda", rank=0, **progress):
    facts = {"step": 163, "total_steps": 8000, "resumed_from_step": 0, "committed_step": 150}
    return Heartbeat(
        rank=rank,
        pid=1,
        time=0,
        device=device,
        activity=activity,
        slice=shape and SliceShape(rows=shape[0], length=shape[1]),
        progress=Progress(**{"max_length": 8192, "truncated_tokens": 0} | facts | progress),
        error=error and Error(text=error),
    )


def failed(error=None, killed=False, **facts):
    return diagnose(Evidence(heartbeat(error=error, **facts), exit_code=1, oom_killed=killed))


def succeeded(**facts):
    return Verdict(heartbeat=heartbeat(None, Activity.DONE, **{"step": 8000} | facts))


class Story:
    """A job that is driven through the decision function, as a driver would."""

    def __init__(self, **spec):
        self.job = parse_job(manifest(**{"training": {"maxLength": 8192}} | spec))
        self.job.metadata.uid = "uid"
        self.now = NOW
        self.see()

    @property
    def status(self):
        return self.job.status

    @property
    def settings(self):
        return self.status.attempts[-1].settings

    def see(self, *nodes, obstacle=None, after=0):
        self.now += timedelta(seconds=after)
        decision = decide(self.job, Observation(dict(enumerate(nodes)), obstacle), self.now)
        self.job.status = decision.status
        return decision

    @property
    def remedies(self):
        return [attempt.remedy for attempt in self.status.attempts if attempt.remedy]

    def end(self, verdict, host=None):
        return self.see(*[Node(verdict=verdict, ended_at=self.now, host=host)] * self.job.spec.distributed.nodes)


def edit(story, **changes):
    story.job.spec = parse_job(manifest(**merged(story.job.spec.to_dict(), changes))).spec
