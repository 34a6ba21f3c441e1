"""What a user should hear of, though the job goes on. It reaches the log, the console, the status and the report."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_log = logging.getLogger("tuneguard")
_listeners: list[Callable[[str], None]] = []


def warn(message: str) -> None:
    _log.warning("%s", re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], message))
    for listener in _listeners:
        listener(message)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def forget_listeners() -> None:
    """For a fork, which must not speak for its parent."""
    _listeners.clear()
