"""Who may do what. Every job of this tier runs in a namespace that enforces the restricted level."""

import json
from pathlib import Path

import pytest

from support.cluster import JOBS, SYSTEM
from support.jobs import holds

STORED = sorted((Path(__file__).parents[1] / "stored").glob("*/status.json"))


def test_the_controllers_pod_is_admitted_at_the_restricted_level(installed):
    spec = installed.get("deployment", "tuneguard", namespace=SYSTEM)["spec"]["template"]["spec"]
    spec |= dict.fromkeys(["serviceAccountName", "serviceAccount"], "default")
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    assert "created" in installed.apply(pod, "--dry-run=server")
    spec["containers"][0]["securityContext"] = {}
    assert "violates PodSecurity" in installed.apply(pod, "--dry-run=server", check=False)


def test_the_controller_reads_no_secret_and_enters_no_pod(installed):
    asked = [
        "list pods",
        "get secrets",
        "list secrets",
        "get configmaps",
        "delete pvc",
        "create pods --subresource=exec",
    ]
    assert [each for each in asked if installed.controller_may(each)] == ["list pods"]


@pytest.mark.parametrize(("role", "allowed"), [("view", 1), ("edit", 3)])
def test_kubernetes_own_roles_cover_jobs_but_not_their_status(installed, role, allowed):
    installed.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={JOBS}-{role}")
    asked = ["list ftj", "create ftj", "delete ftj", "update ftj --subresource=status"]
    assert [each for each in asked if installed.may(f"{JOBS}-{role}", each)] == asked[:allowed]


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_the_definition_keeps_every_field_of_a_stored_job(cluster, path):
    stored = json.loads((path.parent / ".tuneguard/job.json").read_text())
    spec, status = stored["spec"], json.loads(path.read_text())
    cluster.apply(stored | {"metadata": {"name": "stored"}, "spec": spec | {"suspend": True}, "status": None})
    patch = ["--subresource=status", "--type=merge", "--dry-run=server", "-p", json.dumps({"status": status})]
    kept = json.loads(cluster.kubectl("patch", "ftj", "stored", *patch, "-o", "json"))
    assert holds(kept, {"spec": {name: spec[name] for name in spec.keys() - {"suspend"}}, "status": status})
