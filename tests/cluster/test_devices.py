"""What a GPU or an RDMA adapter asks of a pod. The node has neither, and is only said to have a MIG instance."""

import dataclasses
import json

from support import tiny
from support.cluster import CLAIM, JOBS
from support.local import wait_for

MIG = "nvidia.com/mig-1g.10gb"
# Only a process with IPC_LOCK may lock more than its limit.
LOCK_PAGES = """
import ctypes, os, resource, time
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
pages = ctypes.create_string_buffer(2**24)
assert ctypes.CDLL(None).mlock(pages, len(pages)) == 0
print("locked", flush=True)
time.sleep(300)
"""


def test_a_pod_with_a_mig_instance_that_shows_no_gpu_does_not_train_on_the_cpu(cluster):
    (node,) = cluster.get("nodes")["items"]
    patch = ["patch", "node", node["metadata"]["name"], "--subresource=status", "--type=merge", "-p"]
    cluster.kubectl(*patch, json.dumps({"status": {"capacity": {MIG: "1"}, "allocatable": {MIG: "1"}}}))
    try:
        cluster.submit("mig", tiny.prompt_rows(4), resources={"limits": {MIG: 1}})
        status = cluster.finished("mig", "Failed")
    finally:
        cluster.kubectl(*patch, json.dumps({"status": {"capacity": {MIG: None}, "allocatable": {MIG: None}}}))
    assert (status["lastCause"], status["step"]) == ("user_error", 0)
    assert f"The job asks for {MIG}, but torch" in status["message"]
    (pod,) = cluster.pods_of("mig")
    assert "NVIDIA_VISIBLE_DEVICES" not in [each["name"] for each in pod["spec"]["containers"][0]["env"]]


def test_a_pod_with_a_resource_claim_is_admitted_and_waits_for_its_device(cluster):
    cluster.submit("claiming", resourceClaims=[{"name": "card", "resourceClaimName": "absent-card"}])
    assert (
        cluster.until("claiming", lambda status: "absent-card" in status.get("message", ""), 30)["phase"] == "Pending"
    )


def test_a_job_can_lock_pages_for_rdma_and_the_guard_still_sees_it(installed):
    cluster = dataclasses.replace(installed, namespace=f"{JOBS}-rdma")  # which is not held to the restricted level
    cluster.kubectl("create", "namespace", cluster.namespace)
    try:
        cluster.add_volume(CLAIM, "ReadWriteMany")
        context = {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
        cluster.submit_command("rdma", LOCK_PAGES, securityContext=context, terminationGracePeriodSeconds=0)
        cluster.until("rdma", lambda status: status.get("phase") == "Running")
        wait_for(lambda: "locked" in cluster.kubectl("logs", "rdma-1-0"), 30, 1)
        wait_for(
            lambda: any("container_memory" in key[0] for key in cluster.metrics("rdma-1-0", cluster.namespace)), 30, 1
        )
    finally:
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
