"""The controller's work queue."""

import asyncio

from tuneguard.controller import queue
from tuneguard.controller.queue import Urgency, WorkQueue


def run(work, scene):
    async def main():
        waiting = WorkQueue(work)
        workers = asyncio.create_task(waiting.run())
        async with asyncio.timeout(30):
            await scene(waiting)
        workers.cancel()

    asyncio.run(main())


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)


def test_a_failure_is_answered_while_slow_work_holds_every_other_worker():
    begun = []

    async def work(key):
        begun.append(key)
        await asyncio.Event().wait()

    async def scene(waiting):
        for number in range(100):
            waiting.add(number)
        await until(lambda: len(begun) == queue.WORKERS)
        waiting.add(99, Urgency.FAILURE)
        await until(lambda: 99 in begun)

    run(work, scene)
    assert begun == [*range(queue.WORKERS), 99]


def test_a_job_that_always_raises_or_hangs_delays_no_other_and_is_never_worked_on_twice_at_once(monkeypatch):
    monkeypatch.setattr(queue, "WORK_SECONDS", 0.05)
    calls, inside, overlaps = [], set(), []

    async def work(key):
        calls.append(key)
        overlaps.extend(inside & {key})
        inside.add(key)
        try:
            await asyncio.sleep(99 if key[1] == "hangs" else 0)
            assert key[1] != "raises"
        finally:
            inside.discard(key)

    async def scene(waiting):
        for urgency in reversed(Urgency):
            for name in ("hangs", "raises", "fine"):
                waiting.add(("a", name), urgency)
            await asyncio.sleep(0)
        await until(lambda: calls.count(("a", "hangs")) >= 3 and calls.count(("a", "raises")) >= 3)

    run(work, scene)
    assert (("a", "fine") in calls[:3], overlaps) == (True, [])


def test_work_that_outlasts_its_timeout_fails_the_probe(monkeypatch):
    monkeypatch.setattr(queue, "WORK_SECONDS", 0.01)
    stuck = []

    async def work(_):
        try:
            await asyncio.Event().wait()
        finally:
            await until(lambda: len(stuck) == 2)

    async def scene(waiting):
        stuck.append(waiting.is_stuck)
        waiting.add(("a", "job"))
        await until(lambda: waiting.is_stuck)
        stuck.append(waiting.is_stuck)

    run(work, scene)
    assert stuck == [False, True]
