"""The data sets, as tokens. Every contender reads the same file of them, in the same order."""

import math
import random
from pathlib import Path

from tuneguard.api.spec import Spec
from tuneguard_trainer.builder.data import load_data
from tuneguard_trainer.builder.recipe import recipe_for
from tuneguard_trainer.data.tokens import IGNORED, Tokens
from tuneguard_trainer.models.base import find_model

SEED = 0
SHORT_SPREAD = 0.35
ONE_LONG_IN, LONG_FROM, LONG_TO = 50, 10, 20
ALPACA_MEAN, ALPACA_SHAPE = 190, 2
"""Of a gamma distribution of lengths that is close to Alpaca's."""


def long_tail(count: int, median: int, vocabulary: int) -> list[Tokens]:
    rng = random.Random(SEED)
    lengths = [rng.randint(LONG_FROM * median, LONG_TO * median) for _ in range(max(round(count / ONE_LONG_IN), 1))]
    lengths += [max(round(rng.lognormvariate(math.log(median), SHORT_SPREAD)), 2) for _ in range(count - len(lengths))]
    rng.shuffle(lengths)
    return made_up(lengths, vocabulary, prompt_share=0.5)


def a_quarter_long(count: int, short: int, vocabulary: int) -> list[Tokens]:
    rng = random.Random(SEED)
    lengths = [round(short * (LONG_FROM if row % 4 == 0 else 1) * rng.uniform(0.7, 1.3)) for row in range(count)]
    return made_up([max(each, 2) for each in lengths], vocabulary, prompt_share=0.5)


def like_alpaca(count: int, most: int, vocabulary: int) -> list[Tokens]:
    rng = random.Random(SEED)
    lengths = [round(rng.gammavariate(ALPACA_SHAPE, ALPACA_MEAN / ALPACA_SHAPE)) for _ in range(count)]
    return made_up([min(max(length, 16), most) for length in lengths], vocabulary, prompt_share=0.25)


def made_up(lengths: list[int], vocabulary: int, prompt_share: float) -> list[Tokens]:
    """Random tokens."""
    rng = random.Random(SEED)
    rows = ((rng.choices(range(3, vocabulary), k=length), int(length * prompt_share)) for length in lengths)
    return [Tokens(ids, [IGNORED] * prompt + ids[prompt:]) for ids, prompt in rows]


def sample_of(data: Path, count: int, max_length: int, model: Path, scratch: Path) -> list[Tokens]:
    """Rows at evenly spaced quantiles of length, so that even a few stand for the file. A short file repeats."""
    spec = Spec.model_validate({"model": {"name": str(model)}, "dataset": {"train": str(data.resolve())}})
    recipe = recipe_for(spec, find_model(spec.model, scratch, None))
    rows = load_data(recipe, scratch, scratch / "tokens", max_length).train
    by_length = rows.lengths.argsort(kind="stable")
    numbers = [int(by_length[(2 * index + 1) * len(rows) // (2 * count)]) for index in range(count)]
    random.Random(SEED).shuffle(numbers)
    return [row.first for row in rows.take(numbers)]
