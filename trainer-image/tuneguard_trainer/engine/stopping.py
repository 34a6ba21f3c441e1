"""Lets the ranks stop between the same two slices when any one of them is asked to."""

import signal
import threading
from typing import Any

from tuneguard.api.status import Cause
from tuneguard_trainer.runtime.errors import Stopped
from tuneguard_trainer.runtime.ranks import Ranks


class StopRequests:
    """Before the first step and after the last there is nothing to commit, and SIGTERM keeps its usual effect."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._request: tuple[Cause, str] | None = None
        self._listening = False
        self._earlier_handler: Any = None

    def ask(self, cause: Cause, detail: str) -> None:
        self._request = self._request or (cause, detail)

    @property
    def is_asked(self) -> bool:
        """Of this rank."""
        return self._listening and self._request is not None

    def check(self) -> None:
        """Every rank calls it before each slice. To wait for the step's end could outlast the grace period."""
        if self._listening and self._ranks.total([self._request is not None])[0]:
            raise Stopped(*next(filter(None, self._ranks.gather(self._request))))

    def listen(self) -> None:
        self._listening = True
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            signal.signal(signal.SIGTERM, lambda *_: self.ask(Cause.PREEMPTED, "the trainer was told to stop"))

    def close(self) -> None:
        self._listening = False
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
