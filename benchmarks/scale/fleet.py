"""Many jobs with stand-in pods: they wait for a node, train, fail, outlive a controller, and finish."""

import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import Callable

from benchmarks.scale.api import Broken, for_each, until
from benchmarks.scale.cluster import Controller, Namespace, Site
from benchmarks.scale.stand_in_guard import LENGTH
from benchmarks.scale.stand_ins import PLACEMENT, StandIns, stand_ins

from tuneguard.api.spec import KubernetesObject

Note = Callable[[str, float], None]

FAILURES, FAILURES_WHILE_DOWN = 40, 10
SETTLE_SECONDS = 3


async def _all(space: Namespace, jobs: list[str], what: str, holds: Callable[[KubernetesObject], object]) -> None:
    await until(f"all jobs to {what}", lambda: all(holds(space.jobs.get(job, {})) for job in jobs), interval=0.2)


async def _replaced(space: Namespace, job: str, attempt: int = 1) -> float:
    return await until(f"the next pod of {job}", lambda: space.created.get(f"{job}-{attempt + 1}-0"), interval=0.01)


async def _idle(controller: Controller, state: str, seconds: float, note: Note) -> None:
    await asyncio.sleep(SETTLE_SECONDS)
    load = await controller.meter.load(seconds, controller.scrape)
    note(f"CPU, all {state}, between scrapes (% of a core)", load.between_scrapes)
    note(f"CPU, all {state}, with scrapes (% of a core)", load.with_scrapes)
    note(f"memory, all {state} (MiB)", controller.meter.resident())


async def _launch(space: Namespace, controller: Controller, jobs: list[str], note: Note) -> None:
    began, before = time.monotonic(), controller.meter.cpu_seconds()
    await for_each(jobs, lambda job: space.submit(job, PLACEMENT))
    await until("all pods", lambda: len(space.created) >= len(jobs))
    note("launch: first job submitted to last pod created (s)", max(space.created.values()) - began)
    await _all(space, jobs, "wait for a node", lambda status: "cannot be scheduled" in status.get("message", ""))
    note("launch: the controller's CPU time (s)", controller.meter.cpu_seconds() - before)


async def _train(
    pods: StandIns, controller: Controller, jobs: list[str], victims: list[str], seconds: float, note: Note
) -> None:
    async def fail(index: int, job: str) -> float:
        await asyncio.sleep(index * seconds / len(victims))
        sent = time.monotonic()
        await pods.run_out_of_memory(pods.pod_of(job))
        return await _replaced(pods.space, job) - sent

    began = time.monotonic()
    failures = asyncio.gather(*(fail(*each) for each in enumerate(victims)))
    load, answers = await asyncio.gather(controller.meter.load(seconds, controller.scrape), failures)
    note("failure to new pod, median (s)", statistics.median(answers))
    note("failure to new pod, 95th percentile (s)", statistics.quantiles(answers, n=20, method="inclusive")[-1])
    note("failure to new pod, worst (s)", max(answers))
    note("load average after those failures", os.getloadavg()[0])
    note("CPU, all training, with scrapes (% of a core)", load.with_scrapes)
    note("memory, all training (MiB)", controller.meter.resident())
    writes = [sum(began <= at < began + seconds for at in pods.space.written[job]) for job in {*jobs} - {*victims}]
    note("status writes for a job in 10 s, mean", statistics.mean(writes) * 10 / seconds)
    note("status writes for a job in 10 s, busiest job", max(writes) * 10 / seconds)


async def _restart(site: Site, pods: StandIns, jobs: list[str], victims: list[str], note: Note) -> Controller:
    await site.stop_controller()
    await for_each(map(pods.pod_of, victims), pods.run_out_of_memory)
    began, written = time.monotonic(), pods.space.written
    controller = await site.start_controller()
    answered = max([await _replaced(pods.space, job) for job in victims])
    note("restart: until the failures that it missed are answered (s)", answered - began)
    await until("a write to every job", lambda: all(written[job][-1] > began for job in jobs))
    heard = max(next(at for at in written[job] if at > began) for job in jobs)
    note("restart: until every job's status is fresh (s)", heard - began)
    return controller


async def fleet(site: Site, count: int, seconds: float, idle_seconds: float, note: Note) -> None:
    jobs = [f"job-{index}" for index in range(count)]
    shuffled = random.Random(0).sample(jobs, count)
    victims, missed = shuffled[: min(FAILURES, count // 2)], shuffled[-min(FAILURES_WHILE_DOWN, count // 2) :]
    await site.stop_controller()
    first = await site.start_controller()
    note("memory, no jobs (MiB)", first.meter.resident())
    async with site.namespace() as space:
        await _launch(space, first, jobs, note)
        await _idle(first, "unscheduled", idle_seconds, note)
        async with stand_ins(space, site.operator_image) as pods:
            await _all(space, jobs, "report a step", lambda status: status.get("step"))
            await _train(pods, first, jobs, victims, seconds, note)
            note("memory, peak before the restart (MiB)", first.meter.peak())
            second = await _restart(site, pods, jobs, missed, note)
            await _all(space, jobs, "train", lambda status: status["phase"] == "Running")
            await for_each(map(pods.pod_of, jobs), pods.succeed)
            await _all(space, jobs, "succeed", lambda status: status["phase"] == "Succeeded")
            await _idle(second, "finished", idle_seconds, note)
            note("memory, peak after the restart (MiB)", second.meter.peak())
        if (attempts := sum(space.jobs[job]["attempt"] for job in jobs)) != count + len(victims) + len(missed):
            raise Broken(f"{count} jobs with {len(victims) + len(missed)} failures took {attempts} attempts")


async def many_attempts(site: Site, attempts: int, note: Note) -> None:
    """Every tenth attempt runs out of memory and gets a remedy, for as long as its slices can be halved."""
    await site.start_controller()
    async with site.namespace() as space, stand_ins(space, site.operator_image) as pods:
        await space.submit("job", PLACEMENT | {"training": {"batchSize": 2**29, "maxLength": LENGTH}})
        for attempt in range(1, attempts + 1):
            pod = f"job-{attempt}-0"
            await until(
                f"{pod} to run",
                lambda pod=pod, attempt=attempt: (
                    space.jobs.get("job", {}).get("attempt") == attempt
                    and "podIP" in space.pods.get(pod, {}).get("status", {})
                ),
                interval=0.005,
            )
            status = space.jobs["job"]
            if attempt % max(attempts // 5, 1) == 0:
                note(f"status at attempt {attempt} (KiB)", len(json.dumps(status, separators=(",", ":"))) / 1024)
            rows = status["attempts"][-1]["settings"]["tokenBudget"] // LENGTH
            await (pods.run_out_of_memory(pod, rows) if attempt % 10 == 0 and rows > 1 else pods.evict(pod))
