"""Turns records into tokens, and says which of them are trained on."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import ClassVar

from transformers import PreTrainedTokenizerBase

from tuneguard.api.base import BadInput
from tuneguard_trainer.data.chat.template import Template
from tuneguard_trainer.data.chat.turns import Span, Written, write
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.columns import TOKEN_COLUMNS
from tuneguard_trainer.data.records import Record
from tuneguard_trainer.data.shapes import Shaper
from tuneguard_trainer.data.tokenizing import Passage, tokenize
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens


@dataclass(frozen=True)
class Draft:
    passages: list[Passage]
    label: str | None = None

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self.passages for note in each.notes))

    @property
    def size(self) -> int:
        return sum(len(each.ids or each.text) for each in self.passages)


@dataclass(frozen=True)
class Encoder:
    """For language modelling. A method with other rows overrides the class's attributes and `draft`."""

    shaper_class: ClassVar[type[Shaper]] = Shaper
    sequence_names: ClassVar[tuple[str, ...]] = ("text",)
    whole_answers: ClassVar[bool] = False
    """The loss takes an answer as one stretch."""
    needs_last_token: ClassVar[bool] = False
    """The model looks for the token with which the tokenizer closes a text, so a row that is cut keeps it."""

    tokenizer: PreTrainedTokenizerBase
    vocabulary: int
    columns: dict[str, str] = field(default_factory=dict)
    """The file's own column for each usual name."""
    encoder_decoder: bool = False
    completion_only: bool = True
    assistant_only: bool | None = None
    """None trains only the assistant's turns wherever the answer has others among them."""
    stop_tokens: tuple[str, ...] = ()
    """Those at which the model's generation config stops."""
    template_options: Record = field(default_factory=dict)
    """The job's chat_template_kwargs. A row's own come first."""

    @cached_property
    def shaper(self) -> Shaper:
        return self.shaper_class(self.columns, bool(self.tokenizer.chat_template), self.encoder_decoder)

    @cached_property
    def _templates(self) -> Callable[[str], Template]:
        """By a row's chat_template_kwargs, as JSON."""
        return lru_cache(64)(lambda options: Template(self.tokenizer, json.loads(options), self.stop_tokens))

    def template_for(self, record: Record) -> Template:
        if not self.tokenizer.chat_template:
            raise BadInput("the row is a conversation, and the model's tokenizer has no chat template")
        return self._templates(json.dumps(self.template_options | record.get("chat_template_kwargs", {}), default=str))

    def draft(self, record: Record) -> Draft:
        """Takes a record from the shaper. Whatever is wrong with it is found here, before it joins a batch."""
        if "input_ids" in record:
            return Draft([self._token_ids(record)])
        if "prompt" in record:
            return Draft([self.answer(record, "completion")])
        if "messages" in record:
            return Draft([self._chat(record, record["messages"], 0, self.assistant_only is not False)])
        return Draft([Passage(self._ended(record["text"]))])

    def encode(self, drafts: list[Draft]) -> list[Row]:
        passages = [each for draft in drafts for whole in draft.passages for each in (whole, whole.prompt) if each]
        tokenize(self.tokenizer, passages)
        return [self.row([each.tokens for each in draft.passages], draft.label) for draft in drafts]

    def row(self, sequences: list[Tokens], label: str | None) -> Row:
        return Row(sequences[0], sequences[1] if len(sequences) > 1 else None, label)

    @classmethod
    def made_up_row(cls, text: Tokens, answer: Tokens, classes: Classes) -> Row:
        """For `plan`. The answer is the text's end, and stands apart only for a model that has a decoder for it."""
        return Row(text)

    def fault_in(self, row: Row) -> str | None:
        if not all(row.sequences):
            return "the tokenizer makes no token of the text"
        if (token := max(max(each.input_ids) for each in row.sequences)) >= self.vocabulary:
            return f"the row has the token {too_large(self.tokenizer, token, self.vocabulary)}"
        return None

    def _token_ids(self, record: Record) -> Passage:
        beside = {name: _integers(record, name) for name in TOKEN_COLUMNS if record.get(name) is not None}
        if not (ids := beside.pop("input_ids", None)):
            raise BadInput("input_ids is empty")
        for name, values in beside.items():
            if len(values) != len(ids):
                raise BadInput(f"{name} has {len(values)} entries, and input_ids has {len(ids)}")
        labels = beside.pop("labels", ids)
        for token in (*ids, *(label for label in labels if label != IGNORED)):
            if not 0 <= token < self.vocabulary:
                raise BadInput(f"the token id {token} is not in the model's vocabulary of {self.vocabulary:,}")
        real = [index for index, bit in enumerate(beside.pop("attention_mask", [1] * len(ids))) if bit]
        if not real:
            raise BadInput("attention_mask hides every token")
        if not self.completion_only:
            beside.pop("completion_mask", None)
        labels = _masked(labels, *beside.values())
        return Passage(ids=[ids[index] for index in real], labels=[labels[index] for index in real])

    def answer(self, record: Record, key: str) -> Passage:
        prompt, answer = record["prompt"], record[key]
        if isinstance(prompt, str):
            return Passage(prompt + self._ended(answer), prompt=Passage(prompt) if self.completion_only else None)
        mixed = any(each["role"] != "assistant" for each in answer)
        assistant_only = mixed if self.assistant_only is None else self.assistant_only
        return self._chat(record, prompt + answer, len(prompt) * self.completion_only, assistant_only)

    def _chat(self, record: Record, messages: list[Record], first: int, assistant_only: bool) -> Passage:
        """Only the messages from `first` on are trained on."""
        written = write(self.template_for(record), messages, record.get("tools"))
        spans, notes = self._spans(written, messages, first, assistant_only), written.notes
        if self.whole_answers and any(each.get("weight") == 0 for each in messages[first:]):
            notes = [*notes, "mark a turn of an answer as not for training, but the method takes each answer whole"]
        return Passage(written.text, True, spans, notes=notes)

    def _spans(self, written: Written, messages: list[Record], first: int, assistant_only: bool) -> list[Span]:
        turns = [(span, messages[index].get("weight") != 0) for index, span in written.turns if index >= first]
        if first and not turns:
            raise BadInput("the answer has no message of the assistant")
        if self.whole_answers:
            return [(turns[0][0][0], turns[-1][0][1])]
        if assistant_only:
            return [span for span, trained in turns if trained]
        start, end = (turns[0][0][0], turns[-1][0][1]) if first else (0, len(written.text))
        edges = [start, *(edge for span, trained in turns if not trained for edge in span), end]
        return [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]

    @cached_property
    def _end(self) -> str:
        return self.tokenizer.eos_token or ""

    def _ended(self, text: str) -> str:
        return text if text.endswith(self._end) else text + self._end


def untrained_input(record: Record, key: str) -> Passage:
    if not record[key]:
        raise BadInput(f"the {key} is empty")
    return Passage(record[key], spans=[])


def too_large(tokenizer: PreTrainedTokenizerBase, token: int, vocabulary: int) -> str:
    return (
        f"{tokenizer.convert_ids_to_tokens(token)!r} (id {token:,}), for which the model has no embedding: "
        f"the tokenizer has {len(tokenizer):,} tokens, and the model {vocabulary:,}. "
        "Save the model after resize_token_embeddings, or use its own tokenizer"
    )


def _masked(ids: list[int], *masks: list[int]) -> list[int]:
    return [token if all(bits) else IGNORED for token, *bits in zip(ids, *masks, strict=True)]


def _integers(record: Record, key: str) -> list[int]:
    values = record[key]
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise BadInput(f"{key} must be a list of integers")
    return values
