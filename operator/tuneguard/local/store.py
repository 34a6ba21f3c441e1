"""Keeps a local job in its output folder, as the API server keeps a job in a cluster."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

from tuneguard.api.base import BadInput
from tuneguard.api.job import FineTuneJob
from tuneguard.api.output import OutputFolder, replace_file
from tuneguard.api.rules import refused_edits
from tuneguard.api.status import Phase, Status
from tuneguard.api.validation import invalid
from tuneguard.recovery.lifecycle import reopen


@contextmanager
def exclusive(output: OutputFolder) -> Iterator[None]:
    try:
        output.work.mkdir(parents=True, exist_ok=True)
        lock = (output.work / "lock").open("w")
    except OSError as error:
        raise BadInput(f"Cannot write to the output folder {output.root}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"Another `tuneguard run` is using {output.root}.") from None
        yield


def admit(job: FineTuneJob, output: OutputFolder) -> FineTuneJob:
    """The job with its identity and status: those that the folder has for it, or new ones."""
    job, stored = job.model_copy(deep=True), _stored(output)
    job.spec.suspend, job.spec.ttl_seconds_after_finished = False, None  # they are for a cluster
    if not output.holds_results():  # nothing can be lost, so a corrected file simply starts over
        job.metadata.uid = str(uuid4())
        output.disown()
        if (
            stored
            and (stored.metadata.name, stored.spec) == (job.metadata.name, job.spec)
            and not stored.status.finished
        ):
            job.metadata.uid, job.status = stored.metadata.uid, stored.status
    elif stored is None or stored.metadata.name != job.metadata.name:
        raise BadInput(f"{output.root} holds the results of another job. Choose another --output, or empty it.")
    elif problems := refused_edits(stored.spec, job.spec):
        raise invalid(job.metadata.name, problems)
    else:
        job.metadata.uid = stored.metadata.uid
        job.status = reopen(stored) if stored.status.phase is Phase.FAILED else stored.status
    if job.status.phase is Phase.SUSPENDED:
        job.status.phase = Phase.RECOVERING
    if not job.status.finished:
        job.status.start_time = None
    job.status.output_path = str(output.root)
    output.write_status(job.status)
    replace_file(output.stored_job, job.model_copy(update={"status": Status()}).to_json(indent=2))
    return job


def _stored(output: OutputFolder) -> FineTuneJob | None:
    try:
        job = FineTuneJob.model_validate_json(output.stored_job.read_bytes())
        job.status = Status.model_validate_json(output.status.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise BadInput(f"The job that is stored in {output.root} cannot be read: {error}") from None
    return job
