"""Measures a rank's memory, and caps it at `deviceMemoryLimit`."""

import resource
import sys
from typing import NamedTuple, Protocol

import pynvml
import torch

from tuneguard.api.base import BadInput
from tuneguard.api.quantity import amount
from tuneguard.api.records import Memory
from tuneguard_trainer.runtime.card import nvml_handle
from tuneguard_trainer.runtime.host_memory import HostMemory


class Lap(NamedTuple):
    """Memory now, and its peaks since the lap before. The figures mean what they do in a StepSample."""

    used: int
    peak: int
    limit: int | None
    resident: int
    resident_peak: int
    reserved: int | None = None
    allocator_retries: int | None = None


class DeviceMemory(Protocol):
    def model_loaded(self) -> None: ...
    def training_begins(self) -> None: ...
    def lift_cap(self) -> None: ...
    def measure(self) -> Memory: ...
    def lap(self) -> Lap: ...


class CudaMemory:
    """The cap is a fraction of the card, and holds from the start."""

    model_loaded = training_begins = lift_cap = staticmethod(lambda: None)

    def __init__(self, device: torch.device, cap: int | None) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._device = device
        self._limit = min(cap or properties.total_memory, properties.total_memory)
        self._card = nvml_handle(device)
        self._host, self._peak, self._taken_by_others = HostMemory(), 0, 0
        self._total = properties.total_memory
        if cap:
            torch.cuda.set_per_process_memory_fraction(self._limit / properties.total_memory, device)

    def measure(self) -> Memory:
        stats = torch.cuda.memory_stats(self._device)
        card = pynvml.nvmlDeviceGetMemoryInfo(self._card) if self._card else None
        reserved = stats.get("reserved_bytes.all.current", 0)
        free = card.free if card else torch.cuda.mem_get_info(self._device)[0]
        self._taken_by_others = max(self._total - free - reserved, 0)  # CUDA's context, NCCL and other processes
        return Memory(
            allocated=stats.get("allocated_bytes.all.current", 0),
            reserved=reserved,
            peak=max(self._peak, stats.get("allocated_bytes.all.peak", 0)),
            limit=self._limit,
            allocator_retries=stats.get("num_alloc_retries", 0),
            device_used=card.used if card else None,
            device_total=card.total if card else None,
        )

    def lap(self) -> Lap:
        stats, host = torch.cuda.memory_stats(self._device), self._host.usage()
        torch.cuda.reset_peak_memory_stats(self._device)
        self._host.forget_peak()
        peak = stats.get("allocated_bytes.all.peak", 0)
        self._peak = max(self._peak, peak)
        return Lap(
            used=stats.get("allocated_bytes.all.current", 0),
            peak=peak,
            limit=min(self._limit, self._total - self._taken_by_others),
            resident=host.resident,
            resident_peak=host.resident + host.above,
            reserved=stats.get("reserved_bytes.all.peak", 0),
            allocator_retries=stats.get("num_alloc_retries", 0),
        )


class CpuMemory:
    """The cap is a soft RLIMIT_DATA above the loaded model, so that the allocator raises as CUDA's does."""

    def __init__(self, cap: int | None) -> None:
        if cap and sys.platform != "linux":
            raise BadInput("deviceMemoryLimit needs a GPU, or Linux")
        self._cap, self._host = cap, HostMemory()
        self._limit: int | None = None
        self._uncapped = resource.getrlimit(resource.RLIMIT_DATA)

    def model_loaded(self) -> None:
        if self._cap:
            torch.ones(512, 512).matmul(torch.ones(512, 512)).exp()  # thread stacks count too: start the pool first
            self._limit = self.measure().reserved + self._cap

    def training_begins(self) -> None:
        if self._limit:
            resource.setrlimit(resource.RLIMIT_DATA, (self._limit, self._uncapped[1]))

    def lift_cap(self) -> None:
        # A checkpoint needs memory for a moment, and a resumed attempt must not have less room than the first.
        resource.setrlimit(resource.RLIMIT_DATA, self._uncapped)

    def measure(self) -> Memory:
        host = self._host.usage()
        return Memory(allocated=host.resident, reserved=host.data, peak=host.peak, limit=self._limit)

    def lap(self) -> Lap:
        host = self._host.usage()
        self._host.forget_peak()
        # The kernel keeps no peak of the data segment. Tensors are written to, so the resident one rises as far.
        used = host.data if self._limit else host.resident
        return Lap(used, used + host.above, self._limit, host.resident, host.resident + host.above)


def device_memory(device: torch.device, limit: int | str | None) -> DeviceMemory:
    cap = None if limit is None else amount(limit)
    return CudaMemory(device, cap) if device.type == "cuda" else CpuMemory(cap)
