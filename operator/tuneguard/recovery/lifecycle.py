"""A job's life around its attempts: suspension, the deadline, a second chance after failure, and expiry."""

import hashlib
import json
from datetime import datetime, timedelta

from tuneguard.api.job import FineTuneJob
from tuneguard.api.quantity import amount
from tuneguard.api.spec import Spec
from tuneguard.api.status import Allowance, Phase, Status
from tuneguard.recovery import ledger
from tuneguard.recovery.decision import Decision, Notice

DEADLINE_EXCEEDED = "DeadlineExceeded"
UNLIMITED = 2**53
# A change to one of these may have mended the cause, and has no direction.
_SURROUNDINGS = {
    *("image", "image_pull_secrets", "env", "env_from", "volumes", "volume_mounts", "model_cache", "export"),
    *("script", "command", "args", "service_account_name", "automount_service_account_token"),
    *("node_selector", "affinity", "tolerations", "priority_class_name", "runtime_class_name"),
}


def deadline(spec: Spec, status: Status) -> datetime | None:
    if spec.suspend or spec.active_deadline_seconds is None or status.start_time is None:
        return None
    return status.start_time + timedelta(seconds=spec.active_deadline_seconds)


def is_overdue(spec: Spec, status: Status, now: datetime) -> bool:
    return (end := deadline(spec, status)) is not None and now >= end


def start_clock(decision: Decision, now: datetime) -> None:
    """As in a batch Job, the deadline counts from the start, and from each resumption."""
    status = decision.status
    if status.phase is Phase.SUSPENDED:
        step = ledger.committed_step(status)
        status.phase, status.message = Phase.PENDING, f"Resuming from step {step:,}." if step else "Starting."
        decision.notices.append(Notice(status.attempt, "Resumed", status.message))
    status.start_time = status.start_time or now.replace(microsecond=0)


def halt(spec: Spec, decision: Decision, now: datetime) -> None:
    """For a job that is suspended or overdue, once nothing of it runs."""
    status, step = decision.status, ledger.committed_step(decision.status)
    kept = f"Step {step:,} is committed." if step else "No step is committed."
    decision.launch, decision.wake_at = False, None
    if is_overdue(spec, status, now):
        status.phase, status.reason = Phase.FAILED, DEADLINE_EXCEEDED
        limit = f"activeDeadlineSeconds ({spec.active_deadline_seconds:,})"
        status.message = f"The job ran for longer than {limit}. {kept} Raise the deadline to go on."
        decision.notices.append(Notice(status.attempt, DEADLINE_EXCEEDED, status.message, warning=True))
    elif status.phase is not Phase.SUSPENDED:
        status.phase, status.message, status.start_time = Phase.SUSPENDED, f"Suspended. {kept}", None
        decision.notices.append(Notice(status.attempt, "Suspended", status.message))
    ledger.unblock(status, now)


def allowance(spec: Spec) -> Allowance:
    recovery, resources = spec.recovery, spec.resources
    limits = {
        **{f"limits.{name}": amount(size) for name, size in resources.limits.items()},
        **{f"requests.{name}": amount(size) for name, size in resources.requests.items()},
        **{f"remedies.{remedy}": 1 for remedy in recovery.remedies},
        "limits.memory": amount(resources.limits.get("memory", UNLIMITED)),
        "deviceMemoryLimit": amount(spec.device_memory_limit or UNLIMITED),
        "activeDeadlineSeconds": spec.active_deadline_seconds or UNLIMITED,
        "maxMemory": amount(recovery.max_memory or 0),
        "maxAttempts": recovery.max_attempts,
        "hangSeconds": recovery.hang_seconds or 0,
        "minLength": -(recovery.min_length or UNLIMITED),
    }
    # Without the defaults, so that a release that adds a field does not wake every failed job.
    surroundings = spec.model_dump(mode="json", include=_SURROUNDINGS, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(surroundings, sort_keys=True).encode()).hexdigest()[:16]
    return Allowance(limits={name: min(size, UNLIMITED) for name, size in limits.items()}, surroundings=digest)


def _is_given_more(job: FineTuneJob) -> bool:
    before, now = job.status.failed_with, allowance(job.spec)
    if before is None:
        return False
    raised = any(size > before.limits.get(name, 0) for name, size in now.limits.items())
    return raised or now.surroundings != before.surroundings


def reopen(job: FineTuneJob) -> Status:
    """Gives a failed job another attempt. Remedies that no checkpoint has come of are taken back."""
    status = job.status.model_copy(deep=True)
    if status.attempts:
        fruitful = [each for each in status.attempts if (each.committed_step or 0) > (each.resumed_from_step or 0)]
        ledger.add_attempt(status, (fruitful[-1] if fruitful else status.attempts[0]).settings)
    status.phase, status.message, status.retries = Phase.PENDING, "Starting again.", 0
    status.reason = status.start_time = status.completion_time = status.failed_with = None
    return status


def reopen_if_given_more(job: FineTuneJob) -> Decision:
    if job.status.phase is not Phase.FAILED or not _is_given_more(job):
        return Decision(job.status.model_copy(deep=True))
    status = reopen(job)
    return Decision(status, [Notice(status.attempt, "Reopened", "The spec has changed, so the failed job goes on.")])


def after_the_end(spec: Spec, decision: Decision, now: datetime) -> None:
    status = decision.status
    if status.completion_time is None:
        ended = status.condition("Succeeded" if status.phase is Phase.SUCCEEDED else "Failed")
        status.completion_time = ended.last_transition_time if ended else now.replace(microsecond=0)
    if status.phase is Phase.FAILED:
        status.failed_with = allowance(spec)
    if spec.ttl_seconds_after_finished is not None:
        expiry = status.completion_time + timedelta(seconds=spec.ttl_seconds_after_finished)
        decision.expired, decision.wake_at = now >= expiry, expiry if now < expiry else None
