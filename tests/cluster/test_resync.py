"""The controller's look for deletions that its watch has missed, against the real API server."""

import asyncio

from kubernetes.aio.config import new_client_from_config

from support.cluster import JOBS
from support.local import wait_for
from tuneguard.controller import client
from tuneguard.controller.cache import Cache
from tuneguard.controller.pod_view import Pod
from tuneguard.controller.resync import find_deleted


def test_a_job_and_a_pod_that_went_unseen_are_found_and_the_rest_is_kept(cluster, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 1)
    cache = Cache()
    for name in ("goes", "stays", "stays-too"):
        cluster.submit_command(name, "pass", nodeSelector={"gpu": "none"})
        cache.note_job(cluster.get("ftj", name), deleted=False)
        cache.note_pod(Pod.read(wait_for(lambda name=name: cluster.pods_of(name))[0]))
    cluster.kubectl("delete", "ftj", "goes", "--cascade=foreground")

    async def look(namespaces):
        async with await new_client_from_config(cluster.kubeconfig) as api:
            return await find_deleted(client.Client(api), cache, namespaces)

    assert (asyncio.run(look([])), asyncio.run(look([JOBS]))) == ({(JOBS, "goes")}, set())
    assert [name for _, name in cache.jobs] == ["stays", "stays-too"]
    assert [pod.gone for pods in cache.pods.values() for pod in pods.values()] == [True, False, False]
