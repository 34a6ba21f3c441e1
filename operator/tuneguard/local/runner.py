"""The local driver of the decision function."""

import socket
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from tuneguard.api.job import FineTuneJob
from tuneguard.api.output import OutputFolder
from tuneguard.api.records import Launch
from tuneguard.api.status import Phase, Status
from tuneguard.guard.watch import Guard
from tuneguard.local.processes import LocalNode
from tuneguard.recovery.decide import Decision, Notice, decide
from tuneguard.recovery.observation import Observation

# On a CPU, whatever this process does holds up a training thread, and with it the others.
TICK_SECONDS = 0.5
# How often the memory limit is enforced. It must be short beside the time that it takes to fill memory.
LIMIT_SECONDS = 0.025
PROGRESS_SECONDS = 1


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class LocalRun:
    def __init__(self, job: FineTuneJob, inputs: Path, output: OutputFolder) -> None:
        self._interrupts = 0
        self._job, self._inputs, self._output = job, inputs, output
        self._nodes: list[LocalNode] = []
        self._written = 0.0

    def interrupt(self) -> None:
        """The first lets the ranks commit their last step. The second does not wait for that."""
        self._interrupts += 1

    def guards(self) -> list[Guard]:
        return [node.guard for node in self._nodes]

    def run(self, show: Callable[[Decision], None]) -> Status:
        with tempfile.TemporaryDirectory(prefix="tuneguard-") as scratch:
            try:
                while not self._job.status.finished and not self._interrupts:
                    decision = self._decide(show)
                    if decision.launch:
                        self._launch(Path(scratch))
                    self._wait()
                if not self._job.status.finished:
                    self._suspend(show)
            finally:
                self._stop_nodes()
        return self._job.status

    def _wait(self) -> None:
        """For one tick, or until a node ends or the user interrupts."""
        end, interrupts = time.monotonic() + TICK_SECONDS, self._interrupts
        while time.monotonic() < end and self._interrupts == interrupts:
            time.sleep(LIMIT_SECONDS)
            for node in self._nodes:
                node.enforce_limit()
                node.listen()
            if any(node.has_news for node in self._nodes):
                return

    def _decide(self, show: Callable[[Decision], None]) -> Decision:
        before = self._job.status
        seen = Observation({index: node.observe() for index, node in enumerate(self._nodes)})
        decision = decide(self._job, seen, datetime.now(UTC))
        self._job.status = status = decision.status
        routine = status.conditions == before.conditions and not decision.launch and not decision.notices
        if not routine or time.monotonic() - self._written >= PROGRESS_SECONDS:
            self._output.write_status(status)
            self._written = time.monotonic()
        if status.attempt != before.attempt:
            self._stop_nodes()
        show(decision)
        return decision

    def _launch(self, scratch: Path) -> None:
        port = _free_port()
        for node in range(self._job.spec.distributed.nodes):
            launch = Launch(
                job=self._job.model_copy(deep=True),
                node=node,
                leader_host="127.0.0.1",
                leader_port=port,
                inputs=self._inputs,
                output=self._output.root,
                mailbox=scratch / f"{self._job.status.attempt}-{node}",
            )
            self._nodes.append(LocalNode(launch))
        # Recorded at once: if this process is killed, the next run must not use the attempt's number again.
        self._job.status.attempts[-1].started_at = datetime.now(UTC).replace(microsecond=0)
        self._output.write_status(self._job.status)

    def _suspend(self, show: Callable[[Decision], None]) -> None:
        notice = Notice(self._job.status.attempt, "Stopping", "Committing the last step. Ctrl-C again gives that up.")
        show(Decision(self._job.status, [notice]))
        for node in self._nodes:
            node.ask_to_stop()
        deadline = time.monotonic() + self._job.spec.termination_grace_period_seconds
        while self._interrupts == 1 and time.monotonic() < deadline:
            if not any([node.observe().running for node in self._nodes]):  # noqa: C419 - each one watches for a hang
                break
            self._wait()
        for node in self._nodes:
            node.stop()
        status = self._decide(show).status
        if not status.finished:
            status.phase, status.message = Phase.SUSPENDED, "Stopped. Run the same command again to resume."
            self._output.write_status(status)

    def _stop_nodes(self) -> None:
        nodes, self._nodes = self._nodes, []
        for node in nodes:
            node.stop()
