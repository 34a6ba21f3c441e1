"""A job whose pods have only some of their nodes holds GPUs and trains nothing."""

import zlib
from datetime import datetime, timedelta

from tuneguard.api.job import FineTuneJob
from tuneguard.api.spec import Spec
from tuneguard.recovery.observation import Observation


def _placed(seen: Observation) -> list[datetime]:
    return [node.placed_at for node in seen.nodes.values() if node.placed_at]


def shortfall(spec: Spec, seen: Observation) -> str:
    return f"Only {len(_placed(seen))} of {spec.distributed.nodes} pods have a node."


def gives_way_at(spec: Spec, seen: Observation) -> datetime | None:
    """None unless the gang is partial. Each pod that finds a node starts the wait anew."""
    times = _placed(seen)
    if not 0 < len(times) < spec.distributed.nodes:
        return None
    return max(times) + timedelta(seconds=spec.schedule_timeout_seconds)


def pause(job: FineTuneJob) -> int:
    """It differs by job and attempt, or two gangs that block each other would return in step for ever."""
    spread = zlib.crc32(f"{job.metadata.uid}/{job.status.attempt}".encode()) / 2**32
    return max(round(job.spec.schedule_timeout_seconds * (1 + spread) / 4), 1)
