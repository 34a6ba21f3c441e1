"""The cluster is hack/testcluster, or the one named by TUNEGUARD_TEST_KUBECONFIG. KUBECONFIG is never used."""

import os
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from support.cluster import CLAIM, JOBS, OPERATOR_IMAGE, SYSTEM, Cluster

ROOT = Path(__file__).parents[2]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """There is one cluster, so one worker runs all of its tests."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.fixture(scope="session")
def kubeconfig():
    if named := os.environ.get("TUNEGUARD_TEST_KUBECONFIG"):
        yield named
        return
    testcluster = ROOT / "hack/testcluster"
    check = subprocess.run([testcluster, "check"], capture_output=True, text=True)
    if check.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No cluster can start. {check.stderr.strip()}")
    try:
        exports = subprocess.run([testcluster, "up"], stdout=subprocess.PIPE, text=True, check=True).stdout
        variables = dict(pair.split("=", 1) for pair in exports.split()[1:])
        subprocess.run([ROOT / "hack/testimages"], check=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", variables["PATH"].replace("$PATH", os.environ["PATH"]))
            yield variables["KUBECONFIG"]
    finally:
        subprocess.run([testcluster, "down"], check=True)


def files_pod(folder):
    container = {
        "name": "files",
        "image": OPERATOR_IMAGE,
        "command": ["sleep", "infinity"],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    }
    volume = {"name": "node", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 0}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "files"}, "spec": spec}


@pytest.fixture(scope="session")
def installed(kubeconfig, tiny_model, tmp_path_factory):
    cluster = Cluster(kubeconfig, tmp_path_factory.mktemp("cluster"), f"/var/tmp/tuneguard-test-{uuid4().hex[:8]}")
    cluster.kubectl("create", "namespace", JOBS)
    cluster.kubectl("label", "namespace", JOBS, "pod-security.kubernetes.io/enforce=restricted")
    watch = cluster.record_pods()
    try:
        cluster.install()
        cluster.apply(files_pod(cluster.node_folder), namespace=SYSTEM)
        cluster.kubectl("wait", "--for=condition=Ready", "pod/files", "--timeout=120s", namespace=SYSTEM)
        cluster.add_volume(CLAIM, "ReadWriteMany")
        cluster.upload(tiny_model, f"{CLAIM}/model")
        yield cluster
    finally:
        watch.kill()
        cluster.kubectl("delete", "namespace", JOBS, check=False)
        cluster.kubectl(
            "exec", "files", "--", "find", "/node", "-mindepth", "1", "-delete", namespace=SYSTEM, check=False
        )
        cluster.call("helm", "uninstall", "tuneguard", "--namespace", SYSTEM, check=False)
        cluster.kubectl("delete", "namespace", SYSTEM, check=False)
        cluster.kubectl("delete", "pv", "-l", f"test={JOBS}", check=False)


@pytest.fixture
def cluster(installed):
    yield installed
    # pytest shows this only for a test that failed.
    print(installed.kubectl("get", "ftj,pods", "-o", "wide", check=False))
    print(installed.kubectl("logs", "deployment/tuneguard", "--tail=40", namespace=SYSTEM, check=False))
    print(installed.kubectl("logs", "-l", "tuneguard.dev/job", "--all-containers", "--tail=15", check=False))
    installed.kubectl("delete", "ftj", "--all")
