"""How much of a limit is left for tensors."""

import math
from dataclasses import dataclass

from tuneguard.api.plan import Room
from tuneguard_trainer.engine.slicing.costs import ALLOCATOR_SHARE
from tuneguard_trainer.plan.estimate import Estimator

CONTEXT_BYTES, NCCL_BYTES = 2**30, 2**29
"""These are allowances, not measurements."""


@dataclass(frozen=True)
class Limit:
    size: int
    is_cap: bool
    """It is `deviceMemoryLimit`, which bounds only the allocator, and on a CPU starts above the loaded model."""

    def needed_for(self, estimator: Estimator, tensors: int) -> int:
        """The size of a GPU, or of the cap on one, that leaves room for so many bytes."""
        return math.ceil(tensors / (1 - ALLOCATOR_SHARE)) + self.room(estimator).context_bytes

    def usable(self, estimator: Estimator) -> int:
        return self.room(estimator).usable_bytes

    def room(self, estimator: Estimator) -> Room:
        size, context = self.size, 0
        if estimator.tracer.on_gpu and not self.is_cap:
            context = CONTEXT_BYTES + (NCCL_BYTES if estimator.spec.ranks > 1 else 0)
        allocator = int(max(size - context, 0) * ALLOCATOR_SHARE)
        if self.is_cap and not estimator.tracer.on_gpu:
            size += estimator.footprint.at_update().weights
        usable = max(size - context - allocator, 0)
        return Room(limit_bytes=size, context_bytes=context, allocator_bytes=allocator, usable_bytes=usable)


@dataclass(frozen=True)
class HostShare:
    """On a CPU: a rank's share of the pod's memory, less what its process takes with no model."""

    size: int

    def usable(self, estimator: Estimator) -> int:
        rest = estimator.footprint.between_steps()
        return rest + int((self.size - rest) * (1 - ALLOCATOR_SHARE))


Limits = list[Limit | HostShare]
