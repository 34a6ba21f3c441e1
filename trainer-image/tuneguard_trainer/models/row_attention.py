"""Attention within each row of a flat slice. transformers would build one mask for the slice, which is quadratic in it.

The model is handed a `RowMasks` in place of that mask, and passes it on to its attention function.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from tuneguard_trainer.compat.attention import Function, wrap_attention, wrapping_masks

DENSE = ("sdpa", "eager")
"""The other implementations keep rows apart by themselves."""
# cuDNN would build a graph for each length.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # from torch 2.12
_MOST_HEAD_SIZE = 192
"""Beyond it, the flash kernel has a backward pass only on some cards."""


class RowMasks:
    """For each row, the mask that the model would make for it alone: with sdpa, None for a plain causal one."""

    def __init__(self, lengths: list[int], bounds: torch.Tensor, make: Function, **options: Any) -> None:
        self.lengths, self.bounds = lengths, bounds
        alone = options | {"attention_mask": None}
        self.by_length = {each: make(**alone | {"q_length": each, "kv_length": each}) for each in set(lengths)}


@contextmanager
def attending_by_row(attention: str, lengths: list[int], bounds: torch.Tensor) -> Iterator[None]:
    """The forward pass's own 2D mask is ignored. `bounds` has where each row starts, and where the last ends."""
    wrap_attention(_wrapper)
    with wrapping_masks(attention, lambda make: partial(RowMasks, lengths, bounds, make)):
        yield


def _wrapper(name: str, attend: Function) -> Function:
    def attention(*args: Any, **options: Any) -> Any:
        if any(isinstance(each, RowMasks) for each in (*args, options.get("attention_mask"))):
            return _by_row(name, attend, *args, **options)
        return attend(*args, **options)

    return attention if name in DENSE else attend


def _by_row(
    name: str, attend: Function, module: Any, query: Any, key: Any, value: Any, attention_mask: RowMasks, **options: Any
) -> Any:
    """The tensors are (batch, heads, tokens, head size), and the result is (batch, tokens, heads, head size)."""
    masks = attention_mask
    if name == "sdpa" and _is_plain_causal(module, masks, options) and has_kernel(query, value):
        return _in_one_kernel(query, key, value, masks, options.get("scaling")), None
    # The gradient of a split is one concatenation, where that of each indexed row would be as large as the slice.
    rows = zip(*(each.split(masks.lengths, dim=2) for each in (query, key, value)), masks.lengths, strict=True)
    with sdpa_kernel(_ANY_SHAPE) if query.is_cuda else nullcontext():
        outputs = [attend(module, *row, masks.by_length[length], **options)[0] for *row, length in rows]
    return torch.cat(outputs, dim=1), None


def _is_plain_causal(module: Any, masks: RowMasks, options: dict[str, Any]) -> bool:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    extras = [*masks.by_length.values(), options.get("position_bias"), options.get("softcap")]
    return bool(causal) and not options.get("dropout") and all(each is None for each in extras)


def _dtype(query: torch.Tensor) -> torch.dtype:
    device = query.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype


def has_kernel(query: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch's variable-length flash kernel takes these."""
    size = query.shape[-1]
    return (
        query.is_cuda
        and _dtype(query) in (torch.bfloat16, torch.float16)
        and size == value.shape[-1] <= _MOST_HEAD_SIZE
        and size % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _in_one_kernel(query: Any, key: Any, value: Any, masks: RowMasks, scale: float | None) -> Any:
    dtype, longest = _dtype(query), max(masks.lengths)
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype).contiguous() for each in (query, key, value))
    sharing: dict[str, Any] = {"enable_gqa": True} if _SHARES_KEYS else {}
    if not sharing and (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    bounds = masks.bounds, masks.bounds, longest, longest
    return varlen.varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0), **sharing)[None]  # type: ignore[call-overload]
