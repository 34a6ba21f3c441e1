"""A job's training and evaluation rows."""

import json
from pathlib import Path

from tuneguard.api.base import BadInput
from tuneguard.api.dataset import Columns, Dataset, Ingredient
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.checkpoints.store import RULES, Origin
from tuneguard_trainer.data.encoder import Encoder
from tuneguard_trainer.data.mixing import divide
from tuneguard_trainer.data.prompts import Prompts
from tuneguard_trainer.data.rows import Data, Prepared, Rows, prepare
from tuneguard_trainer.data.sources import Source
from tuneguard_trainer.runtime.errors import as_bad_input
from tuneguard_trainer.runtime.faults import Faults
from tuneguard_trainer.runtime.user_warnings import warn

# These kept a job's tokens under their own version. Some rows get other tokens now.
_EARLIER_RELEASES = ("0.2.0", "0.1.0")


def load_data(
    recipe: Recipe, inputs: Path, cache: Path, length: int, job_uid: str = "", begun: Origin | None = None
) -> Data:
    """Tokenizes the rows that are not in `cache`. `begun` is that of the checkpoint that the job resumes from."""
    dataset, given = recipe.spec.dataset, recipe.spec.training.args
    for name in ("assistant_only_loss", "completion_only_loss"):
        if not isinstance(given.get(name), bool | None):
            raise BadInput(f"training.args.{name} must be true or false, not {given[name]!r:.60}")

    def prepared(field: str, source: Ingredient, max_rows: int | None) -> Prepared:
        encoding, encoder = _encoding(field, source, dataset), _encoder(recipe, source.columns or dataset.columns)
        deciding: list[object] = [recipe.base.tokenizer_fingerprint, recipe.spec.method, encoder.columns, given]
        deciding += filter(None, [encoding, max_rows])
        key, *earlier = (
            json.dumps([*deciding, last], sort_keys=True) for last in (encoder.stop_tokens, *_EARLIER_RELEASES)
        )
        begun_with = [*earlier * (begun.rules < RULES), key] if begun else []
        files = Source(field, source.train, inputs, encoding, max_rows)
        return prepare(files, encoder, key, cache, job_uid, begun_with)

    faults, train, held_out = Faults(), [], []
    for field, each in dataset.ingredients.items():
        with faults.noted():
            rows = prepared(field, each, dataset.max_rows)
            trained, rest = divide(field, rows, each.weight, dataset.eval_fraction, recipe.data_seed)
            train.append(trained)
            held_out += [rest] if dataset.eval_fraction else []
    with faults.noted():
        if dataset.eval:
            held_out.append(prepared("dataset.eval", Ingredient.model_construct(train=dataset.eval), None))
    faults.refuse()
    return open_data(recipe, train, held_out, length)


def _encoding(field: str, source: Ingredient, dataset: Dataset) -> str | None:
    encoding, section = source.encoding or dataset.encoding, field.rpartition(".")[0] if source.encoding else "dataset"
    with as_bad_input(f"{section}.encoding must name one of Python's codecs, such as cp1250", LookupError, ValueError):
        "a".encode(encoding or "utf-8")
    return encoding


def _encoder(recipe: Recipe, columns: Columns | None) -> Encoder:
    base, given = recipe.base, recipe.spec.training.args
    return recipe.method.encoder(
        recipe.tokenizer,
        vocabulary=base.vocabulary,
        columns=columns.to_dict() if columns else {},
        encoder_decoder=base.config.is_encoder_decoder,
        completion_only=given.get("completion_only_loss") is not False,
        assistant_only=given.get("assistant_only_loss"),
        stop_tokens=base.stop_tokens(recipe.tokenizer),
        template_options=recipe.args.get("chat_template_kwargs", {}),
    )


def open_data(recipe: Recipe, trained: list[Prepared], evaluated: list[Prepared], length: int) -> Data:
    base, encoder, tokenizer = recipe.base, recipe.method.encoder, recipe.tokenizer
    if recipe.spec.training.max_length is None:
        length = min(length, base.context or length)
    encodes = encoder.needs_last_token or base.config.is_encoder_decoder
    closed = encodes and tokenizer("a")["input_ids"][-1] in tokenizer.all_special_ids

    def opened(parts: list[Prepared]) -> Rows:
        return Prompts(parts, length, recipe.spec) if recipe.spec.longest_answer else Rows(parts, length, closed)

    train, held_out = opened(trained), opened(evaluated) if evaluated else None
    if held_out is not None and not len(held_out):
        raise BadInput("dataset.evalFraction leaves no row to evaluate on")
    classes = recipe.method.classes(recipe.spec, train, held_out)
    if recipe.spec.training.args.get("assistant_only_loss") and not train.conversational:
        warn("training.args.assistant_only_loss has no effect: no row is a conversation.")

    longest = min(max(rows.lengths.max() for rows in (train, held_out) if rows), length)
    if base.context and longest > base.context and not base.can_exceed_context:
        raise BadInput(
            f"The model has {base.context:,} positions and the longest row has {longest:,} tokens. "
            f"Set training.maxLength to {base.context} or less"
        )
    return Data(train, held_out, classes)
