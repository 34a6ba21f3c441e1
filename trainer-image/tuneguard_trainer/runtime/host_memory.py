"""This process's share of the host's memory."""

import ctypes
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

# Beyond this, what malloc holds on to counts as in use: a heap that fragments without end needs a restart too.
MAX_RETAINED = 256 * 2**20
LEAST_MAPPED_BYTES = 2**16
"""A thrifty malloc maps each block of this size by itself, and so returns it to the system when it is freed."""
_M_MMAP_THRESHOLD = -3


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("fordblks", ctypes.c_size_t), ("after", ctypes.c_size_t))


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
    def __init__(self, steps_grow: bool = False) -> None:
        """Where each step may need more than the last, so does the heap, and none of its free part counts as in use."""
        self._peak, self._steps_grow = 0, steps_grow
        self._can_forget = sys.platform == "linux"
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc 2.33 and later
        if self._mallinfo:
            self._mallinfo.restype = _Mallinfo
        self._untouched: int | None = None
        self._retained, self._ask_again_at = 0, 0.0

    def retained(self) -> int:
        """Resident memory that malloc has gained, since the first call, without handing it out.

        That creeps up for a hundred steps in a healthy run. malloc counts its free pages whether they are resident or
        not, so they are taken from the data segment, which counts in the same way.
        """
        if self._mallinfo is None or time.monotonic() < self._ask_again_at:
            return self._retained
        if self._steps_grow and self._untouched is None:
            self.give_back_unused()
        began = time.thread_time()
        free = int(self._mallinfo().fordblks)
        # It walks every free chunk, so a heap with very many is asked only for a hundredth of the time.
        self._ask_again_at = time.monotonic() + 100 * (time.thread_time() - began - 0.001)
        usage = self.usage()
        gap = usage.data - free - usage.resident
        if self._untouched is None:
            self._untouched = gap
        self._retained = max(min(self._untouched - gap, free, free if self._steps_grow else MAX_RETAINED), 0)
        return self._retained

    def give_back_unused(self) -> None:
        """Afterwards, what is resident is in use. glibc alone can do it."""
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)

    def stop_hoarding(self) -> None:
        """From now on each tensor gets pages of its own, which go back when it is freed. That is much slower."""
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(_M_MMAP_THRESHOLD, LEAST_MAPPED_BYTES)

    def usage(self) -> HostUsage:
        if sys.platform != "linux":
            resident = psutil.Process().memory_info().rss
            return HostUsage(resident, resident, 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines() if line.endswith(" kB"))
        sizes = {name.rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in lines}
        sizes = dict.fromkeys(("VmHWM", "RssAnon", "VmData"), sizes.setdefault("VmRSS", 0)) | sizes  # gVisor has fewer
        self._peak = max(self._peak, sizes["VmHWM"])
        above = max(sizes["VmHWM"] - sizes["VmRSS"], 0) if self._can_forget else 0
        return HostUsage(sizes["RssAnon"], sizes["VmData"], above, self._peak)

    def forget_peak(self) -> None:
        try:
            if self._can_forget:
                Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # a sandbox may lack it
            self._can_forget = False
