"""What the guard and the controller export."""

import re

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from support import chart
from support.cluster import samples
from support.composed_gpu import GIB
from support.evidence import NOW, Story, cuda_oom, failed, heartbeat, succeeded
from support.scene import Pod, as_watched
from tuneguard.api.status import Cause
from tuneguard.controller.cache import Cache
from tuneguard.controller.job_metrics import figures
from tuneguard.controller.metrics import Metrics
from tuneguard.guard.metrics import GuardCollector
from tuneguard.recovery.diagnosis import failure
from tuneguard.recovery.observation import Node, Obstacle


def watching(**stories):
    cache = Cache()
    for namespace, story in stories.items():
        cache.note_job(as_watched(story, namespace), deleted=False)
    return cache


def of_jobs(metrics):
    """Keyed by the name and then the labels' values, in the order of the labels' names."""
    found = samples(generate_latest(metrics.registry).decode())
    prefix = "tuneguard_job_"
    return {(name.removeprefix(prefix), *rest): value for (name, *rest), value in found.items() if prefix in name}


def truncated_and_failed():
    story = Story(recovery={"remedies": ["truncate"]})
    story.end(failed(cuda_oom(), shape=(1, 8192)))
    beat = heartbeat(resumed_from_step=150, step=170, truncated_tokens=900, max_length=4096, step_seconds=45)
    story.see(Node(running=True, heartbeat=beat), after=60)
    story.end(failure(Cause.DISK_FULL, "no space"))
    return story


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The text of a guard and of a controller, each with a sample in every family."""
    blocked = Story()
    blocked.see(obstacle=Obstacle("Unschedulable", "No node has room.", None))
    controller = Metrics(watching(a=truncated_and_failed(), b=blocked))
    controller.count_recovery(Cause.PREEMPTED, None)

    pod, registry = Pod(tmp_path_factory.mktemp("pod"), blocked.job), CollectorRegistry()
    pod.figures = lambda step: {"floor": step * GIB, "resident": step * GIB, "ooms": 1}
    for minute in range(20):
        pod.work(minute * 60)
    pod.guard.drift.close()
    registry.register(GuardCollector(lambda: [pod.guard]))
    return [generate_latest(each).decode() for each in (registry, controller.registry)]


def names(exported):
    return {name for text in exported for name, *_ in samples(text) if name.startswith("tuneguard_")}


def test_promtool_finds_no_fault(exported):
    for text in exported:
        assert set(re.findall(r"# TYPE (tuneguard_\w+)", text)) <= names([text])
        chart.run("promtool", "check", "metrics", stdin=text)


def test_the_guard_exports_what_the_answers_come_to(exported):
    found = {name.removeprefix("tuneguard_"): value for (name, *_), value in samples(exported[0]).items()}
    wanted = {"reward": 0.5, "eval_reward": 0.75, "answer_length_tokens": 90, "answers_cut_off_ratio": 0.25}
    assert {name: found[name] for name in wanted} == wanted


def test_every_query_names_metrics_that_exist(exported):
    objects = chart.render()
    expressions = [rule["expr"] for rule in chart.prometheus_rules(objects).values()]
    expressions += [each for board in chart.dashboards(objects).values() for each in chart.queries(board).values()]
    assert set(re.findall(r"tuneguard_\w+", " ".join(expressions))) <= names(exported)


def test_a_status_is_exported_by_a_controller_that_saw_none_of_it_happen():
    assert of_jobs(Metrics(watching(a=truncated_and_failed()))) == {
        ("phase", "job", "a", "Failed"): 1,
        ("attempt", "job", "a"): 2,
        ("step", "job", "a"): 170,
        ("planned_steps", "job", "a"): 8000,
        ("lost_steps", "job", "a"): 13,
        ("goodput_ratio", "job", "a"): 0.75,
        ("ooms", "job", "a"): 1,
        ("truncated_tokens", "job", "a"): 900,
        ("result_changed", "job", "a", "truncate"): 1,
        ("recoveries", "gpu_oom_capacity", "job", "a", "truncate"): 1,
        ("failure_timestamp_seconds", "gpu_oom_capacity", "job", "a", "truncate"): NOW.timestamp(),
        ("failure_timestamp_seconds", "disk_full", "job", "a", "none"): NOW.timestamp() + 60,
        ("finished_timestamp_seconds", "disk_full", "job", "a", "Failed"): NOW.timestamp() + 60,
    }


def test_series_follow_a_job_and_go_with_it():
    story = Story()
    cache = watching(a=story, b=Story())
    metrics = Metrics(cache)
    assert ("phase", "job", "a", "Pending") in of_jobs(metrics)
    story.end(succeeded())
    cache.note_job(as_watched(story, "a"), deleted=False)
    assert [key[2:] for key in of_jobs(metrics) if key[0] == "phase"] == [("a", "Succeeded"), ("b", "Pending")]
    cache.note_job(as_watched(story, "a"), deleted=True)
    assert not [key for key in of_jobs(metrics) if "a" in key]


def test_attempts_add_no_series():
    story, counts = Story(), set()
    for _ in range(30):
        story.end(failure(Cause.PREEMPTED, "evicted"))
        counts.add(len(of_jobs(Metrics(watching(a=story)))))
    assert counts == {7}


def test_a_job_with_no_status_or_an_unreadable_one_spoils_no_scrape():
    cache = Cache()
    for name, more in (("new", {}), ("later", {"status": {"lastCause": "of_a_later_version"}})):
        cache.note_job({"metadata": {"namespace": "a", "name": name}, "spec": {}} | more, deleted=False)
    assert [key for key in of_jobs(Metrics(cache)) if key[0] == "phase"] == [("phase", "new", "a", "Pending")]


def test_slices_that_may_change_a_scripts_result_have_a_sample():
    story = Story()
    story.status.inexact_because = "the loss is not a mean"
    assert ("result_changed", 1, {"remedy": "reduceBatch"}) in list(figures(story.status))
