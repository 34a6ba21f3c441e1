"""Rows that are only prompts. The model adds the answers, and a row's other columns go to the reward functions."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuneguard.api.base import BadInput
from tuneguard.api.spec import DEFAULT_MAX_LENGTH, Spec
from tuneguard_trainer.data.chat.marks import Conversation, unmarked
from tuneguard_trainer.data.chat.template import notes_of
from tuneguard_trainer.data.columns import PROMPTS, Columns
from tuneguard_trainer.data.encoder import Draft, Encoder, untrained_input
from tuneguard_trainer.data.records import Cell, Record, text_of, usual
from tuneguard_trainer.data.rows import Data, Prepared, Rows
from tuneguard_trainer.data.shapes import Shaped, Shaper
from tuneguard_trainer.data.tokenizing import Passage
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.runtime.user_warnings import warn

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_SPELLS_A_VALUE = re.compile(r"(?i)\s*([-+]?[\d.]+|true|false|\[.*\]|\{.*\})\s*")
_OF_A_PROMPT = (*PROMPTS, "system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_NOT_SHOWN = "have the column {!r}, which the reward functions get and the model is not shown"
_AS_TEXT = "have a value in the column {!r} that reaches the reward functions as text"


class PromptShaper(Shaper):
    needs = "a prompt, an instruction, messages or text"

    def recognize(self, row: Columns) -> Shaped | None:
        name, prompt = self.prompt(row) or ("text", text_of(row, "text") if "text" in row else None)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise BadInput("the prompt ends with an answer of the assistant. Move that to a column of its own")
        return None if prompt is None else (name, {"prompt": prompt})

    def shape(self, written: Record) -> tuple[str, Record, list[str]]:
        """No column is unused, since a reward function may read any."""
        name, record, unused = super().shape(written)
        others = {}
        notes = [_NOT_SHOWN.format(key) for key in _OF_A_PROMPT if any(f"column {key!r}" in each for each in unused)]
        for key, value in written.items():
            if key in _ARGUMENTS and key not in self.columns.values():
                raise BadInput(f"the column {key!r} has the name of an argument that reward functions get. Rename it")
            if usual(key) in _MEDIA and value:
                raise BadInput(f"the row has the column {key!r}, and the model is shown only text")
            if usual(key) != "prompt" and key not in _ARGUMENTS and not (isinstance(value, Cell) and not value):
                others[key.strip()] = value
                notes += [_AS_TEXT.format(key)] * _becomes_text(value)
        return name, record | {"columns": others}, notes


def _becomes_text(value: object) -> bool:
    """As a table's number does, or a date of Parquet's."""
    if isinstance(value, Cell):
        return bool(_SPELLS_A_VALUE.fullmatch(value))
    if isinstance(value, list | dict):
        return any(map(_becomes_text, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str | int | float | None)


class PromptEncoder(Encoder):
    """A row's label is the row as the reward functions get it, in JSON."""

    shaper_class, sequence_names = PromptShaper, ("prompt",)

    def draft(self, record: Record) -> Draft:
        passage = untrained_input(record, "prompt") if isinstance(record["prompt"], str) else self._asking(record)
        return Draft([passage], json.dumps({"prompt": record["prompt"], **record["columns"]}, default=str))

    def _asking(self, record: Record) -> Passage:
        template = self.template_for(record)
        fitted = template.fit(Conversation(record["prompt"], record.get("tools")))
        text = template.apply(Conversation(unmarked(fitted.chat.messages), unmarked(fitted.chat.tools)), prompting=True)
        lost = sorted({f"have {piece.kind} that the chat template leaves out" for piece in fitted.lost})
        return Passage(text, templated=True, spans=[], notes=notes_of(fitted.style) + lost)


def answer_limit(asked: int, max_length: int, longest_prompt: int) -> int:
    """The same for every prompt. Those may take up to half of `max_length`, and beyond that they are cut instead."""
    return min(asked, max_length - min(longest_prompt, max_length // 2, DEFAULT_MAX_LENGTH))


class Prompts(Rows):
    """`take` gives the prompts alone. Every length counts the longest answer too, since memory must hold that."""

    def __init__(self, parts: Sequence[Prepared], max_length: int, spec: Spec) -> None:
        self._asked = spec.longest_answer
        super().__init__(parts, max_length)
        whole = super().column("length")
        self.copies, self.answer_limit = (
            spec.group_size,
            answer_limit(self._asked, max_length, int(whole.max(initial=0))),
        )
        self._room = max_length - self.answer_limit
        self.prompt_lengths = np.minimum(whole, self._room)
        within = f"A prompt with its answer may have {max_length:,} tokens (training.maxLength), so"
        if self.answer_limit < self._asked:
            warn(f"{within} answers end after {self.answer_limit:,} tokens. max_completion_length is {self._asked:,}.")
        if cut := int((whole > self._room).sum()):
            warn(f"{within} {cut:,} of the {len(whole):,} prompts keep only their last {self._room:,} tokens.")

    def column(self, name: str) -> Any:
        return super().column(name) + self._asked if name == "length" else super().column(name)

    @property
    def cut_lengths(self) -> list[NDArray[np.int32]]:
        return [self.prompt_lengths + self.answer_limit, np.zeros_like(self.prompt_lengths)]

    @property
    def answer_lengths(self) -> Any:
        return np.full_like(self.prompt_lengths, self.answer_limit)

    def cut(self, row: Row) -> Row:
        """A prompt keeps its first token too, which many models need."""
        return replace(row, first=row.first.window(max(len(row.first) - self._room, 0), self._room, keep_ends=True))

    def at_their_longest(self, numbers: list[int]) -> list[Row]:
        def answered(prompt: Tokens) -> Row:
            answer = prompt.input_ids[-1:] * self.answer_limit
            return Row(Tokens(prompt.input_ids + answer, prompt.labels + answer))

        return [answered(row.first) for row in self.take(numbers)]

    @cached_property
    def column_names(self) -> list[str]:
        """Of any row, so that a reward function gets the same arguments in every step."""
        labels = (label for chunk in self.dataset.data.column("class").chunks for label in chunk.to_pylist())
        return list(dict.fromkeys(name for label in labels for name in json.loads(label) if name != "prompt"))


def columns_of(data: Data) -> list[str]:
    return [name for each in (data.train, data.eval) if isinstance(each, Prompts) for name in each.column_names]
