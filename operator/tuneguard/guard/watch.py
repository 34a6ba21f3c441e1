"""Keeps watch over one node's trainer."""

import time
from collections.abc import Callable

from tuneguard.api.records import Heartbeat, Launch, Verdict
from tuneguard.guard.cgroup import ContainerMemory
from tuneguard.guard.drift import DriftWatch
from tuneguard.guard.hang import HangWatch
from tuneguard.guard.mailbox import Mailbox
from tuneguard.guard.verdict import judge

Probe = Callable[[list[Heartbeat]], ContainerMemory | None]


class Guard:
    def __init__(self, launch: Launch, probe: Probe) -> None:
        self.launch = launch
        self.heartbeats: list[Heartbeat] = []
        self.container: ContainerMemory | None = None
        self.oom_kills = 0
        self.drift = DriftWatch(launch)
        self._mailbox = Mailbox(launch.mailbox)
        self._probe = probe
        self._hang_watch = HangWatch(launch)

    def sample(self) -> None:
        self._read()
        self.drift.weigh(self.container, self.heartbeats)
        self.drift.listen()
        self._hang_watch.check(self.heartbeats, time.monotonic())

    def _read(self) -> None:
        self.heartbeats = self._mailbox.heartbeats()
        self.container = self._probe(self.heartbeats)
        if self.container:
            self.oom_kills = max(self.oom_kills, self.container.oom_kills)

    def verdict(self) -> Verdict:
        self._read()
        self.drift.close()
        mailbox, script = self._mailbox, self.launch.job.spec.is_script
        return judge(self.heartbeats, mailbox.exit(), self.oom_kills > 0, script, mailbox.hang())
