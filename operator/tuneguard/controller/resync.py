"""Finds the deletions that a watch has missed. When kopf lists anew, it says nothing of what has gone meanwhile."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp

from tuneguard.api.job import PLURAL
from tuneguard.controller import names
from tuneguard.controller.cache import Cache, Key
from tuneguard.controller.client import Client, Refused

RESYNC_SECONDS = 120

log = logging.getLogger("tuneguard")


async def find_deleted(client: Client, cache: Cache, namespaces: list[str]) -> set[Key]:
    # What the cache learns during the listing may be too new to be in it.
    jobs = {job["metadata"]["uid"]: key for key, job in cache.jobs.items()}
    pods = {uid: key for key, own in cache.pods.items() for uid, pod in own.items() if not pod.gone}
    live: set[str] = set()
    for namespace in namespaces or [""]:
        live |= await client.uids(namespace, PLURAL) | await client.uids(namespace, "pods", names.UID_LABEL)
    for uid in jobs.keys() - live:
        if cache.jobs.get(jobs[uid], {}).get("metadata", {}).get("uid") == uid:
            del cache.jobs[jobs[uid]]
    for uid in pods.keys() - live:
        if pod := cache.pods.get(pods[uid], {}).get(uid):
            cache.note_pod(pod.model_copy(update={"gone": True}))
    return {key for uid, key in (jobs | pods).items() if uid not in live}


async def resync(client: Client, cache: Cache, namespaces: list[str], changed: Callable[[Key], None]) -> None:
    while True:
        await asyncio.sleep(RESYNC_SECONDS)
        try:
            for key in await find_deleted(client, cache, namespaces):
                changed(key)
        except (Refused, aiohttp.ClientError, OSError) as error:
            log.warning("Cannot look for missed deletions: %r", error)
