"""A work queue: one worker at a time for each job, urgent work first, and a growing wait after an error."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from enum import IntEnum
from itertools import count

from tuneguard.controller.cache import Key
from tuneguard.controller.client import Refused

WORKERS = 8
# So that a job whose pods have ended finds a worker, whatever slow launches the others are in.
URGENT_WORKERS = 4
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.1, 30
WORK_SECONDS = 60

log = logging.getLogger("tuneguard")


class Urgency(IntEnum):
    FAILURE = 0
    CHANGE = 1
    ROUTINE = 2


class WorkQueue:
    def __init__(self, work: Callable[[Key], Awaitable[float | None]]) -> None:
        """`work` may return the seconds after which it wants the key again."""
        self._work = work
        # A key may stand in these several times. It is worked on if it is still wanted when its turn comes.
        self._ready: asyncio.PriorityQueue[tuple[Urgency, int, Key]] = asyncio.PriorityQueue()
        self._urgent: asyncio.Queue[tuple[Urgency, int, Key]] = asyncio.Queue()
        self._turns = count()
        self._wanted: dict[Key, Urgency] = {}
        self._busy: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._backoff: dict[Key, float] = {}

    def add(self, key: Key, urgency: Urgency = Urgency.CHANGE) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted or urgency < self._wanted[key]:
            self._wanted[key] = urgency
            if key not in self._busy:
                self._offer(key)

    def _offer(self, key: Key) -> None:
        entry = (self._wanted[key], next(self._turns), key)
        self._ready.put_nowait(entry)
        if entry[0] is Urgency.FAILURE:
            self._urgent.put_nowait(entry)

    @property
    def is_stuck(self) -> bool:
        """Work has outlasted its timeout, so only a restart frees that job."""
        return any(time.monotonic() - since > 2 * WORK_SECONDS for since in self._busy.values())

    async def run(self) -> None:
        await asyncio.gather(*map(self._worker, [self._ready] * WORKERS + [self._urgent] * URGENT_WORKERS))

    async def _worker(self, source: asyncio.Queue[tuple[Urgency, int, Key]]) -> None:
        while True:
            await asyncio.sleep(0)  # work that waits for nothing would keep the watches and the probe from their turn
            urgency, _, key = await source.get()
            if key in self._busy or self._wanted.get(key) is not urgency:
                continue
            del self._wanted[key]
            self._busy[key] = time.monotonic()
            delay = await self._attempt(key)
            del self._busy[key]
            if key in self._wanted:
                self._offer(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _attempt(self, key: Key) -> float | None:
        try:
            async with asyncio.timeout(WORK_SECONDS):
                delay = await self._work(key)
        except Exception as error:
            wait = self._backoff.get(key, FIRST_RETRY_SECONDS)
            self._backoff[key] = min(2 * wait, MAX_RETRY_SECONDS)
            # A conflict only means that the job has changed since it was read.
            level = logging.DEBUG if isinstance(error, Refused) and error.code == 409 else logging.WARNING
            unexpected = not isinstance(error, Refused | OSError)
            log.log(level, "%s/%s: %.1000r; again in %g s", *key, error, wait, exc_info=unexpected)
            return wait
        self._backoff.pop(key, None)
        return delay
