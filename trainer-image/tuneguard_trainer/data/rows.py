"""Rows as tokens, in files that every rank and every later attempt maps into memory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, concatenate_datasets
from numpy.typing import NDArray

from tuneguard_trainer.data.classes import Classes, in_order
from tuneguard_trainer.data.encoder import Encoder
from tuneguard_trainer.data.reading import read_into
from tuneguard_trainer.data.sources import Source
from tuneguard_trainer.data.token_cache import CacheEntry, TokenCache
from tuneguard_trainer.data.tokens import Row, Tokens, window_start
from tuneguard_trainer.runtime.user_warnings import warn

log = logging.getLogger("tuneguard")


class Prepared(NamedTuple):
    path: Path
    entry: CacheEntry
    chosen: NDArray[np.int64] | None = None
    """The numbers of the rows that are used, in their order. Default: each row once."""

    def open(self) -> Dataset:
        return Dataset.from_file(str(self.path))

    @property
    def fingerprint(self) -> str:
        choice = "" if self.chosen is None else ":" + hashlib.sha256(self.chosen.astype("<i8").tobytes()).hexdigest()
        return self.entry.fingerprint + choice


class Rows:
    """Whole rows are kept on disk. Length is enforced as they are read, whatever their source."""

    copies = 1
    """How many rows a step trains on for each of these."""

    def __init__(self, parts: Sequence[Prepared], max_length: int, keep_ends: bool = False) -> None:
        files = [each.open() for each in parts]
        self.parts, self.dataset = list(parts), concatenate_datasets(files)
        starts = np.cumsum([0, *map(len, files)])
        chosen = (
            np.arange(len(it)) if part.chosen is None else part.chosen for part, it in zip(parts, files, strict=True)
        )
        self._places = np.concatenate([start + numbers for start, numbers in zip(starts, chosen, strict=False)])
        self.fingerprint = "+".join(each.fingerprint for each in parts)
        self.conversational = any(each.entry.conversational for each in parts)
        self.shapes = dict(sum((Counter(each.entry.shapes) for each in parts), Counter[str]()))
        """Of all the rows that were read."""
        self.max_length, self._keep_ends = max_length, keep_ends
        self.lengths = np.maximum(self.column("length"), self.column("second_length"))

    def __len__(self) -> int:
        return len(self.lengths)

    def column(self, name: str) -> Any:
        return self.dataset.data.column(name).to_numpy()[self._places]

    @property
    def tokens(self) -> int:
        """In one pass over the rows, before any is cut."""
        return sum(int(self.column(name).sum(dtype=np.int64)) for name in ("length", "second_length"))

    @property
    def truncated_tokens(self) -> int:
        return self.tokens - sum(int(each.sum(dtype=np.int64)) for each in self.cut_lengths)

    @property
    def cut_lengths(self) -> list[NDArray[np.int32]]:
        """Of the rows' first sequences and of their second, as they are cut."""
        start = window_start(self.column("answer_start"), self.lengths, self.max_length, self._keep_ends)
        return [np.clip(self.column(name) - start, 0, self.max_length) for name in ("length", "second_length")]

    @property
    def answer_lengths(self) -> Any:
        """For each row as it is cut, the tokens from the first trained one on."""
        answer_start = self.column("answer_start")
        end = window_start(answer_start, self.lengths, self.max_length, self._keep_ends) + self.max_length
        wholes = self.column("length"), self.column("second_length")
        return sum(np.maximum(np.minimum(whole, end) - answer_start, 0) for whole in wholes)

    @property
    def labels(self) -> list[str]:
        """Each once, of all the rows that were read. So a class does not depend on which rows are held out."""
        return in_order(self.dataset.data.column("class").unique().drop_null().to_pylist())

    def take(self, numbers: list[int]) -> list[Row]:
        found = self.dataset[self._places[numbers].tolist()]
        columns = (found[name] for name in ("input_ids", "labels", "second_ids", "second_labels", "class"))
        return [
            self.cut(Row(Tokens(ids, labels), Tokens(second_ids, second_labels) if second_ids else None, label))
            for ids, labels, second_ids, second_labels, label in zip(*columns, strict=True)
        ]

    def cut(self, row: Row) -> Row:
        return row.truncated(self.max_length, self._keep_ends)

    def at_their_longest(self, numbers: list[int]) -> list[Row]:
        """As a step may train on them."""
        return self.take(numbers)


class Data(NamedTuple):
    train: Rows
    eval: Rows | None
    classes: Classes


def prepare(
    source: Source, encoder: Encoder, key: str, cache: Path, job_uid: str = "", begun_with: Sequence[str] = ()
) -> Prepared:
    """`key` stands for all that decides the tokens, apart from the source and the release.

    A job that has begun keeps its tokens through an upgrade. `begun_with` has the keys that they may be kept under.
    """
    identity = source.identity(job_uid)
    kept = (TokenCache(cache, each, identity).find(any_release=bool(begun_with)) for each in begun_with or [key])
    if entry := next(filter(None, kept), None):
        log.info("Reusing the tokens of %s", source)
        for warning in entry.warnings:
            warn(warning)
    else:
        entry = read_into(TokenCache(cache, key, identity), source, encoder)
    return Prepared(cache / entry.file, entry)
