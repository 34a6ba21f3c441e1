"""Polls the guards for progress, off the reconcile path. At most one status write follows from each poll of a job."""

import asyncio
import zlib
from collections.abc import Callable

import aiohttp
from pydantic import TypeAdapter

from tuneguard.api.records import Heartbeat
from tuneguard.controller.cache import Cache, Key
from tuneguard.controller.pod_view import Pod
from tuneguard.guard.server import HEARTBEATS_PATH, PORT
from tuneguard.recovery.diagnosis import suspicion

POLL_SECONDS = 10
# The API server checks all of a job's rules at each write of its status, and has other tenants to serve.
MAX_JOBS_A_SECOND = 25
TIMEOUT_SECONDS = 3
MAX_BYTES = 2**18

_HEARTBEATS = TypeAdapter(list[Heartbeat])


def _live_pods(cache: Cache, key: Key) -> list[Pod]:
    pods = cache.pods.get(key, {}).values()
    return [pod for pod in pods if not pod.gone and pod.spec.node_name and pod.status.phase in ("Pending", "Running")]


async def poll_guards(cache: Cache, changed: Callable[[Key], None]) -> None:
    def period() -> float:
        return max(POLL_SECONDS, len(followed) / MAX_JOBS_A_SECOND)

    async def follow(key: Key) -> None:
        # Each job has its own moment, so that a thousand are not polled in one burst.
        await asyncio.sleep(zlib.crc32("/".join(key).encode()) / 2**32 * period())
        while pods := _live_pods(cache, key):
            answers = await asyncio.gather(*(_ask(session, pod) for pod in pods))
            for pod, heartbeats in zip(pods, answers, strict=True):
                if heartbeats and pod.metadata.uid in cache.pods.get(key, {}):
                    cache.heartbeats[pod.metadata.uid] = [max(heartbeats, key=suspicion)]
            changed(key)  # heard or not: this is also what ends the wait for a guard or a lost node
            await asyncio.sleep(period())
        followed.remove(key)

    followed: set[Key] = set()
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(timeout=timeout, connector=connector, auto_decompress=False) as session,
        asyncio.TaskGroup() as tasks,
    ):
        while True:
            for key in cache.pods.keys() - followed:
                if _live_pods(cache, key):
                    followed.add(key)
                    tasks.create_task(follow(key))
            await asyncio.sleep(POLL_SECONDS / 5)


async def _ask(session: aiohttp.ClientSession, pod: Pod) -> list[Heartbeat]:
    address = pod.status.pod_ip
    if address is None:
        return []
    host = f"[{address}]" if ":" in address else address
    try:
        async with session.get(f"http://{host}:{PORT}{HEARTBEATS_PATH}", allow_redirects=False) as response:
            body = b""
            while len(body) <= MAX_BYTES and (chunk := await response.content.readany()):
                body += chunk
        return _HEARTBEATS.validate_json(body)
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return []
