"""This process's share of the host's memory."""

import resource
import sys
from pathlib import Path
from typing import NamedTuple

import psutil


class HostUsage(NamedTuple):
    resident: int
    """Less mapped files."""
    data: int
    """The data segment."""
    above: int
    """By how much the peak since the last `forget_peak` was higher."""
    peak: int
    """The most resident so far, mapped files too."""


class HostMemory:
    def __init__(self) -> None:
        self._peak = 0
        self._can_forget = sys.platform == "linux"

    def usage(self) -> HostUsage:
        if sys.platform != "linux":
            resident = psutil.Process().memory_info().rss
            return HostUsage(resident, resident, 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines() if line.endswith(" kB"))
        sizes = {name.rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in lines}
        self._peak = max(self._peak, sizes["VmHWM"])
        above = max(sizes["VmHWM"] - sizes["VmRSS"], 0) if self._can_forget else 0
        return HostUsage(sizes["RssAnon"], sizes["VmData"], above, self._peak)

    def forget_peak(self) -> None:
        try:
            if self._can_forget:
                Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # a sandbox may lack it
            self._can_forget = False
