"""Checks `training.args`. An option takes effect or is refused, and one that can do no harm gets a warning."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from enum import Enum
from types import NoneType
from typing import Any, get_args

from torch.utils.checkpoint import checkpoint

from tuneguard.api.spelling import did_you_mean
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.builder.trainer import FOLLOWING_A_METRIC
from tuneguard_trainer.checks.optimization import optimization_faults
from tuneguard_trainer.runtime.user_warnings import warn

_WITHOUT_EFFECT = {
    ("dataloader_", "dataset_num_proc", "remove_unused_columns", "label_names", "length_column_name"): (
        "Tuneguard reads and batches the rows itself"
    ),
    ("hub_",): "export.push uploads the model",
    ("packing_strategy",): "rows are not packed",
    ("ref_model_",): "the reference model never changes",
    ("do_eval", "do_predict"): "a job evaluates when it has dataset.eval",
    ("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "include_for_metrics"): (
        "an evaluation keeps no predictions"
    ),
    ("ddp_backend", "ddp_timeout", "local_rank"): "Tuneguard connects the ranks",
}
_FOR_EVALUATION = ("eval_steps", "eval_delay", "metric_for_best_model", "greater_is_better")


def option_faults(recipe: Recipe) -> Iterator[str]:
    yield from recipe.misspelt_args()
    spec, fields, args = recipe.spec, recipe.options, recipe.args
    wrong = {
        name: fault
        for name, value in args.items()
        if (fault := _wrong_value(value, fields[name].type) or _wrong_choice(value, _choices(fields[name])))
    }
    yield from (f"training.args.{name} {fault}" for name, fault in wrong.items())
    args = {name: value for name, value in args.items() if name not in wrong}
    yield from _evaluation_faults(recipe, args)
    args |= {name: _from_json(value) for name, value in args.items() if name.endswith("_kwargs")}
    yield from optimization_faults(args, recipe.learning_rate)
    yield from _checkpointing_faults(args)
    if (flat := spec.training.args.get("padding_free")) is not None and (fault := _wrong_value(flat, bool)):
        yield f"training.args.padding_free {fault}"
    newer, older = (spec.training.args.get(name) for name in ("activation_checkpointing", "gradient_checkpointing"))
    if older is not None and (fault := _wrong_value(older, bool)):
        yield f"training.args.gradient_checkpointing {fault}"
    elif None not in (newer, older) and newer != older:
        warn(
            "training.args.gradient_checkpointing has no effect: activation_checkpointing, its newer name, is set too."
        )

    for name, value in spec.training.args.items():
        reason = next((why for names, why in _WITHOUT_EFFECT.items() if name.startswith(names)), None)
        if name in _FOR_EVALUATION and not recipe.evaluates:
            reason = "the job does not evaluate"
        own = recipe.method.unused_args.items()
        reason = next((why for key, why in own if name == key or (key[-1] == "_" and name.startswith(key))), reason)
        is_set = name in args and value != fields[name].default
        if reason and is_set and (name, value) != ("do_eval", spec.dataset.has_held_out):
            warn(f"training.args.{name} has no effect: {reason}.")
        elif value is None and name in fields and isinstance(default := fields[name].default, str | int | float):
            warn(f"training.args.{name} is null, which stands for its default: {default}.")


def _wrong_value(value: Any, annotation: Any) -> str | None:
    """The configs take any value: "false" counts as true, and a wrong name fails when it is first used."""
    kinds = set(get_args(annotation) or [annotation]) - {NoneType}
    if choices := next((each for each in kinds if isinstance(each, type) and issubclass(each, Enum)), None):
        return _wrong_choice(value, [each.value for each in choices]) if kinds <= {choices, str} else None
    if kinds == {bool} and value not in (True, False, "true", "True"):
        return f"must be true or false, not {value!r:.60}"
    if kinds <= {int, float} and not isinstance(value, int | float):
        return f"must be a number, not {value!r:.60}"
    return None


def _choices(option: dataclasses.Field[Any]) -> list[str]:
    """The configs list them for a command line, or only in their help, and do not check them."""
    if option.name.startswith(("dataloader_", "ddp_backend")):
        return []
    listed = re.search(r"Possible values are: (`.*?`)[^`]*?\. ", option.metadata.get("help", ""))
    if option.name in ("loss_type", "f_divergence_type") and listed and "choices" not in option.metadata:
        return re.findall(r"`'?(\w+)'?`", listed[1])
    return list(option.metadata.get("choices", ()))


def _wrong_choice(value: Any, names: list[str]) -> str | None:
    for each in value if isinstance(value, list) else [value]:
        if names and each not in names:
            longer = [name for name in names if name.startswith(f"{each}_")]
            hint = "" if longer[1:] else did_you_mean(str(each), names)
            return f"cannot be {each!r:.60}{hint or '. Choose one of ' + ', '.join(longer or names)}"
    return None


def _from_json(value: Any) -> Any:
    """The config reads such text too, and reports it if it is broken."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None


def _checkpointing_faults(args: dict[str, Any]) -> Iterator[str]:
    """torch would hand an unknown key to each layer."""
    own = inspect.signature(checkpoint).parameters.values()
    known = ["every_n_layers", "offload", "preserve_rng_state", *(it.name for it in own if it.kind is it.KEYWORD_ONLY)]
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        for key in args[name] if isinstance(args.get(name), dict) else ():
            if key not in known:
                yield f"training.args.{name} has no key {key!r:.60}{did_you_mean(key, known)}"


def _evaluation_faults(recipe: Recipe, args: dict[str, Any]) -> Iterator[str]:
    spec = recipe.spec
    metrics = ("loss", *recipe.method.metrics, *(f"rewards/{each.name}/mean" for each in spec.named_rewards))
    if not spec.dataset.has_held_out:
        for name in ("eval_strategy", "eval_on_start"):
            if args.get(name) not in (None, False, "no"):
                yield f"training.args.{name} needs dataset.eval or dataset.evalFraction"
    elif not recipe.evaluates and not args.get("eval_on_start"):
        field = "eval" if spec.dataset.eval else "evalFraction"
        warn(f"dataset.{field} is not used, since training.args.eval_strategy is no.")
    if (schedule := args.get("lr_scheduler_type")) in FOLLOWING_A_METRIC and not recipe.evaluates:
        yield f"training.args.lr_scheduler_type: {schedule} follows evaluations, so it needs dataset.eval"
    if (metric := args.get("metric_for_best_model")) and recipe.evaluates:
        if (name := str(metric).removeprefix("eval_")) not in metrics:
            known = did_you_mean(name, metrics) or f". It has {', '.join(metrics)}"
            yield f"training.args.metric_for_best_model: an evaluation of {spec.method} has no {name!r:.60}{known}"
        elif spec.training.keep_best is None:
            warn(
                f"The checkpoint with the best {name} is kept, but the exported model is that of the last step. "
                "training.keepBest exports the best."
            )
    if (spec.training.keep_best or spec.training.patience) and not recipe.evaluates:
        yield "training.keepBest and training.patience follow evaluations, so training.args.eval_strategy cannot be no"
