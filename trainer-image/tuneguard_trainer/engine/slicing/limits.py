"""What bounds a slice, and how its rows are laid out."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tuneguard.api.padding import padded_length
from tuneguard.api.records import Activity, SliceShape, Stage
from tuneguard.api.status import Settings
from tuneguard.recovery.remedies import eval_token_budget
from tuneguard_trainer.data.tokens import Row
from tuneguard_trainer.engine.slicing.costs import TimeCost

Positions = list[int]
"""Of one slice's rows within the step's, longest first. An empty slice is a filler, which keeps a rank in step."""


@dataclass(frozen=True)
class Layout:
    flat: bool = False
    """The rows lie end to end. Otherwise each is padded to the longest."""
    multiple: int = 1
    """A flat slice, or else each row, is padded to a multiple of this."""

    def lengths(self, first: ArrayLike, second: ArrayLike) -> NDArray[np.int64]:
        """As the token budget counts rows. A pair counts once: flat with its mean length, padded with the longer."""
        longer = np.maximum(np.maximum(first, second), 2).astype(np.int64)
        if self.flat:
            return np.where(np.equal(second, 0), longer, np.maximum((np.add(first, second) + 1) // 2, 2))
        return -(-longer // self.multiple) * self.multiple

    def lengths_of(self, rows: list[Row]) -> list[int]:
        sides = [len(row.first) for row in rows], [len(row.second or ()) for row in rows]
        return list(self.lengths(*sides).tolist())

    def tokens(self, lengths: list[int]) -> int:
        """In a slice of rows of these lengths."""
        return padded_length(sum(lengths), self.multiple) if self.flat else len(lengths) * max(lengths, default=0)

    def shape(self, rows: list[Row], recomputes: bool | None = None) -> SliceShape:
        lengths = self.lengths_of(rows)
        length, tokens = max(*lengths, *(row.length for row in rows)), self.tokens(lengths)
        flat_tokens = None if tokens == len(rows) * length else tokens
        return SliceShape(rows=len(rows), length=length, flat_tokens=flat_tokens, recomputes=recomputes)


@dataclass(frozen=True)
class SliceLimits:
    rows: int
    tokens: int
    time: TimeCost = field(default_factory=TimeCost)
    layout: Layout = field(default_factory=Layout)
    recompute_above: float = math.inf
    """A slice of more tokens than this recomputes its activations."""


def slice_limits(settings: Settings, activity: Activity | Stage, time: TimeCost, layout: Layout) -> SliceLimits:
    def whole(tokens: int) -> int:
        """A flat slice of so many tokens is still within them once it is padded."""
        return tokens - tokens % layout.multiple if layout.flat else tokens

    budget = eval_token_budget(settings) if activity is Activity.EVAL else settings.token_budget
    if activity is Stage.SCORING:
        budget = min(settings.scoring_budget or budget, budget)
    recomputes = activity is Activity.TRAIN and settings.activation_checkpointing
    above = whole(settings.recompute_above or 0) if recomputes else math.inf
    return SliceLimits(settings.micro_batch_size, max(whole(budget), 1), time, layout, above)
