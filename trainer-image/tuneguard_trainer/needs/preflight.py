"""Stops a job before step 1 if its download, its checkpoints or its export could not fit."""

import os
import shutil
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants

from tuneguard.api.output import OutputFolder
from tuneguard.api.plan import HOST_PHASES
from tuneguard.api.quantity import readable
from tuneguard.api.records import HostRoom, Launch
from tuneguard.api.status import Cause
from tuneguard.guard.cgroup import OWN_CGROUP, read_cgroup, resident
from tuneguard.recovery.remedies import memory_limit
from tuneguard_trainer.errors import NoRoom
from tuneguard_trainer.leftovers import MANIFEST
from tuneguard_trainer.model import BaseModel
from tuneguard_trainer.needs import host, storage
from tuneguard_trainer.needs.sizes import Sizes, guessed_sizes
from tuneguard_trainer.needs.weight_files import weight_files
from tuneguard_trainer.ranks import Ranks
from tuneguard_trainer.reporter import Reporter


class Preflight:
    def __init__(self, launch: Launch, ranks: Ranks, reporter: Reporter) -> None:
        """Every rank makes one, and calls its methods."""
        self._spec, self._settings = launch.job.spec, launch.attempt.settings
        self._output, self._ranks, self._reporter = OutputFolder(launch.output), ranks, reporter
        held = ranks.gather(resident(os.getpid()))[: self._spec.ranks_per_node]
        # What the ranks take with no model. A script has loaded its own already.
        self._processes = sum(min(each, host.GPU_PROCESS_BYTES) for each in held)
        self._available = ranks.on_leader(lambda: self._host_memory(sum(held)))

    def before_loading(self, base: BaseModel, compute: torch.dtype) -> None:
        files = self._ranks.on_leader(lambda: weight_files(base))
        if files.size:  # a model that runs out as it loads has no better figure for the remedy
            sizes = guessed_sizes(self._spec, files.size, compute, base.stored_dtype)
            self.announce(sizes)
            self._ranks.on_leader(lambda: self._require_download(files.to_download, sizes))

    def before_training(self, sizes: Sizes) -> None:
        self.announce(sizes)
        self._ranks.on_leader(lambda: self._require_storage(sizes))
        self._ranks.on_leader(lambda: self._require_host_memory(sizes))

    def _host_memory(self, held: int) -> int:
        container = read_cgroup(OWN_CGROUP)
        limits = [each for each in (memory_limit(self._spec, self._settings), container and container.limit) if each]
        machine, swap = psutil.virtual_memory(), psutil.swap_memory()
        # A limit is the pod's own to fill. Without one, it has what others leave.
        return min(*limits, machine.total) if limits else machine.available + swap.free + held

    def announce(self, sizes: Sizes) -> None:
        """Tells whoever answers an OOM whether the host could take an offload."""
        needed = self._processes + host.once_loaded(self._spec, sizes, on_gpu=True, offload=True).size
        self._reporter.host_room(HostRoom(available=self._available, with_offload=needed))

    def _require_host_memory(self, sizes: Sizes) -> None:
        need = host.once_loaded(self._spec, sizes, self._ranks.on_gpu, bool(self._settings.offload))
        if (needed := self._processes + need.size) > self._available:
            told = f"The job needs {readable(needed)} of host memory {HOST_PHASES[need.phase]}"
            raise NoRoom(Cause.HOST_OOM, f"{told}, and has {readable(self._available)}", needed)

    def _saves(self) -> float:
        progress = self._reporter.progress
        return storage.saves_ahead(progress.step, progress.total_steps, self._spec.training.save_steps)

    def _require_download(self, size: int, sizes: Sizes) -> None:
        cache = _nearest_existing(Path(constants.HF_HUB_CACHE))
        if (free := _free(cache)) is None or size <= free:
            return
        told = f"The download of {self._spec.model.name} needs {readable(size)} in {constants.HF_HUB_CACHE}"
        told += f", which has {readable(free)} free"
        if cache.stat().st_dev == self._output.root.stat().st_dev:
            rest = storage.fullest(self._spec, sizes, self._saves())
            if rest.total:
                told += f". With {rest}, the volume needs about {readable(size + rest.total)}"
        raise NoRoom(Cause.DISK_FULL, told, size)

    def _require_storage(self, sizes: Sizes) -> None:
        kept = len(list(self._output.checkpoints.glob(f"*/*/{MANIFEST}")))
        need = storage.fullest(self._spec, sizes, self._saves(), kept)
        # Those that exist make way for new ones.
        needed = need.total - min(kept, need.checkpoints) * need.checkpoint_bytes
        if (free := _free(self._output.root)) is not None and needed > free:
            told = f"The job needs {readable(needed)} free in {self._output.root}, which has {readable(free)}"
            raise NoRoom(Cause.DISK_FULL, f"{told}. At its fullest it holds {need}", needed)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _free(folder: Path) -> int | None:
    """None for a volume that has no size, as some object stores report."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else None
