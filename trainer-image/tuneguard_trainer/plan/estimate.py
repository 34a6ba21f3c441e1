"""What one variant of a job needs: its peak on a device for any slice, and the host memory that goes with that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from tuneguard.api.plan import HostPhase, Parts, SlicePeak
from tuneguard.api.records import SliceShape
from tuneguard.api.spec import Spec
from tuneguard.recovery.remedies import memory_limit
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.engine.slicing.limits import Layout
from tuneguard_trainer.plan.footprint import footprint
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import MOST_TOKENS, Demand, RowMaker, Workload
from tuneguard_trainer.resources import host


@dataclass(frozen=True)
class Peak:
    parts: Parts
    during: Literal["train", "eval", "optimizer", "generation"]
    shape: SliceShape

    @property
    def total(self) -> int:
        return self.parts.total

    @property
    def of_slice(self) -> SlicePeak:
        return SlicePeak(**self.shape.model_dump(), peak_bytes=self.total)


class Estimator:
    def __init__(self, spec: Spec, tracer: Tracer) -> None:
        self.spec, self.tracer, self.footprint = spec, tracer, footprint(spec, tracer)

    def peak(self, *demands: Demand) -> Peak:
        worst = max(map(self.in_slice, demands), key=lambda each: each.total)
        update = self.footprint.at_update()
        return replace(worst, parts=update, during="optimizer") if update.total > worst.total else worst

    def in_slice(self, demand: Demand) -> Peak:
        moments = self.tracer.trace(demand.rows, demand.training, demand.recomputes)
        parts = max(self.footprint.during(moments, demand.follows_another), key=lambda each: each.total)
        shape = Layout(self.tracer.layout.flat).shape(demand.rows, demand.recomputes)
        return Peak(parts, "train" if demand.training else "eval", shape)

    def _demand(self, maker: RowMaker, rows: int) -> Demand:
        return Demand(maker.rows(rows), follows_another=self.spec.rows_per_rank > 1)

    def of_row(self, maker: RowMaker) -> Peak:
        return self.peak(self._demand(maker, 1))

    def _widths(self, workload: Workload, rows: int, max_length: int | None = None) -> list[Demand]:
        """The worst slices of so many rows."""

        def cut(maker: RowMaker) -> RowMaker:
            return maker.cut_to(min(max_length or maker.length, maker.length))

        demands = [self._demand(cut(workload.longest), rows)]
        if (held_out := workload.longest_held_out) and held_out.length > workload.longest.length:
            demands.append(Demand(cut(held_out).rows(rows), training=False))
        return demands

    def least(self, workload: Workload, max_length: int | None = None) -> int:
        """The peak with every row in a slice of its own."""
        return self.peak(*self._widths(workload, 1, max_length)).total

    def widest(self, workload: Workload, usable: int, guess: int) -> Peak:
        """The slice of the most rows that fits, given that one row does."""

        def cost(rows: int) -> int:
            return max(self.in_slice(each).total for each in self._widths(workload, rows))

        most = max(min(self.spec.rows_per_rank, MOST_TOKENS // workload.longest.length), 1)
        return self.peak(*self._widths(workload, largest_within(cost, usable, guess, most)))

    def host_need(self, peak: int, snapshots: bool = False) -> host.HostNeed:
        """`peak` is that of one rank's tensors, which on a CPU are in host memory too."""
        spec, sizes, on_gpu = self.spec, self.tracer.sizes, self.tracer.on_gpu
        offload = bool(spec.distributed.offload)
        in_training = peak * spec.ranks_per_node
        if on_gpu:
            in_training = self.tracer.stowed_bytes * spec.ranks_per_node + host.offload_bytes(spec, sizes, offload)
        phase: HostPhase = "offload" if on_gpu and in_training else "train"
        training = host.HostNeed(in_training + host.snapshot_bytes(spec, sizes) * snapshots, phase)
        needs = [host.once_loaded(spec, sizes, on_gpu, offload), host.loading(spec, sizes), training]
        return max(needs, key=lambda each: each.size)

    def least_memory_limit(self, peak: int) -> int:
        """Snapshots give way, so they are left out."""
        process = host.GPU_PROCESS_BYTES if self.tracer.on_gpu else host.CPU_PROCESS_BYTES
        return self.host_need(peak).size + self.spec.ranks_per_node * process

    def fits_host(self, peak: int) -> bool | None:
        limit = memory_limit(self.spec, first_settings(self.spec))
        return self.least_memory_limit(peak) <= limit if limit else None


def largest_within(cost: Callable[[int], int], limit: int, guess: int, most: int) -> int:
    """The largest number up to `most` whose cost is within the limit, as that of 1 is.

    Each cost is a trace. They grow almost in a line, so interpolation needs few.
    """
    low, high = 1, most + 1
    tried = [(1, cost(1))]
    while high - low > 1:
        guess = min(max(guess, low + 1), high - 1)
        tried.append((guess, cost(guess)))
        low, high = (guess, high) if tried[-1][1] <= limit else (low, guess)
        (before, cost_before), (last, cost_last) = tried[-2:]
        slope = (cost_last - cost_before) / (last - before)
        guess = int(last + (limit - cost_last) / slope) if slope > 0 else (low + high) // 2
    return low
