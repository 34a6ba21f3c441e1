"""The cost model: what a slice takes in time and in memory. The slicer, the rehearsal and `plan` all ask it."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

CPU_OVERHEAD = 35
"""Measured on SmolLM2-135M with LoRA, on 2 cores under a memory limit, by benchmarks/slice_overhead.py."""
GPU_OVERHEAD, SHARDED_GPU_OVERHEAD = 768, 2048
"""Estimates, not measurements: a small slice waits for kernel launches, and a sharded one gathers the weights too."""
RECOMPUTATION = 1.35
"""How many times as long a token takes when its activations are recomputed."""
SPAN_PER_HIDDEN_UNIT = 12
"""For each token a layer's weights take 24 x hidden x hidden operations, and causal attention 2 x hidden x length."""
ALLOCATOR_SHARE = 0.1
"""Of the memory that there is, for what an allocator holds and cannot use."""


@dataclass(frozen=True)
class TimeCost:
    """Time, counted in the tokens of short rows that take as long."""

    overhead: int = CPU_OVERHEAD
    """The fixed cost of one more slice."""
    attention_span: float = math.inf
    """The length of a row whose attention takes as long as all its other work."""

    @classmethod
    def on(cls, gpu: bool, sharded: bool = False, hidden_size: float = math.inf) -> Self:
        overhead = CPU_OVERHEAD if not gpu else SHARDED_GPU_OVERHEAD if sharded else GPU_OVERHEAD
        return cls(overhead, SPAN_PER_HIDDEN_UNIT * hidden_size)

    def of_row(self, length: int) -> float:
        return length * (1 + length / self.attention_span)

    def of_slice(self, work: float, recomputes: bool) -> float:
        """`work` is the sum over its rows."""
        return self.overhead + work * (RECOMPUTATION if recomputes else 1)


@dataclass(frozen=True)
class MemoryCurve:
    """By how many bytes the worst slice of so many tokens raises memory above its level between steps."""

    points: tuple[tuple[int, int], ...]
    """Two or more, rising in tokens and in bytes. A straight line joins them, and goes on past the last."""

    @classmethod
    def through(cls, traced: dict[int, int]) -> Self:
        points = [(0, traced.get(0, 0))]
        for tokens in sorted(traced.keys() - {0}):
            points.append((tokens, max(traced[tokens], points[-1][1] + 1)))
        return cls(tuple(points))

    def times(self, factor: int) -> Self:
        return type(self)(tuple((tokens, size * factor) for tokens, size in self.points))

    def at_least(self, other: "MemoryCurve") -> Self:
        places = {tokens for tokens, _ in self.points + other.points}
        return self.through({each: int(max(self.bytes_for(each), other.bytes_for(each))) for each in places})

    def bytes_for(self, tokens: int) -> float:
        return _along(self.points, tokens)

    def tokens_within(self, room: float) -> int:
        return max(int(_along(tuple((size, tokens) for tokens, size in self.points), room)), 0)


def _along(points: tuple[tuple[int, int], ...], x: float) -> float:
    (x0, y0), (x1, y1) = next((pair for pair in pairwise(points) if x <= pair[1][0]), points[-2:])
    return y0 + (x - x0) * (y1 - y0) / (x1 - x0)


IN_PROPORTION = MemoryCurve(((0, 0), (1, 1)))
"""For a model that cannot be traced. A measured peak gives it its scale."""


@dataclass(frozen=True)
class GenerationCost:
    """The bytes by which generation raises memory above its level between steps, as traces have found them."""

    fixed: int
    per_row: int
    """The logits of one token, and the copies that drawing from them takes."""
    per_prompt_token: float
    """While the prompts are read."""
    per_token: float
    """While the last token is generated, when the key-value cache is at its largest."""
    cached_per_token: float
    gathering: int
    """What it takes to hold a sharded model whole."""
    room: float = math.inf

    def of_row(self, prompt: int, answer: int) -> float:
        return self.per_row + max(self.per_prompt_token * prompt, self.per_token * (prompt + answer))

    def rows_within_room(self, prompt: int, answer: int, gathered: bool) -> float:
        return (self.room - self.fixed - self.gathering * gathered) / self.of_row(prompt, answer)


@dataclass(frozen=True)
class MemoryCost:
    """What a trace of the job's slices has found."""

    keeping: MemoryCurve
    recomputing: MemoryCurve
    room: int
    """What a slice may add to the memory that is in use between steps."""
    largest: int
    """No slice of this job can have more tokens, whatever its budget."""
    needs_thrifty_malloc: bool = False
    """On a CPU: there is no room for what malloc wastes if it is left to itself."""
    generation: GenerationCost | None = None

    def curve(self, recomputes: bool) -> MemoryCurve:
        return self.recomputing if recomputes else self.keeping

    def budget(self, recomputes: bool) -> int:
        return min(self.curve(recomputes).tokens_within(self.room), self.largest)
