"""A job's claim, Service and Events, as plain functions of the job."""

import hashlib
from datetime import datetime

from tuneguard.api.job import API_VERSION, KIND, FineTuneJob
from tuneguard.api.spec import KubernetesObject
from tuneguard.controller import names
from tuneguard.guard.server import PORT
from tuneguard.recovery.decision import Notice

_MAX_EVENT_MESSAGE = 1024


def _labels(job: FineTuneJob) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "tuneguard", names.JOB_LABEL: job.metadata.name}


def _reference(job: FineTuneJob) -> dict[str, str]:
    return {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}


def owned_metadata(job: FineTuneJob, name: str, labels: dict[str, str] | None = None) -> KubernetesObject:
    return {
        "name": name,
        "labels": (labels or {}) | _labels(job) | {names.UID_LABEL: job.metadata.uid},
        "ownerReferences": [{**_reference(job), "controller": True}],
    }


def claim(job: FineTuneJob) -> KubernetesObject:
    """It has no owner, so that the model outlives the job."""
    storage = job.spec.storage
    default_mode = "ReadWriteMany" if job.spec.distributed.nodes > 1 else "ReadWriteOnce"
    return {
        "metadata": {"name": names.claim_name(job), "labels": _labels(job)},
        "spec": {
            "accessModes": storage.access_modes or [default_mode],
            "storageClassName": storage.storage_class_name,
            "resources": {"requests": {"storage": storage.size}},
        },
    }


def service(job: FineTuneJob) -> KubernetesObject:
    return {
        "metadata": owned_metadata(job, names.service_name(job)),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {names.UID_LABEL: job.metadata.uid},
        },
    }


def network_policy(job: FineTuneJob, guard_readers: list[KubernetesObject]) -> KubernetesObject:
    own = {"matchLabels": {names.UID_LABEL: job.metadata.uid}}
    ingress = [{"from": [{"podSelector": own}]}, {"from": guard_readers, "ports": [{"port": PORT}]}]
    return {
        "metadata": owned_metadata(job, names.service_name(job)),
        "spec": {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress},
    }


def event(job: FineTuneJob, notice: Notice, now: datetime) -> KubernetesObject:
    identity = f"{job.metadata.uid}/{notice.attempt}/{notice.reason}/{notice.number}"
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    time = now.strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": f"{job.metadata.name}.{key}"},
        "involvedObject": _reference(job) | {"namespace": job.metadata.namespace},
        "type": "Warning" if notice.warning else "Normal",
        "reason": notice.reason,
        "message": notice.message.encode()[:_MAX_EVENT_MESSAGE].decode(errors="ignore"),
        "source": {"component": "tuneguard"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
