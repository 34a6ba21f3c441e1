"""A real Prometheus watches four jobs at once, with the chart's PodMonitors, rules and dashboards.

Two train under one name in two namespaces, and one of those leaks. One fails. The fourth stands in for a GPU: its real
guard is fed with composed heartbeats.
"""

import re
from dataclasses import replace
from pathlib import Path
from string import Template

import pytest

from support import chart, composed_gpu, faulty, tiny
from support.cluster import CLAIM, JOBS, SYSTEM
from support.jobs import manifest, script_spec
from support.local import wait_for
from support.prometheus import Prometheus

OTHERS = f"{JOBS}-others"
PAUSE_AT = 20
# The pause holds both jobs at one step, however slow the machine is. After it the leak is over, so no restart follows.
STEP = f"""
KEPT.append(torch.ones(int(os.environ["LEAKED_FLOATS"])))
while len(KEPT) > {PAUSE_AT} and not os.path.exists("/volume/may-end"):
    time.sleep(0.2)
if os.path.exists("/volume/may-end"):
    KEPT.clear()
"""
# What an SFT job that trains on a CPU, with a leak but no failure and no evaluation, cannot show.
NOT_ON_THE_CPU = {
    "Reserved but unused",
    "Allocator retries",
    "The whole card",
    "Utilization",
    "ECC errors",
    "Xid errors",
    "Failed attempts",
    "Recoveries in a step",
    "Loss: evaluation",
    "Reward",
    "Answer length",
    "Answers cut off",
}


def submit_twin(cluster, leaked_floats):
    cluster.submit(
        "twin",
        tiny.token_rows([faulty.TRIGGER_LENGTH, faulty.TRIGGER_LENGTH + 60] * 25),
        model=faulty.remote("leaking"),
        training={"batchSize": 1, "args": {"gradient_checkpointing": False}},
        recovery={"rehearse": False, "hangSeconds": 600},
        deviceMemoryLimit="500Mi",
        resources={"limits": {"memory": "1Gi"}},
        storage={"outputPath": f"twin-{cluster.namespace}"},
        env=[{"name": "LEAKED_FLOATS", "value": str(leaked_floats)}],
    )


def submit_command(cluster, name, image, *command):
    resources = {"limits": {"memory": "512Mi"}}
    spec = script_spec(image=image, command=list(command), storage={"claimName": CLAIM}, resources=resources)
    body = manifest(name, **spec)
    cluster.apply(body | {"spec": {key: value for key, value in body["spec"].items() if value is not None}})


@pytest.fixture
def others(cluster):
    others = replace(cluster, namespace=OTHERS)
    cluster.kubectl("create", "namespace", OTHERS)
    others.add_volume(CLAIM, "ReadWriteMany")
    yield others
    others.kubectl("delete", "ftj", "--all")
    cluster.kubectl("delete", "namespace", OTHERS, "--wait=false")


@pytest.fixture
def prometheus(cluster):
    server = Prometheus(cluster)
    yield server
    server.stop()


def alerts(results):
    return {
        (labels["alertname"].removeprefix("Tuneguard"), labels["namespace"], labels.get("finetunejob"))
        for labels in (each["metric"] for each in results)
    }


def empty_queries(prometheus, board, **variables):
    """Expands the variables as Grafana would. Each query is asked over the whole run."""
    variables |= {"__rate_interval": "4s", "__interval": "1s"}
    queries = chart.queries(board).items()
    return {name for name, query in queries if not prometheus.history(Template(query).substitute(variables))}


def choices(prometheus, variable, **variables):
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    return prometheus.get(f"label/{label}/values", **{"match[]": Template(selector).substitute(variables)})


def test_prometheus_finds_the_guards_and_tells_a_leak_from_a_healthy_job(cluster, others, prometheus, tiny_model):
    cluster.upload(faulty.faulty_model(tiny_model, cluster.scratch / "leaking", STEP), f"{CLAIM}/leaking")
    submit_twin(cluster, leaked_floats=3 * 2**20)
    submit_twin(others, leaked_floats=0)
    image = cluster.get("pod", "files", namespace=SYSTEM)["spec"]["containers"][0]["image"]
    objects = chart.render({"podMonitors": {"interval": "1s"}}, namespace=SYSTEM)
    prometheus.start(objects, image)
    submit_command(cluster, "failing", image, "absent")
    cluster.upload(Path(composed_gpu.__file__), f"{CLAIM}/composed_gpu.py")
    wait_for(prometheus.is_ready, interval=1)
    wait_for(lambda: prometheus.now("tuneguard_jobs"), interval=1)
    submit_command(cluster, "composed", image, "python", "composed_gpu.py", faulty.FRAGMENTATION)

    def firing():
        return alerts(prometheus.now('ALERTS{alertstate="firing"}'))

    leaks = {(name, JOBS, job) for name in ("MemoryDrift", "MemoryExhaustionForecast") for job in ("twin", "composed")}
    failed = {("JobMisconfigured", JOBS, "failing")}
    expected = leaks | failed | {("RepeatedOOM", JOBS, "composed")}
    paused = f'tuneguard_step{{finetunejob="twin"}} == {PAUSE_AT}'
    wait_for(lambda: len(prometheus.now(paused)) == 2, 200, interval=1)
    wait_for(lambda: firing() >= expected, 60, interval=1)
    cluster.kubectl("wait", "ftj/twin", "--for=condition=MemoryDrift", "--timeout=30s")
    assert "MemoryDrift" in [event["reason"] for event in cluster.events("twin")]
    targets = prometheus.get("targets", state="active")["activeTargets"]
    assert {(each["labels"]["namespace"], each["labels"]["pod"]) for each in targets if each["health"] == "up"} == {
        (SYSTEM, cluster.controller()),
        (JOBS, "twin-1-0"),
        (OTHERS, "twin-1-0"),
        (JOBS, "composed-2-0"),
    }

    cluster.shell('touch "$1"', f"{CLAIM}/may-end")
    boards = chart.dashboards(objects)
    one_job = boards["tuneguard-job"]
    assert not empty_queries(prometheus, boards["tuneguard-jobs"], namespace=".+")
    assert not empty_queries(prometheus, one_job, namespace=JOBS, finetunejob="composed")
    empty = empty_queries(prometheus, one_job, namespace=JOBS, finetunejob="twin")
    assert {name if name in NOT_ON_THE_CPU else name.split(":")[0] for name in empty} == NOT_ON_THE_CPU
    _, namespace, job = one_job["templating"]["list"]
    assert choices(prometheus, namespace) == [JOBS, OTHERS]
    assert choices(prometheus, job, namespace=OTHERS) == ["twin"]

    for each, name in ((cluster, "twin"), (others, "twin"), (cluster, "composed")):
        each.finished(name)
    wait_for(lambda: firing() == failed, 30, interval=1)
    # Fragmentation is still pending, unless the machine is slow. So is the controller's alert, until the first scrape.
    ever = alerts(prometheus.history("ALERTS")) - {("ControllerDown", SYSTEM, None)}
    assert ever == expected | {("MemoryFragmentation", JOBS, "composed")}
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
