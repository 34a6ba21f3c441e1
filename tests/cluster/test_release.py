"""A job runs on while the release is upgraded, uninstalled and installed again."""

import json
import shutil

import yaml

from support.chart import CHART
from support.cluster import CLAIM, JOBS, SYSTEM
from support.local import wait_for

PROGRAM = """
import os, pathlib, time
pathlib.Path(os.environ["TUNEGUARD_OUTPUT"], "weights").touch()
while not os.path.exists("/volume/release-may-end"):
    time.sleep(0.2)
"""
CRD = "finetunejobs.tuneguard.dev"


def next_chart(folder):
    """The chart of a later version, whose jobs have one more field."""
    path = shutil.copytree(CHART, folder) / "files/finetunejobs.yaml"
    definition = yaml.load(path.read_text(), yaml.CSafeLoader)
    spec_fields(definition)["novelty"] = {"type": "string"}
    path.write_text(json.dumps(definition))
    return folder


def spec_fields(definition):
    return definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]


def test_an_upgrade_confines_the_controller_and_neither_it_nor_an_uninstall_disturbs_a_job(cluster, tmp_path):
    cluster.submit_command("bystander", PROGRAM)
    cluster.until("bystander", lambda status: status.get("phase") == "Running")
    assert cluster.controller_may("list pods", namespace="default")
    try:
        cluster.install(next_chart(tmp_path / "chart"), namespaces=[JOBS], networkPolicy={"enabled": True})
        assert "novelty" in spec_fields(cluster.get("crd", CRD))
        assert not cluster.controller_may("list pods", namespace="default")

        cluster.submit_command("fenced", "pass")
        cluster.finished("fenced")
        policy, uid = cluster.get("networkpolicy", "fenced-ranks"), cluster.get("ftj", "fenced")["metadata"]["uid"]
        own, readers = policy["spec"]["ingress"]
        assert policy["spec"]["podSelector"] == {"matchLabels": {"tuneguard.dev/job-uid": uid}}
        assert (own, policy["metadata"]["ownerReferences"][0]["uid"]) == (
            {"from": [{"podSelector": policy["spec"]["podSelector"]}]},
            uid,
        )
        controller, _ = readers["from"]
        selector = ",".join(map("=".join, controller["podSelector"]["matchLabels"].items()))
        namespace = controller["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"]
        admitted = [
            pod["metadata"]["name"] for pod in cluster.get("pods", "-l", selector, namespace=namespace)["items"]
        ]
        assert (admitted, readers["ports"]) == ([cluster.controller()], [{"port": 9400, "protocol": "TCP"}])

        cluster.call("helm", "uninstall", "tuneguard", "--namespace", SYSTEM, "--wait")
        cluster.shell('touch "$1"', f"{CLAIM}/release-may-end")
        wait_for(lambda: cluster.pods_of("bystander")[0]["status"]["phase"] == "Succeeded")
    finally:
        cluster.install()
    assert (cluster.finished("bystander")["attempt"], len(cluster.pods_of("bystander"))) == (1, 1)
    assert (cluster.output("bystander") / "weights").exists()
