"""A node with no kubelet. The real scheduler binds pods to it, nothing runs in them, and this writes their status."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime

from benchmarks.scale import stand_in_guard
from benchmarks.scale.api import AT_ONCE, path, until
from benchmarks.scale.cluster import Namespace

from tuneguard.api.records import Activity, Verdict
from tuneguard.api.spec import KubernetesObject
from tuneguard.api.status import Cause
from tuneguard.controller import names
from tuneguard.recovery.diagnosis import failure

MARK = "tuneguard.dev/stand-in"
PLACEMENT = {"nodeSelector": {MARK: "true"}, "tolerations": [{"key": MARK, "operator": "Exists"}]}
GUARD_POD = "stand-in-guard"
READY_SECONDS = 10


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _container(name: str, state: KubernetesObject) -> KubernetesObject:
    return {"name": name, "state": state, "ready": "running" in state, "restartCount": 0, "image": name, "imageID": ""}


def _ended(name: str, verdict: Verdict) -> KubernetesObject:
    end = {"exitCode": 1 if verdict.cause else 0, "finishedAt": _now(), "message": verdict.termination_message()}
    return _container(name, {"terminated": end})


@dataclass(frozen=True)
class StandIns:
    space: Namespace
    guard_address: str
    began: float

    def pod_of(self, job: str) -> str:
        return f"{job}-{self.space.jobs[job]['attempt']}-0"

    async def _write(self, pod: str, status: KubernetesObject, tolerate: tuple[int, ...] = ()) -> None:
        await self.space.api.call("PATCH", path(self.space.name, "pods", pod, "status"), {"status": status}, tolerate)

    async def tend(self) -> None:
        while True:
            metadata = (await self.space.news.get())["metadata"]
            if names.JOB_LABEL not in metadata.get("labels", {}):
                continue
            if "deletionTimestamp" in metadata:
                url = path(self.space.name, "pods", metadata["name"])
                await self.space.api.call("DELETE", url, {"gracePeriodSeconds": 0}, tolerate=(404,))
                continue
            running = {"running": {"startedAt": _now()}}
            status = {
                "phase": "Running",
                "podIP": self.guard_address,
                "podIPs": [{"ip": self.guard_address}],
                "initContainerStatuses": [_container(names.GUARD, running)],
                "containerStatuses": [_container(names.TRAINER, running)],
            }
            await self._write(metadata["name"], status, tolerate=(404,))

    async def run_out_of_memory(self, pod: str, rows: int = 8) -> None:
        """As in a real pod, the guard still runs when the trainer's end is reported."""
        heartbeat = stand_in_guard.heartbeat(stand_in_guard.step_since(self.began), rows)
        verdict = failure(Cause.GPU_OOM_CAPACITY, "CUDA out of memory. Tried to allocate 8.02 GiB.", heartbeat)
        await self._write(pod, {"containerStatuses": [_ended(names.TRAINER, verdict)]})

    async def evict(self, pod: str) -> None:
        await self._write(pod, {"phase": "Failed", "reason": "Evicted", "message": "The node was low on inodes."})

    async def succeed(self, pod: str) -> None:
        last = stand_in_guard.heartbeat(stand_in_guard.TOTAL_STEPS)
        verdict = Verdict(heartbeat=last.model_copy(update={"activity": Activity.DONE}))
        guard, trainer = _ended(names.GUARD, verdict), _ended(names.TRAINER, verdict)
        await self._write(pod, {"phase": "Succeeded", "initContainerStatuses": [guard], "containerStatuses": [trainer]})


async def _start_guard(space: Namespace, image: str, began: float) -> str:
    command = ["python", "-c", inspect.getsource(stand_in_guard), str(began)]
    spec = {"containers": [{"name": "guard", "image": image, "command": command}]}
    await space.api.call("POST", path(space.name, "pods"), {"metadata": {"name": GUARD_POD}, "spec": spec})
    return str(await until("the stand-in guard", lambda: space.pods.get(GUARD_POD, {}).get("status", {}).get("podIP")))


async def _stay_ready(space: Namespace) -> None:
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}
        await space.api.call("PATCH", f"/api/v1/nodes/{space.name}/status", {"status": {"conditions": [ready]}})
        await asyncio.sleep(READY_SECONDS)


@contextlib.asynccontextmanager
async def stand_ins(space: Namespace, operator_image: str) -> AsyncIterator[StandIns]:
    began = time.time()
    pods = StandIns(space, await _start_guard(space, operator_image, began), began)
    room = {"cpu": "100k", "memory": "1Pi", "pods": "100k"}
    node = {
        "metadata": {"name": space.name, "labels": PLACEMENT["nodeSelector"]},
        "spec": {"taints": [{"key": MARK, "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }
    await space.api.call("POST", "/api/v1/nodes", node)
    try:
        async with asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(each) for each in (_stay_ready(space), *(pods.tend() for _ in range(AT_ONCE)))]
            yield pods
            for helper in helpers:
                helper.cancel()
    finally:
        await space.api.call("DELETE", f"/api/v1/nodes/{space.name}")
