"""What the chart renders for Prometheus and Grafana."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/tuneguard"
CRDS = ["--api-versions=monitoring.coreos.com/v1/PodMonitor", "--api-versions=monitoring.coreos.com/v1/PrometheusRule"]


def program(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")


def run(name, *args, stdin=None, **options):
    done = subprocess.run([program(name), *args], input=stdin, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(monitoring=None, crds=True, namespace="system"):
    """The release's objects, by kind and name."""
    return _render(json.dumps({"monitoring": {} if monitoring is None else monitoring}), crds, namespace)


@cache
def _render(values, crds, namespace):
    text = run(
        "helm", "template", "tuneguard", CHART, "-n", namespace, "-f", "-", *(CRDS if crds else []), stdin=values
    )
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(text, yaml.CSafeLoader) if each}


def prometheus_rules(objects):
    (group,) = objects["PrometheusRule", "tuneguard"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def grafana_provisioning(objects):
    (text,) = objects["ConfigMap", "tuneguard-alerts"]["data"].values()
    return yaml.safe_load(text)


def dashboards(objects):
    boards = map(json.loads, objects["ConfigMap", "tuneguard-dashboards"]["data"].values())
    return {board["uid"]: board for board in boards}


def queries(board):
    """Those of its panels and annotations, each under a name that says where it is."""
    found = {
        f"{panel['title']}: {target.get('legendFormat', target['refId'])}": target["expr"]
        for panel in board["panels"]
        for target in panel.get("targets", [])
    }
    return found | {each["name"]: each["expr"] for each in board["annotations"].get("list", [])}
