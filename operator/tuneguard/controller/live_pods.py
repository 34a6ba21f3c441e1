"""Reads a job's pods afresh. A list by label makes the API server go through every pod of the namespace."""

import asyncio

from tuneguard.api.job import FineTuneJob
from tuneguard.api.spec import KubernetesObject
from tuneguard.controller import kueue, names
from tuneguard.controller.client import Client
from tuneguard.controller.pod_view import Pod
from tuneguard.recovery.topology import running_spec

MAX_READS_BY_NAME = 16


async def live_pods(client: Client, job: FineTuneJob, remembered: list[Pod]) -> list[Pod]:
    """A remembered pod that no longer exists is marked as gone. An earlier attempt's may be left to the watch."""
    bodies = await _read(client, job, remembered)
    own = [body for body in bodies if body["metadata"].get("labels", {}).get(names.UID_LABEL) == job.metadata.uid]
    live = {pod.metadata.uid: pod for pod in map(Pod.read, own) if pod}
    gone = [pod.model_copy(update={"gone": True}) for pod in remembered if pod.metadata.uid not in live]
    return [*gone, *live.values()]


async def _read(client: Client, job: FineTuneJob, remembered: list[Pod]) -> list[KubernetesObject]:
    nodes = running_spec(job.spec, job.status).distributed.nodes if job.status.attempts else 0
    wanted = {names.pod_name(job, node) for node in range(nodes)}
    wanted |= {pod.metadata.name for pod in remembered if not pod.gone}
    # Which group a new pod joins depends on earlier attempts' pods, even those that the watch has yet to show.
    if kueue.queue(job) or len(wanted) > MAX_READS_BY_NAME:
        return await client.select(job.metadata.namespace, "pods", f"{names.UID_LABEL}={job.metadata.uid}")
    found = await asyncio.gather(*(client.get(job.metadata.namespace, "pods", name) for name in sorted(wanted)))
    return [body for body in found if body]
