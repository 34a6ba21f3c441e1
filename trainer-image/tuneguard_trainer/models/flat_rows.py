"""Lays a padded batch's rows end to end on their way into the model, and pads what comes out of it again.

What comes out is one figure for each token, so that padding costs next to nothing, and TRL's losses stay as they are.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedConfig, PreTrainedModel

from tuneguard_trainer.compat.attention import attention_of, takes_any_attention
from tuneguard_trainer.data.tokens import IGNORED
from tuneguard_trainer.models.row_attention import DENSE, attending_by_row

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def without_adapter(model: Any) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def cannot_be_flat(model: Any) -> str | None:
    """What a test on short rows would not show, or would die of."""
    plain = without_adapter(model)
    if not takes_any_attention(plain):
        return "the model's attention cannot be told where a row ends"
    if plain.get_output_embeddings() is None and not hasattr(plain, "score"):
        return "the model's head does not score each token"
    if getattr(plain.config.get_text_config(), "attn_temperature_tuning", False):
        return "the model's attention is scaled by a token's place in the slice"
    return None


def rescales_positions_above(config: PreTrainedConfig) -> int | None:
    """LongRoPE and dynamic RoPE change for all of a batch once any row is longer than this."""
    config = config.get_text_config()
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None


def has_only_attention(model: Any) -> bool:
    """A recurrent or a convolutional layer keeps rows apart only with some kernels."""
    kinds = getattr(without_adapter(model).config.get_text_config(), "layer_types", None)
    return set(kinds or ()) <= _ATTENTION_LAYERS


@contextmanager
def laid_flat(model: Any, multiple: int = 1) -> Iterator[None]:
    """For a language model that is called with TRL's fused head, or a decoder whose head scores a row's last token."""
    plain = without_adapter(model)
    with ExitStack() as hooks:
        flat = _Flattener(attention_of(plain), multiple, hooks.enter_context(ExitStack()))
        is_scorer = plain.get_output_embeddings() is None
        entry, last = (plain.base_model, plain.score) if is_scorer else (model, model)
        hooks.enter_context(entry.register_forward_pre_hook(flat.flatten, with_kwargs=True))
        hooks.enter_context(last.register_forward_hook(flat.pad_scores if is_scorer else flat.pad_log_probs))
        yield


class _Flattener:
    def __init__(self, attention: str, multiple: int, forward_pass: ExitStack) -> None:
        self._attention, self._multiple, self._forward_pass = attention, multiple, forward_pass

    def flatten(self, _: object, args: tuple[Any, ...], inputs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        inputs = inputs | dict(zip(["input_ids"], args, strict=False))
        self._real = real = inputs["attention_mask"].bool()
        lengths = real.sum(dim=1).tolist()
        self._tokens = sum(lengths)
        extra = -self._tokens % self._multiple  # one more row, of padding
        lengths += [extra] * bool(extra)
        positions = torch.cat([(real.cumsum(dim=1) - 1)[real], torch.arange(extra, device=real.device)])[None]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=real.device)
        inputs |= {
            "input_ids": pad(inputs["input_ids"][real], (0, extra))[None],
            "attention_mask": None,
            "position_ids": positions,
            "use_cache": False,
            # Flash attention, and the kernels of recurrent layers, find the rows by these.
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": max(lengths),
            "max_length_k": max(lengths),
            "seq_idx": (positions == 0).cumsum(dim=1, dtype=torch.int32) - 1,
        }
        if inputs.get("labels") is not None:  # a row's first token does not follow from the row before
            labels = pad(inputs["labels"][real], (0, extra), value=IGNORED)[None]
            inputs["labels"] = labels.masked_fill(positions == 0, IGNORED)
        if self._attention in DENSE:
            # With a mask, transformers does not look for the rows itself. A router's loss skips the zeros.
            inputs["attention_mask"] = pad(torch.ones_like(positions[:, : self._tokens]), (0, extra))
            self._forward_pass.enter_context(attending_by_row(self._attention, lengths, bounds))
        return (), inputs

    def pad_scores(self, _: object, __: object, scores: torch.Tensor) -> torch.Tensor:
        self._forward_pass.close()
        return self._padded(scores[..., 0])[..., None]

    def pad_log_probs(self, _: object, __: object, output: Any) -> Any:
        """Each of these figures is about the token that comes next, so a row has one fewer than it has tokens."""
        self._forward_pass.close()
        for name, figures in list(output.items()):
            if figures.ndim == 2:
                output[name] = self._padded(pad(figures, (1, 0)))[:, 1:]
        return output

    def _padded(self, figures: torch.Tensor) -> torch.Tensor:
        return figures.new_zeros(self._real.shape).masked_scatter(self._real, figures[0, : self._tokens])
