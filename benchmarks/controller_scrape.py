"""The CPU time of one scrape of a controller that watches 1,000 jobs, each with two relaunches behind it."""

import statistics
import time
from datetime import UTC, datetime

from prometheus_client import generate_latest

from tuneguard.api.spec import Remedy
from tuneguard.api.status import Cause, Phase, Settings, Status
from tuneguard.controller.cache import Cache
from tuneguard.controller.metrics import Metrics
from tuneguard.recovery import ledger

JOBS, REPEATS = 1000, 9


def relaunched_twice() -> Status:
    status, now = Status(phase=Phase.RUNNING, step=500, total_steps=8000), datetime.now(UTC)
    for cause, remedy in ((Cause.GPU_OOM_CAPACITY, Remedy.REDUCE_BATCH), (Cause.PREEMPTED, None)):
        ledger.add_attempt(status, Settings())
        attempt = status.attempts[-1]
        attempt.cause, attempt.remedy, attempt.ended_at = cause, remedy, now
    ledger.add_attempt(status, Settings())
    ledger.derive_conditions(status, now)
    return status


def main() -> None:
    cache, status = Cache(), relaunched_twice().to_dict()
    metrics = Metrics(cache)
    for label, changed in (("every job has changed", JOBS), ("none has", 0)):
        seconds = []
        for _ in range(REPEATS):
            for index in range(changed):
                metadata = {"namespace": "default", "name": f"job-{index}"}
                cache.note_job({"metadata": metadata, "spec": {}, "status": status}, deleted=False)
            began = time.process_time()
            text = generate_latest(metrics.registry)
            seconds.append(time.process_time() - began)
        series = text.count(b"\ntuneguard_job_")
        print(f"{label}: {statistics.median(seconds) * 1000:.0f} ms, {series:,} series, {len(text) / 2**10:,.0f} KiB")


if __name__ == "__main__":
    main()
