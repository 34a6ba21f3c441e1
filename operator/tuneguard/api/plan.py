"""What `tuneguard plan` predicts. Every figure is in bytes on one device, unless its name says otherwise."""

from typing import Literal

from tuneguard.api.base import Record

Device = Literal["gpu", "cpu"]


class Parts(Record):
    """What is held at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int = 0
    buffers: int = 0
    """Weights that are gathered from other ranks, and gradients on their way to them."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


class SlicePeak(Record):
    rows: int
    length: int
    peak_bytes: int


class Room(Record):
    limit_bytes: int
    context_bytes: int
    """Set aside for CUDA and NCCL themselves."""
    allocator_bytes: int
    """Set aside for what the allocator holds and cannot use."""
    usable_bytes: int
    """What is left for tensors."""


class Suggestion(Record):
    change: str
    peak_bytes: int
    """With the change, in slices of one row."""
    fits: bool
    changes_result: bool
    automatic: bool = False
    """It is a remedy that the job allows, so Tuneguard would apply it after running out of memory."""
    host_bytes: int | None = None
    """What each rank would keep in host memory."""


class Plan(Record):
    device: Device
    dtype: str
    ranks: int
    parameters: int
    trained_parameters: int
    peak_bytes: int
    """Tensors, for the data's worst slice, with the job as it is specified."""
    peak_in: Literal["train", "eval", "optimizer"]
    parts: Parts
    worst_slice: SlicePeak
    host_bytes: int | None = None
    """What each rank offloads to host memory."""
    lengths_from: Literal["data", "maxLength"]
    one_row_bytes: int
    """The peak in slices of one row: the least that smaller slices can reach."""
    by_length: list[SlicePeak]
    room: Room | None = None
    fits: bool | None = None
    """As specified, so that the job never runs out of memory."""
    fits_with_smaller_slices: bool | None = None
    """In slices of one row or more, which give the same result."""
    largest_slice: SlicePeak | None = None
    """The most of the longest rows that fit in one slice, up to a rank's share of a step."""
    suggestions: list[Suggestion] = []
    notes: list[str] = []
