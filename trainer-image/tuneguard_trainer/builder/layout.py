"""Decides whether a job's slices are flat or padded."""

import logging

import torch

from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.engine.flat_check import why_flat_fails
from tuneguard_trainer.engine.slicing.limits import Layout
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.flat_rows import cannot_be_flat, rescales_positions_above, without_adapter
from tuneguard_trainer.runtime.user_warnings import warn

log = logging.getLogger("tuneguard")

_NEEDS_PADDING = {
    "neftune_noise_alpha": "its noise shrinks with the length of the sequence",
    "label_smoothing_factor": "it needs every token's logits",
}


def flat_layout(recipe: Recipe) -> Layout:
    """TRL's own multiple serves cuDNN's attention, which a flat slice does not use. The user's counts."""
    asked = str(recipe.args.get("pad_to_multiple_of"))
    return Layout(flat=True, multiple=max(int(asked), 1) if asked.isdigit() else 1)


def wants_flat(recipe: Recipe) -> bool:
    """torch.compile would compile each new set of lengths."""
    asked = recipe.spec.training.args.get("padding_free")
    return recipe.method.flat and (not recipe.args.get("torch_compile") if asked is None else bool(asked))


def why_not_flat(recipe: Recipe, model: torch.nn.Module) -> str | None:
    """As far as is known without running the model."""
    for name, reason in _NEEDS_PADDING.items():
        if recipe.args.get(name) and name not in recipe.method.unused_args:
            return f"training.args.{name} is set, and {reason}"
    most = rescales_positions_above(without_adapter(model).config)
    if most and recipe.spec.max_length > most:
        return f"a row of over {most:,} tokens would change the model's RoPE for the shorter rows beside it"
    return cannot_be_flat(model)


def settle_layout(recipe: Recipe, trainer: SlicedTrainer, dtype: torch.dtype) -> None:
    """Every rank calls it, once the model is sharded and before any slice has run."""
    if not wants_flat(recipe):
        return
    own = why_not_flat(recipe, trainer.model) or why_flat_fails(trainer, dtype)
    if reason := next(filter(None, trainer.engine.context.ranks.gather(own)), None):
        warn(f"Slices are padded, which is slower: {reason}. training.args.padding_free: false silences this.")
    else:
        trainer.layout = flat_layout(recipe)
        log.info("The model keeps rows apart, so they lie end to end with no padding")
