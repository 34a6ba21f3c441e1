"""Cuts a collated micro-batch by rows. The padding stays, so each row meets the model as it would have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuneguard.api.records import SliceShape


def _height(value: Any) -> int | None:
    if torch.is_tensor(value):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any
    paired: bool = False
    """Its sequences are all the chosen answers and then all the rejected ones, so a row is two of them."""

    @property
    def _tensors(self) -> list[torch.Tensor]:
        values = self.inputs.values() if isinstance(self.inputs, Mapping) else ()
        return [value for value in values if torch.is_tensor(value) and value.ndim]

    @property
    def rows(self) -> int:
        heights = [len(tensor) for tensor in self._tensors] or [1]
        return max(max(heights) // 2 if self.paired else min(heights), 1)

    @property
    def tokens(self) -> int:
        if not isinstance(self.inputs, Mapping):
            return 0
        mask, ids = self.inputs.get("attention_mask"), self.inputs.get("input_ids")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            return int(mask.count_nonzero())
        return ids.numel() if isinstance(ids, torch.Tensor) else 0

    @property
    def padded_tokens(self) -> int:
        ids = self.inputs.get("input_ids") if isinstance(self.inputs, Mapping) else None
        return max(ids.numel() if isinstance(ids, torch.Tensor) else 0, self.tokens)

    @property
    def labels(self) -> torch.Tensor | None:
        labels = self.inputs.get("labels")
        return labels if isinstance(labels, torch.Tensor) and labels.ndim and not self.paired else None

    def shape(self, rows: int) -> SliceShape:
        return SliceShape(rows=rows, length=max([1, *(each.shape[1] for each in self._tensors if each.ndim > 1)]))

    def uncut_because(self) -> str | None:
        if not self._tensors:
            return "its batches are not mappings of names to tensors"
        if self.rows == 1 and "position_ids" in self.inputs and "attention_mask" not in self.inputs:
            return "its collator joins a micro-batch's rows into one sequence"
        heights = (None, self.rows, 2 * self.rows if self.paired else self.rows)
        for name, value in self.inputs.items():
            if isinstance(value, Mapping) or _height(value) not in heights:
                return f"the input {name!r:.80} does not have one entry for each row"
        return None

    def take(self, positions: Sequence[int]) -> dict[str, Any]:
        rows = self.rows

        def part(value: Any) -> Any:
            if (height := _height(value)) is None:
                return value
            chosen = [start + position for start in range(0, height, rows) for position in positions]
            return value[chosen] if torch.is_tensor(value) else [value[index] for index in chosen]

        return {name: part(value) for name, value in self.inputs.items()}


def cut(rows: int, most: int) -> list[range]:
    return [range(start, min(start + most, rows)) for start in range(0, rows, most)]
