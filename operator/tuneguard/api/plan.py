"""What `tuneguard plan` predicts. Every figure is in bytes on one device, unless it says otherwise."""

from typing import Literal

from tuneguard.api.base import Record
from tuneguard.api.quantity import readable
from tuneguard.api.records import SliceShape

Device = Literal["gpu", "cpu"]
HostPhase = Literal["load", "train", "offload", "save", "export", "merge"]
HOST_PHASES: dict[HostPhase, str] = {
    "load": "while it loads the model",
    "train": "while it trains",
    "offload": "for what it offloads",
    "save": "while it saves a checkpoint",
    "export": "while it exports the model",
    "merge": "for export.merge",
}


class Parts(Record):
    """What is held at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int = 0
    buffers: int = 0
    """Weights that are gathered from other ranks, and gradients on their way to them."""
    cache: int | None = None
    """In generation, the keys and values of the tokens so far."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers + (self.cache or 0)


class SlicePeak(SliceShape):
    peak_bytes: int


class Generating(SlicePeak):
    cache_bytes: int


class Room(Record):
    limit_bytes: int
    context_bytes: int
    """Set aside for CUDA and NCCL themselves."""
    allocator_bytes: int
    """Set aside for what the allocator holds and cannot use."""
    usable_bytes: int
    """What is left for tensors."""


class Storage(Record):
    """What the job's volume holds when it is fullest."""

    checkpoints: int
    """Up to `keepCheckpoints`, and one more while a new one is written."""
    checkpoint_bytes: int
    """Of each."""
    export_bytes: int = 0
    download_bytes: int = 0
    token_bytes: int = 0

    @property
    def total(self) -> int:
        return self.checkpoints * self.checkpoint_bytes + self.export_bytes + self.download_bytes + self.token_bytes

    def __str__(self) -> str:
        sizes = {
            f"{self.checkpoints:,} checkpoint{'s' * (self.checkpoints != 1)}": self.checkpoint_bytes,
            "the exported model": self.export_bytes,
            "the download": self.download_bytes,
            "the tokenized data": self.token_bytes,
        }
        *first, last = [f"{name} of {readable(size)}" for name, size in sizes.items() if size] or ["nothing"]
        return f"{', '.join(first)} and {last}" if first else last


class Suggestion(Record):
    change: str
    peak_bytes: int
    """With the change, in slices of one row."""
    fits: bool
    """On the device, and within the pod's memory limit."""
    changes_result: bool
    automatic: bool = False
    """It is a remedy that the job allows, so Tuneguard would apply it after running out of memory."""
    host_bytes: int | None = None
    """As the plan's `least_host_bytes`, with the change."""
    memory_needed_bytes: int | None = None
    """Set if the pod's memory limit is too low for the change: the least that would do."""


class Plan(Record):
    device: Device
    dtype: str
    ranks: int
    parameters: int
    trained_parameters: int
    peak_bytes: int
    """Tensors, for the data's worst slice, with the job as it is specified and its slices sized to the memory."""
    peak_in: Literal["train", "eval", "optimizer", "generation"]
    parts: Parts
    all_gradient_bytes: int | None = None
    """At the end of a backward pass. The peak may come while only some of them exist."""
    worst_slice: SlicePeak
    generation: Generating | None = None
    """For grpo: the fullest slice of generation, in which every answer is as long as it may be."""
    flat: bool = False
    """Rows are taken to lie end to end. The job tests that on the real weights, and pads them if it must."""
    token_budget: int | None = None
    """What the job starts with in this much memory. Absent, like the next, if the memory is not known."""
    recompute_above: int | None = None
    """Only a slice of more tokens recomputes its activations. Absent if the spec decides that for all slices."""
    host_bytes: int | None = None
    """The most tensors in the host memory of one pod, snapshots included."""
    snapshot_bytes: int | None = None
    """What a pod's snapshots take while it trains. They give way when memory is short."""
    least_host_bytes: int | None = None
    """As `host_bytes`, without snapshots."""
    host_peak_in: HostPhase | None = None
    memory_needed_bytes: int | None = None
    """The least memory limit for a pod: `least_host_bytes`, and an allowance for each process."""
    offload_bytes: int | None = None
    """What each rank offloads to host memory."""
    fits_host: bool | None = None
    """Within resources.limits.memory. Absent if the job has no such limit."""
    storage_bytes: int | None = None
    """The most on the job's volume."""
    storage: Storage | None = None
    fits_storage: bool | None = None
    """Within storage.size. Absent if the job names an existing claim."""
    lengths_from: Literal["data", "maxLength"]
    one_row_bytes: int
    """The peak in slices of one row: the least that smaller slices can reach."""
    by_length: list[SlicePeak]
    room: Room | None = None
    fits: bool | None = None
    """As specified, so that the job never runs out of memory, on the device or on the host."""
    fits_with_smaller_slices: bool | None = None
    """In slices of one row or more, which give the same result."""
    largest_slice: SlicePeak | None = None
    """The most of the longest rows that fit in one slice, up to a rank's share of a step."""
    suggestions: list[Suggestion] = []
    notes: list[str] = []
