"""The settings that a job starts with, and how far its trainer may move them."""

from tuneguard.api.allocator import chooses_segments, has_expandable_segments
from tuneguard.api.padding import GPU_PADDING, padded_length
from tuneguard.api.spec import Remedy, Spec
from tuneguard.api.status import Settings

_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def first_settings(spec: Spec) -> Settings:
    """The token budget is the most that the spec allows. Only the trainer knows how much of that fits."""
    offload = spec.distributed.offload or None
    if spec.is_script:
        return Settings(expandable_segments=has_expandable_segments(spec.plain_env), offload=offload)
    rows = min(spec.training.micro_batch_size or spec.rows_per_step, spec.rows_per_step)
    asked = (value for name in _CHECKPOINTING if (value := spec.training.args.get(name)) is not None)
    return Settings(
        micro_batch_size=rows,
        token_budget=most_tokens(spec, rows),
        offload=offload,
        max_length=spec.max_length,
        expandable_segments=has_expandable_segments(spec.plain_env) or expands_by_default(spec),
        activation_checkpointing=bool(next(asked, True)),
    )


def most_tokens(spec: Spec, rows: int) -> int:
    """The highest token budget that the spec allows, for slices of at most so many rows."""
    length = padded_length(spec.max_length, GPU_PADDING if spec.gpu_request else 1)
    return spec.training.token_budget or rows * length


def expands_by_default(spec: Spec) -> bool:
    """Slices of ever new sizes fragment fixed segments. A script may share tensors, and a part of a card may refuse."""
    is_free = spec.recovery.allows(Remedy.EXPANDABLE_SEGMENTS) and not chooses_segments(spec.plain_env)
    return is_free and spec.gpus > 0 and not spec.is_script


def chooses_recomputation(spec: Spec) -> bool:
    """Whether the trainer decides it for each slice. Only the remedy could take back a choice that was too bold."""
    args = spec.training.args
    is_set = any(args.get(f"{name}{ending}") is not None for name in _CHECKPOINTING for ending in ("", "_kwargs"))
    may_switch = spec.recovery.allows(Remedy.ACTIVATION_CHECKPOINTING) and not args.get("torch_compile")
    return may_switch and not is_set and not spec.is_script
