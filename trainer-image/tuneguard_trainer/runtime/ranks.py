"""The ranks of an attempt, and how they agree on small things."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard.storage.shared_volume import finds_token, leave_token
from tuneguard_trainer.runtime.device import choose_device, require_no_gpu_was_asked_for

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Peers wait here while the leader tokenizes the data or writes the model.
CONTROL_TIMEOUT = timedelta(hours=12)
EAGER_SECONDS = 2


def _await_leader() -> None:
    """Ranks restart within moments of each other, and torch waits for about a second if its first call is too early."""
    until = time.monotonic() + EAGER_SECONDS
    while time.monotonic() < until:
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 1).close()
            break
        except OSError:
            time.sleep(0.02)


class Ranks:
    def __init__(self, spec: Spec, device: torch.device | None = None, offload: bool = False) -> None:
        """A script has chosen its `device` already, and may have started the process group."""
        self.rank, self.size = int(os.environ["RANK"]), spec.ranks
        self.device = device or choose_device(spec)
        if self.device.type == "cpu":
            require_no_gpu_was_asked_for(spec)
        self._control: dist.ProcessGroup | None = None
        if self.size == 1 and spec.distributed.strategy == "ddp":
            if device is None:
                for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                    del os.environ[name]  # accelerate takes them as a request for a process group
            return
        if not dist.is_initialized():
            if not self.is_leader:
                _await_leader()
            # FSDP2 takes the norm of offloaded gradients on the host.
            on_gpu = "cpu:gloo,cuda:nccl" if offload and spec.distributed.strategy == "fsdp" else "nccl"
            dist.init_process_group(on_gpu if self.on_gpu else "gloo", timeout=COLLECTIVE_TIMEOUT)
        self._control = dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_bf16(self) -> bool:
        return not self.on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. No rank goes on before all have come."""
        if self._control is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def in_order(self, share: Mapping[int, T]) -> list[T]:
        """Joins the ranks' shares of a list, which are by position."""
        whole = {position: value for each in self.gather(share) for position, value in each.items()}
        return [whole[position] for position in range(len(whole))]

    def on_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` once, and gives every rank its result."""
        return cast(T, self.gather(work() if self.is_leader else None)[0])

    def total(self, values: list[float]) -> list[float]:
        """Element-wise sums over the ranks."""
        if self._control is None:
            return values
        sums = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(sums, group=self._control)
        return sums.tolist()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within the block this rank is the leader, and there is no other."""
        together = self.rank, self.size, self._control
        self.rank, self.size, self._control = 0, 1, None
        try:
            yield
        finally:
            self.rank, self.size, self._control = together

    def tensors_on_leader(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's host tensor. The other ranks get an empty list."""
        if self._control is None:
            return [tensor]
        tensors: list[Any] | None = [None] * self.size if self.is_leader else None
        dist.gather_object(tensor, tensors, dst=0, group=self._control)
        return tensors or []

    def require_one_volume(self, folder: Path) -> None:
        """Ranks that write to different disks would commit checkpoints that none of them can read whole."""
        token = self.on_leader(lambda: leave_token(folder))
        blind = [rank for rank, sees in enumerate(self.gather(finds_token(token))) if not sees]
        if self.is_leader:
            token.unlink()
        if blind:
            raise BadInput(
                f"Rank {blind[0]} does not see what rank 0 writes to {folder.parent}. "
                "Several nodes need one ReadWriteMany volume that all of them really share"
            )

    def close(self) -> None:
        if self._control is not None:
            dist.destroy_process_group()
