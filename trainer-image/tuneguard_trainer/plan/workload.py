"""The rows that a job will run: from its data where this machine can read it, else from `maxLength`."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tuneguard.api.base import BadInput
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.builder.data import load_data
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.prompts import answer_limit
from tuneguard_trainer.data.rows import Data, Rows
from tuneguard_trainer.data.sources import Source
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens

MOST_TOKENS = 2**25


@dataclass(frozen=True)
class Demand:
    rows: list[Row]
    follows_another: bool = False
    """An earlier slice of its step has left gradients in memory."""
    training: bool = True
    recomputes: bool | None = None
    """None unless the job chooses that for each slice."""


@dataclass(frozen=True)
class RowMaker:
    """Makes up rows that need as much memory as any of the job's."""

    recipe: Recipe
    length: int
    answer: int
    """The most tokens of one sequence that the loss scores."""
    classes: Classes

    def cut_to(self, length: int) -> "RowMaker":
        return replace(self, length=length, answer=min(self.answer, length))

    def stretched_to(self, length: int) -> "RowMaker":
        return replace(self, length=length, answer=math.ceil(self.answer * length / self.length))

    def rows(self, count: int) -> list[Row]:
        """One is a token short, since a padded slice then needs an attention mask."""
        if count * self.length > MOST_TOKENS:
            raise BadInput(
                f"A slice of {count:,} x {self.length:,} tokens is too large to plan, or to train. "
                "Lower training.microBatchSize or training.maxLength"
            )
        return [self._row(max(self.length - (index == 1), 2)) for index in range(count)]

    def _row(self, length: int) -> Row:
        text, answer = self._tokens(length, min(self.answer, length - 1)), self._tokens(self.answer, self.answer)
        return self.recipe.method.encoder.made_up_row(text, answer, self.classes)

    def _tokens(self, length: int, trained: int) -> Tokens:
        text = self.recipe.base.config.get_text_config()
        end, pad = getattr(text, "eos_token_id", None), getattr(text, "pad_token_id", None)
        word = min({1, 2, 3} - {pad, end if isinstance(end, int) else None})
        ids = [word] * (length - 1) + [end if isinstance(end, int) else word]  # a classifier may look for the end
        return Tokens(ids, [IGNORED] * (length - trained) + ids[length - trained :])


@dataclass(frozen=True)
class Workload:
    longest: RowMaker
    densest: RowMaker
    """As long as the longest row, and with as large a share of its tokens scored as any row has."""
    longest_held_out: RowMaker | None = None
    steps: int | None = None
    data: Data | None = None
    notes: list[str] = field(default_factory=list)


def find_workload(recipe: Recipe, inputs: Path, cache: Path) -> Workload:
    """Also gives the model its head, whose size depends on the data."""
    for fault in recipe.misspelt_args():
        raise BadInput(fault)
    spec, base, settings = recipe.spec, recipe.base, first_settings(recipe.spec)
    length = settings.max_length if spec.training.max_length else min(settings.max_length, base.context or math.inf)
    answer = answer_limit(spec.longest_answer, int(length), int(length)) or int(length)
    assumed = RowMaker(recipe, int(length), answer, Classes(["0", "1"]))
    pad = getattr(base.config, "pad_token_id", 0) or 0
    obstacles = (_obstacle(name, each.train, inputs) for name, each in spec.dataset.ingredients.items())
    obstacle = next(filter(None, obstacles), None)
    if not obstacle and not base.has_tokenizer:
        obstacle = f"{base.source} has no tokenizer"
    if obstacle:
        if base.context and length > base.context and not base.can_exceed_context:
            raise BadInput(f"The model has {base.context:,} positions. Set training.maxLength to that or less")
        trained = "all of them trained on" if answer == length else f"{answer:,} of them in its answer"
        note = f"Every row is taken to have {length:,} tokens, {trained}. {obstacle}."
        recipe.configure_head(assumed.classes, pad)
        return Workload(assumed, assumed, steps=spec.training.max_steps, notes=[note])

    held_out = spec.dataset.eval if recipe.evaluates else None
    obstacle = held_out and _obstacle("dataset.eval", held_out, inputs)
    dataset = spec.dataset.model_copy(update={"eval": None if obstacle else held_out})
    data = load_data(
        replace(recipe, spec=spec.model_copy(update={"dataset": dataset})), inputs, cache, settings.max_length
    )
    recipe.configure_head(data.classes, pad)
    found = _of_data(recipe, data)
    if not obstacle:
        return found
    assumed = replace(assumed, classes=found.longest.classes)
    note = f"Every evaluation row is taken to have {length:,} tokens. {obstacle}."
    return replace(found, longest_held_out=assumed, notes=[note])


def _obstacle(name: str, location: str, inputs: Path) -> str | None:
    """Why the data is out of this machine's reach. Data that is in reach, and is wrong, is an error."""
    source = Source(name, location, inputs)
    try:
        files = source.files
    except Exception as error:  # each file system has errors of its own
        return str(error).rstrip(".")
    return None if source.remote or Path(files[0]).exists() else f"{name}: there is no file {files[0]}"


def _of_data(recipe: Recipe, data: Data) -> Workload:
    longest, densest = _longest(recipe, data.train, data.classes), densest_row(recipe, data)
    held_out = _longest(recipe, data.eval, data.classes) if data.eval and recipe.evaluates else None
    return Workload(longest, densest, held_out, recipe.schedule(len(data.train)).total_steps, data)


def densest_row(recipe: Recipe, data: Data) -> RowMaker:
    first, second = data.train.cut_lengths
    longer = np.maximum(np.maximum(first, second), 1)
    if recipe.base.config.is_encoder_decoder:
        share = (second / longer).max()
    else:
        share = (data.train.answer_lengths / np.maximum(first + second, 1)).max()
    length = max(int(longer.max()), 2)
    return RowMaker(recipe, length, min(max(math.ceil(share * length), 2), length), data.classes)


def _longest(recipe: Recipe, source: Rows, classes: Classes) -> RowMaker:
    first, second = source.column("length"), source.column("second_length")
    if recipe.base.config.is_encoder_decoder:
        length, answer = first.max(), second.max()
    else:
        length, answer = source.lengths.max(), math.ceil(source.answer_lengths.max() / (2 if second.any() else 1))
    length, answer = (int(np.clip(each, 2, source.max_length)) for each in (length, answer))
    return RowMaker(recipe, length, answer, classes)
