"""A generated answer, as the rewards see it and as a model takes it."""

import json
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from tuneguard.api.padding import padded_length
from tuneguard_trainer.data.messages import turn
from tuneguard_trainer.data.records import Record
from tuneguard_trainer.data.tokens import IGNORED, Row


@dataclass(frozen=True)
class Answer:
    record: Record
    """The prompt, and the other columns of its row."""
    prompt_ids: list[int]
    ids: list[int]
    completion: Any
    """Text, or a list of one message if the prompt is a conversation."""

    @classmethod
    def to(cls, prompt: Row, ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Self:
        record, text = json.loads(prompt.label or ""), tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(record["prompt"], str):
            return cls(record, prompt.first.input_ids, ids, text)
        can_parse = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
        message = (
            parse_response(tokenizer, ids, prefix=prompt.first.input_ids) if can_parse else turn("assistant", text)
        )
        return cls(record, prompt.first.input_ids, ids, [message])

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.ids)


def padded(rows: list[Row], multiple: int, device: torch.device | None = None) -> dict[str, Any]:
    """On the right, so that a token's position does not depend on the other rows."""
    width = padded_length(max(row.length for row in rows), multiple)

    def table(lists: list[list[int]], filling: int) -> torch.Tensor:
        return torch.tensor([each + [filling] * (width - len(each)) for each in lists], device=device)

    return {
        "input_ids": table([row.first.input_ids for row in rows], 0),
        "attention_mask": table([[1] * row.length for row in rows], 0),
        "labels": table([row.first.labels for row in rows], IGNORED),
    }
