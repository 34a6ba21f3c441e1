"""A run's memory over time: what the ranks tell the guard after each step, and what the guard keeps of it."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from tuneguard.api.base import Record
from tuneguard.api.records import SliceShape


class StepSample(Record):
    """One rank's memory at the end of a step, in bytes.

    `floor`, `peak` and `limit` count what can run out: tensors on a GPU, the data segment on a CPU that
    `deviceMemoryLimit` caps, and otherwise resident memory.
    """

    kind: Literal["step"] = "step"
    time: float
    rank: int
    step: int
    total_steps: int
    device: Literal["cpu", "cuda"] = "cpu"
    loss: float | None = None
    tokens: int = 0
    """In this step, over all ranks. So too the next."""
    padded_tokens: int = 0
    seconds: float | None = None
    """From the step's first slice to the end of its update."""
    waiting_seconds: float | None = None
    """For how much of that the mean rank waited for the others."""
    floor: int
    """In use now, between two steps."""
    peak: int
    """The most in use since the step before, be it for a slice, the optimizer, an evaluation or a save."""
    limit: int | None = None
    """Absent on a CPU without `deviceMemoryLimit`, where the ranks share the container's."""
    reserved: int | None = None
    """On a GPU: the most that the allocator has held since the step before."""
    allocator_retries: int | None = None
    resident: int
    """Host memory in use now, less mapped files and `retained`."""
    retained: int = 0
    """Host memory that malloc has gained since the first step, and holds on to unused."""
    resident_peak: int
    slice: SliceShape | None = None
    """The step's largest training slice that ran to its end."""
    slice_peak: int | None = None
    """The most in use while that slice ran."""
    recoveries: int = 0
    """How many OOMs the attempt has survived so far. Each lowers the peaks that are to come."""


class ContainerSample(Record):
    """A node's host memory, less page cache, in bytes. Even a script that sends no heartbeat has these."""

    kind: Literal["container"] = "container"
    time: float
    floor: int
    """The least in use since the sample before."""
    peak: int
    """The most that the guard saw in that time. It can miss a spike."""
    limit: int | None = None


Sample = StepSample | ContainerSample
_SAMPLE: TypeAdapter[Sample] = TypeAdapter(Annotated[Sample, Field(discriminator="kind")])


def parse_sample(line: bytes) -> Sample | None:
    """None for a line that a kill has cut short, or of a kind that a later version has added."""
    try:
        return _SAMPLE.validate_json(line)
    except ValueError:
        return None
