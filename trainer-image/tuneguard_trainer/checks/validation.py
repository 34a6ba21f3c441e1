"""What a job would train on, found without its weights."""

import itertools
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from tuneguard.api.base import BadInput, Record
from tuneguard.api.spec import Spec
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.builder.data import load_data
from tuneguard_trainer.builder.recipe import Recipe, recipe_for
from tuneguard_trainer.checks.job import examine, summary
from tuneguard_trainer.compat.fake_tensors import FakeTensors
from tuneguard_trainer.data.classes import REGRESSION, Classes
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.tokens import IGNORED, Tokens
from tuneguard_trainer.models.base import find_model
from tuneguard_trainer.models.weight_files import weight_files
from tuneguard_trainer.plan.weightless import weightless_trainer
from tuneguard_trainer.runtime.errors import as_bad_input
from tuneguard_trainer.runtime.user_warnings import listening, warn

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


class Stretch(Record):
    text: str
    tokens: int
    trained: bool


class Example(Record):
    sequences: dict[str, list[Stretch]]
    label: str | None


class Survey(Record):
    rows: int
    shape: str
    """That of most rows."""
    shapes: dict[str, int]
    tokens: int
    """In one pass, before any row is cut."""
    lengths: dict[str, int]
    max_length: int
    truncated_rows: int
    truncated_tokens: int
    classes: list[str] | None
    example: Example
    """The first row, as the trainer gets it."""
    eval: "Survey | None" = None
    # The rest is about the whole job, and so absent in `eval`.
    summary: str | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    warnings: list[str] | None = None


def survey(spec: Spec, inputs: Path, scratch: Path) -> Survey:
    warnings: list[str] = []
    with listening(warnings.append):
        found = _survey(spec, inputs, scratch)
    found.warnings = list(dict.fromkeys(warnings))
    return found


def _survey(spec: Spec, inputs: Path, scratch: Path) -> Survey:
    base = find_model(spec.model, inputs, None)
    recipe = recipe_for(spec, base)
    read_data = partial(load_data, recipe, inputs, scratch, first_settings(spec).max_length)
    data, model = examine(recipe, read_data, inputs, build_model=True, same_libraries=spec.image is None)
    _try_trainer(recipe, scratch / "trainer")
    if (name := spec.model.attn_implementation or "").startswith("flash_attention") and not find_spec("flash_attn"):
        warn(f"model.attnImplementation: {name} is not installed here. The job needs a GPU, and that or a Hub kernel.")
    if not base.revision and not weight_files(base).size:
        warn(f"The folder {base.source} has no weights here. The job needs them.")
    found = _of_rows(data.train, recipe, data.classes)
    found.eval = _of_rows(data.eval, recipe, data.classes) if data.eval else None
    if model is None:
        warn("The model's code could not be built here without its weights, so only the job can check it.")
    else:
        found.parameters = sum(each.numel() for each in model.parameters())
        found.trainable_parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
    found.steps = steps = recipe.schedule(len(data.train)).total_steps or 0
    found.learning_rate = recipe.learning_rate
    found.summary = summary(recipe, found.trainable_parameters, found.parameters, steps)
    return found


def _try_trainer(recipe: Recipe, folder: Path) -> None:
    """Builds it around a model without weights, so that the libraries' own checks run."""
    try:
        with FakeTensors():
            trainer = weightless_trainer(recipe, False, folder)
            with as_bad_input("training.args.optim", ValueError, ImportError):
                trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    except BadInput as error:
        if not (recipe.spec.image and isinstance(error.__cause__, ImportError)):
            raise
        warn(f"{error} The job's image must have it.")
    except Exception as error:  # a model's code may raise anything when its tensors have no memory
        warn(f"The trainer could not be tried without the model's weights ({type(error).__name__}: {error!s:.200}).")


def _of_rows(rows: Rows, recipe: Recipe, classes: Classes) -> Survey:
    (row,) = rows.take([0])
    names = recipe.method.encoder.sequence_names
    sequences = {name: _stretches(each, recipe.tokenizer) for name, each in zip(names, row.sequences, strict=True)}
    return Survey(
        rows=len(rows),
        shape=max(rows.shapes, key=rows.shapes.__getitem__),
        shapes=rows.shapes,
        tokens=rows.tokens,
        lengths={name: int(np.percentile(rows.lengths, q, method="inverted_cdf")) for name, q in _PERCENTILES.items()},
        max_length=rows.max_length,
        truncated_rows=int((rows.lengths > rows.max_length).sum()),
        truncated_tokens=rows.truncated_tokens,
        classes=classes.names if classes.names and classes.problem != REGRESSION else None,
        example=Example(sequences=sequences, label=row.label),
    )


def _stretches(tokens: Tokens, tokenizer: PreTrainedTokenizerBase) -> list[Stretch]:
    stretches, end, written = [], 0, 0
    for trained, labels in itertools.groupby(tokens.labels, lambda label: label != IGNORED):
        count = len(list(labels))
        end += count
        # Decoded alone, a stretch could lose the space that it starts with.
        text = tokenizer.decode(tokens.input_ids[:end], clean_up_tokenization_spaces=False)
        stretches.append(Stretch(text=text[written:], tokens=count, trained=trained))
        written = len(text)
    return stretches
