"""What follows from an edit of the job's training: a relaunch, a longer run, or a new start in the same folder."""

from datetime import datetime

from tuneguard.api import edits
from tuneguard.api.job import FineTuneJob
from tuneguard.api.records import MAX_WARNINGS, Inheritance
from tuneguard.api.spec import Spec
from tuneguard.api.status import Attempt, Edition, Extension, Phase, Status, Tenure
from tuneguard.recovery import ledger, topology
from tuneguard.recovery.decision import Decision, Notice
from tuneguard.recovery.digests import digest
from tuneguard.recovery.start import first_settings


def _digest_of(spec: Spec, *paths: str) -> str:
    """Without the absent ones, so that a release that adds a field changes no digest."""
    return digest({path: value for path in paths if (value := edits.value_at(spec, path)) is not None})


def edition_of(spec: Spec) -> Edition:
    training = spec.training
    fixed: list[object] = [spec.method, _digest_of(spec, *edits.FIXED_PATHS), training.patience is None]
    fixed += spec.rewards or []
    fixed += [spec.dataset.eval] * edits.follows_evaluations(spec)
    fixed += [spec.distributed.to_dict(), spec.ranks] * edits.is_tied_to_its_ranks(spec)
    return Edition(
        start_over=spec.start_over or 0,
        fixed=digest(fixed),
        length=digest([training.max_steps or [float(training.epochs)], training.patience]),
        slices=_digest_of(spec, *edits.SLICES),
        routine=_digest_of(spec, *edits.ROUTINE),
    )


def note_unrecorded(spec: Spec, status: Status) -> None:
    """For a new job, and for one that an earlier release began, under which these fields could not change."""
    if status.edition is None or not status.attempts:
        status.edition = edition_of(spec)
        if status.attempts:
            status.edition.start_over, status.edition.locked = 0, spec.is_script
            note_lock(spec, status)


def note_lock(spec: Spec, status: Status) -> None:
    """A script may keep checkpoints of its own from the moment that it runs."""
    has_result = status.phase is Phase.SUCCEEDED or any(each.committed_step for each in status.attempts)
    if status.edition and (has_result or (spec.is_script and status.phase is Phase.RUNNING)):
        status.edition.locked = True


def note_lower_number(spec: Spec, status: Status) -> None:
    if status.edition and 0 < (spec.start_over or 0) < status.edition.start_over:
        told = f"startOver: {spec.start_over} has no effect, because the job has had {status.edition.start_over}."
        status.warnings += [told] * (told not in status.warnings and len(status.warnings) < MAX_WARNINGS)


def was_edited(spec: Spec, status: Status) -> bool:
    """In a way that the job's checkpoints allow, since the last launch."""
    was, now = status.edition, edition_of(spec)
    return was is not None and (was.length, was.slices, was.routine) != (now.length, now.slices, now.routine)


def was_extended(spec: Spec, status: Status) -> bool:
    is_known = status.phase is Phase.SUCCEEDED and not spec.is_script
    return is_known and status.edition is not None and status.edition.length != edition_of(spec).length


def settle(spec: Spec, status: Status) -> None:
    """Records what the attempt that is about to be launched runs with."""
    was, now = status.edition or Edition(), edition_of(spec)
    if was.slices != now.slices:
        take_slices_from(spec, status)
    if was.length != now.length:
        status.summary = None
        if ledger.has_exported(status):
            status.extension = Extension(attempt=status.attempt, step=status.step)
    since = was.slices_since if was.slices == now.slices else status.attempt
    status.edition = now.model_copy(update={"locked": was.locked, "start_over": was.start_over, "slices_since": since})


def take_slices_from(spec: Spec, status: Status) -> None:
    asked, settings = first_settings(topology.running_spec(spec, status)), status.attempts[-1].settings
    settings.micro_batch_size, settings.token_budget = asked.micro_batch_size, asked.token_budget


def start_over_if_asked(job: FineTuneJob, now: datetime | None) -> Decision | None:
    """The pods that run are not waited for. They are replaced, as after a failure, and what they save is deleted."""
    spec, old = job.spec, job.status.model_copy(deep=True)
    note_unrecorded(spec, old)
    was, asked, number = old.edition or Edition(), edition_of(spec), old.attempt + 1
    tenure = Tenure(holder=f"{job.metadata.uid}.{number}", unlocked_since=number)
    if asked.start_over > was.start_over:
        why = "spec.startOver was raised"
    elif not was.locked and was.fixed not in (None, asked.fixed):
        why, asked.start_over = "The spec has changed before the first checkpoint", was.start_over
        tenure.began_at, tenure.unlocked_since = now, old.tenure.unlocked_since if old.tenure else 0
    else:
        return None
    status = Status(attempt=old.attempt, message="Starting over.", edition=asked, tenure=tenure)
    ledger.add_attempt(status, first_settings(spec))
    return Decision(status, [Notice(status.attempt, "StartedOver", f"{why}, so the job starts over from step 0.")])


def may_adopt(spec: Spec, status: Status) -> bool:
    """Not after it has had checkpoints here, or two jobs would take the folder from each other for ever."""
    has_its_own = any(each.committed_step for each in status.attempts) or (status.tenure and status.tenure.run)
    return bool(spec.storage.adopt) and not has_its_own


def adopt(job: FineTuneJob, decision: Decision, found: Inheritance) -> None:
    """The job takes the place of the other one's next attempt, with the remedies that have changed its result."""
    status = decision.status
    status.batch_size = found.batch_size or status.batch_size
    status.step, status.inexact_because = found.step, found.inexact_because
    asked = first_settings(topology.running_spec(job.spec, status))
    asked.max_length = min(asked.max_length, found.asked_length or asked.max_length)
    status.attempt = max(status.attempt, found.attempt)
    told = f"Adopted the output folder of another job, at step {found.step:,}."
    status.attempts = [Attempt(number=status.attempt, settings=asked, committed_step=found.step, message=told)]
    length = min(asked.max_length, found.max_length or asked.max_length)
    ledger.add_attempt(status, asked.model_copy(update={"max_length": length, "bf16": found.bf16}))
    status.tenure = Tenure(holder=f"{job.metadata.uid}.{status.attempt}", run=found.run, follows=found.holder)
    status.phase, status.message = Phase.PENDING, told
    highest = max(found.start_over, job.spec.start_over or 0, status.edition.start_over if status.edition else 0)
    status.edition = edition_of(job.spec).model_copy(update={"locked": True, "start_over": highest})
    decision.notices.append(Notice(status.attempt, "Adopted", told))


def as_launched(job: FineTuneJob) -> FineTuneJob:
    """The job as its pods know it: with the id that its files bear, and with no edit left to answer."""
    job, tenure = topology.as_running(job).model_copy(deep=True), job.status.tenure
    if tenure:
        job.metadata.uid = tenure.run or tenure.holder
    job.status.edition = job.status.edition and edition_of(job.spec)
    job.status.helper = job.status.observed_generation = job.metadata.generation = None
    return job
