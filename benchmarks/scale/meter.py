"""Reads a container's process from outside, so that measuring costs it nothing. The node must be this machine."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from benchmarks.scale.api import Broken

from tuneguard.api.spec import KubernetesObject

SCRAPE_SECONDS = 15


def running_container(pod: KubernetesObject | None, name: str) -> str | None:
    """Its id."""
    status = pod["status"] if pod else {}
    for each in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if each["name"] == name and "running" in each["state"]:
            return str(each["containerID"].rpartition("/")[2])
    return None


@dataclass(frozen=True)
class Load:
    """In percent of a core."""

    with_scrapes: float
    between_scrapes: float


class Meter:
    def __init__(self, container: str) -> None:
        inside = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if container in Path(f"/proc/{process.pid}/cgroup").read_text():
                    inside.append((process.create_time(), process.pid))
        if not inside:
            raise Broken(f"no process of this machine is in the container {container}: is the node elsewhere?")
        self._process = psutil.Process(min(inside)[1])

    def _mebibytes(self, field: str) -> float:
        (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())
        return int(kibibytes) / 1024

    def resident(self) -> float:
        return self._mebibytes("VmRSS")

    def peak(self) -> float:
        return self._mebibytes("VmHWM")

    def cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    async def load(self, seconds: float, scrape: Callable[[], Awaitable[object]]) -> Load:
        async def scrapes() -> float:
            spent = 0.0
            for due in range(0, round(seconds), SCRAPE_SECONDS):
                await asyncio.sleep(began + due - time.monotonic())
                earlier = self.cpu_seconds()
                await scrape()
                spent += self.cpu_seconds() - earlier
            return spent

        began, before = time.monotonic(), self.cpu_seconds()
        in_scrapes, _ = await asyncio.gather(scrapes(), asyncio.sleep(seconds))
        spent, elapsed = self.cpu_seconds() - before, time.monotonic() - began
        return Load(100 * spent / elapsed, 100 * (spent - in_scrapes) / elapsed)

    async def end(self) -> float:
        """The moment at which the kernel reports it."""
        loop, ended, descriptor = asyncio.get_running_loop(), asyncio.Event(), os.pidfd_open(self._process.pid)
        loop.add_reader(descriptor, ended.set)
        try:
            await ended.wait()
            return time.monotonic()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
