"""The benchmark's own calls to the API server, and its watches."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import aiohttp

from tuneguard.api.job import API_VERSION, PLURAL
from tuneguard.api.spec import KubernetesObject

T = TypeVar("T")
Listener = Callable[[str, KubernetesObject], None]

AT_ONCE = 8
PATIENCE_SECONDS, WATCH_SECONDS = 600, 86_400
# What Prometheus 3 asks for.
SCRAPE_HEADERS = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}


class Broken(Exception):
    """The benchmark cannot go on, and the message says why."""


def path(namespace: str, plural: str, *rest: str) -> str:
    root = f"/apis/{API_VERSION}" if plural == PLURAL else "/api/v1"
    return "/".join([root, "namespaces", namespace, plural, *rest])


async def until(what: str, holds: Callable[[], T | None], interval: float = 0.05) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := holds()):
        if time.monotonic() > deadline:
            raise Broken(f"waited {PATIENCE_SECONDS} s in vain for {what}")
        await asyncio.sleep(interval)
    return found


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]]) -> None:
    left = iter(items)

    async def worker() -> None:
        for item in left:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))


class Api:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def call(self, method: str, url: str, body: object = None, tolerate: tuple[int, ...] = ()) -> Any:
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        async with self._session.request(method, url, json=body, headers=headers) as response:
            answer = await response.json()
        if response.status >= 300 and response.status not in tolerate:
            raise Broken(f"{method} {url}: {answer['message']}")
        return answer

    async def scrape(self, namespace: str, pod: str, port: int) -> bytes:
        url = path(namespace, "pods", f"{pod}:{port}", "proxy/metrics")
        async with self._session.get(url, headers=SCRAPE_HEADERS, raise_for_status=True) as response:
            return await response.read()

    async def watch(self, url: str, listener: Listener) -> None:
        """The API server ends a watch that falls behind in a burst. Resuming it can only make a time longer."""
        query = {"watch": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        while True:
            async with self._session.get(url, params=query, raise_for_status=True) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise Broken(f"the watch of {url} failed: {event['object']['message']}")
                    query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    listener(event["type"], event["object"])
