"""Jobs that really train a tiny model: how soon their failures are answered, and what their guard costs."""

import os
import statistics

from benchmarks.scale.api import Broken, path, until
from benchmarks.scale.cluster import Namespace, Site
from benchmarks.scale.fleet import Note

from support import faulty, tiny
from tuneguard.api.job import PLURAL
from tuneguard.api.spec import KubernetesObject
from tuneguard.api.status import Cause
from tuneguard.controller import names
from tuneguard.guard.server import PORT

# With eager attention, four rows of this length need more than the limit.
LONG, LIMIT = 1536, "900Mi"
_FAILURES = {
    "an error": (Cause.GPU_OOM_FRAGMENTATION, {"model": faulty.remote("fragmenting")}),
    "a kill at the memory limit": (
        Cause.HOST_OOM,
        {"model": {"name": "model", "attnImplementation": "eager"}, "resources": {"limits": {"memory": LIMIT}}},
    ),
}


def _fill(space: Namespace, row_length: int) -> None:
    model = tiny.make_model(space.volume / "model")
    faulty.fragmenting_model(model, space.volume / "fragmenting")
    faulty.faulty_model(model, space.volume / "slow", "time.sleep(1)")
    tiny.write_rows(space.volume / "rows.jsonl", tiny.token_rows([row_length] * 8))
    for each in space.volume.rglob("*"):
        each.chmod(0o755)


async def _relaunch(space: Namespace, job: str, cause: Cause, spec: KubernetesObject) -> float:
    await space.submit(job, spec | {"training": {"batchSize": 4}, "terminationGracePeriodSeconds": 0})
    ended = await (await space.meter(f"{job}-1-0", names.TRAINER)).end()
    status = await until(f"the verdict on {job}", lambda: "lastCause" in space.jobs[job] and space.jobs[job])
    if status["attempts"][0].get("cause", cause) != cause or status["phase"] == "Failed":
        raise Broken(f"{job} was to be relaunched after {cause}, but says: {status['message']}")
    created = await until(f"the next pod of {job}", lambda: space.created.get(f"{job}-2-0"))
    await space.api.call("DELETE", path(space.name, PLURAL, job))
    return created - ended


async def relaunches(site: Site, samples: int, note: Note) -> None:
    await site.start_controller()
    async with site.namespace() as space:
        _fill(space, LONG)
        for kind, (label, (cause, spec)) in enumerate(_FAILURES.items()):
            seconds = [await _relaunch(space, f"job-{kind}-{index}", cause, spec) for index in range(samples)]
            for name, pick in {"best": min, "median": statistics.median, "worst": max}.items():
                note(f"container's end to new pod, after {label}, {name} (s)", pick(seconds))
        note("load average after those failures", os.getloadavg()[0])


async def guard_cost(site: Site, seconds: float, note: Note) -> None:
    await site.start_controller()
    async with site.namespace() as space:
        _fill(space, faulty.TRIGGER_LENGTH)
        await space.submit("job", {"model": faulty.remote("slow"), "training": {"batchSize": 1, "maxSteps": 10**6}})
        guard = await space.meter("job-1-0", names.GUARD)
        first = await until("a step", lambda: space.jobs["job"].get("step"))
        load = await guard.load(seconds, lambda: space.api.scrape(space.name, "job-1-0", PORT))
        note("steps reported meanwhile", space.jobs["job"]["step"] - first)
        note("CPU, polled and scraped (% of a core)", load.with_scrapes)
        note("memory, peak (MiB)", guard.peak())
