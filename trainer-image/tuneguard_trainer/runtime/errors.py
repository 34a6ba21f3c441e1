"""Turns an exception into the evidence that a rank leaves behind."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tuneguard.api.base import BadInput, Outage
from tuneguard.api.records import Error
from tuneguard.api.status import OUT_OF_MEMORY, Cause
from tuneguard.logs.reader import read_log
from tuneguard.logs.sign import Origin
from tuneguard.storage.checkpoints import Replaced as Replaced
from tuneguard_trainer.runtime.outages import outage_in

_MAX_TEXT, _MAX_QUOTED = 4000, 200
_MAX_CHAIN = 8
NODE_FAULT_STATUS = 3
"""The exit status with which a program tells of a NodeFault."""
_MACHINE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EIO, errno.ESTALE, errno.ECONNRESET)


class Diagnosed(BaseException):
    """Its cause is known where it is raised."""

    def __init__(self, cause: Cause, detail: str, needed: int | None = None) -> None:
        super().__init__(detail)
        self.cause, self.needed = cause, needed


class Diverged(Exception):
    """The loss, the gradient or the weights are no longer numbers."""


class NoRoom(Diagnosed, Exception):
    """The job would run out of disk or host memory later on."""


class Unavailable(Diagnosed, Outage):
    """A server that the job needs has failed, for now."""

    def __init__(self, detail: str) -> None:
        super().__init__(Cause.SERVICE_UNAVAILABLE, detail)


class NodeFault(BadInput):
    """The machine lacks what the job asked for. In a cluster another may have it."""


class Stopped(Diagnosed):
    """The ranks have agreed to stop. Like SystemExit, it passes a script's `except Exception`."""


_CAUSES = {
    NodeFault: Cause.NODE_FAILURE,
    BadInput: Cause.USER_ERROR,
    Diverged: Cause.DIVERGED,
    Replaced: Cause.PREEMPTED,
}


def as_evidence(error: BaseException) -> Error:
    if isinstance(error, Diagnosed):
        return Error(text=_printable(str(error)), cause=error.cause, needed=error.needed)
    for kind, cause in _CAUSES.items():
        if isinstance(error, kind):
            return Error(text=_printable(str(error)), cause=cause)
    if outage := outage_of(error):
        return Error(text=f"{outage}: {_printable(str(error)).strip()[:_MAX_QUOTED]}", cause=Cause.SERVICE_UNAVAILABLE)
    lines = ("".join(traceback.format_exception_only(link)).strip() for link in _chain(error))
    return Error(text="\n".join(map(_printable, lines)))


def outage_of(error: BaseException, is_remote: bool = False) -> str | None:
    return outage_in(_chain(error), is_remote)


def drop_frames(error: BaseException) -> None:
    """Frees the tensors that the failed code's frames still hold. The traceback can still be printed."""
    for link in _chain(error):
        traceback.clear_frames(link.__traceback__)


def _chain(error: BaseException) -> list[BaseException]:
    """Libraries wrap errors, so the one that tells the cause may be further down."""
    links = [error]
    while len(links) < _MAX_CHAIN:
        last = links[-1]
        if (link := last.__cause__ or (None if last.__suppress_context__ else last.__context__)) is None:
            break
        links.append(link)
    return links


def _is_the_machines(error: BaseException) -> bool:
    is_passing = isinstance(error, MemoryError | TimeoutError) or getattr(error, "errno", None) in _MACHINE_ERRNOS
    return is_passing or _is_gpu_too_small(error)


def is_out_of_memory(error: BaseException) -> bool:
    text = as_evidence(error).text.encode()
    return read_log([text], Origin.TRAINER, fatal=True).cause in (*OUT_OF_MEMORY, Cause.GPU_OOM_FOREIGN)


def _is_gpu_too_small(error: BaseException) -> bool:
    """transformers says so with a ValueError."""
    text = str(error)[:_MAX_TEXT].encode(errors="replace")
    return read_log([text], Origin.TRAINER, fatal=True).cause is Cause.GPU_OOM_LOAD


def _printable(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()


@contextmanager
def as_bad_input(subject: str, *kinds: type[Exception]) -> Iterator[None]:
    """Within the block, errors of these kinds are the input's fault, unless memory, a disk or a server failed."""
    try:
        yield
    except kinds as error:
        if isinstance(error, Unavailable):
            raise
        if outage := outage_of(error):
            raise Unavailable(f"{subject}: {outage}") from error
        if any(map(_is_the_machines, _chain(error))):
            raise
        raise BadInput(f"{subject}: {error}") from error
