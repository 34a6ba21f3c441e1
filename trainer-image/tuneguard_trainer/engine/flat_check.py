"""Tests whether the loaded model keeps rows apart when they lie end to end, and whether it ignores padding."""

from contextlib import nullcontext

import torch
from transformers import Trainer

from tuneguard_trainer.compat.sharding import forget_failed_pass
from tuneguard_trainer.models.export_check import distance
from tuneguard_trainer.models.flat_rows import laid_flat, without_adapter
from tuneguard_trainer.models.strategies import reshard

_ROW, _OTHER_ROW, _LAST_ROW = ([3 + (step * n) % 61 for n in range(1, 9)] for step in (5, 11, 17))
# Another row before it must leave a row's states as they are. Its place in the slice may change their rounding.
_LEAK, _SHIFT, _HALF_SHIFT = 1e-5, 1e-3, 0.1


def why_flat_fails(trainer: Trainer, dtype: torch.dtype) -> str | None:
    """Every rank calls this. `dtype` is the one that the model computes in."""
    trainer.model_wrapped.eval()
    alone = _last_states(trainer, [_LAST_ROW])
    try:
        after_one, after_other = (_last_states(trainer, [each, _LAST_ROW]) for each in (_ROW, _OTHER_ROW))
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        forget_failed_pass(trainer.model)
        return f"the model fails on rows that lie end to end ({type(error).__name__}: {error!s:.120})"
    finally:
        reshard(trainer.model)
    if not distance(after_one, after_other) <= _LEAK:
        return "without padding, the model lets a row see the one before"
    if not distance(after_one, alone, dtype) <= (_SHIFT if dtype is torch.float32 else _HALF_SHIFT):
        return "without padding, what the model makes of a row depends on the row's place in the slice"
    return None


def sees_padding(trainer: Trainer) -> bool:
    """On the left of a row. Every rank calls this."""
    trainer.model_wrapped.eval()
    after_one, after_other = (_last_states(trainer, [each + _LAST_ROW], len(each)) for each in (_ROW, _OTHER_ROW))
    reshard(trainer.model)
    is_exact = trainer.args.mixed_precision == "no" and trainer.model.dtype is torch.float32
    return distance(after_one, after_other) > (_SHIFT if is_exact else _HALF_SHIFT)


@torch.no_grad()
def _last_states(trainer: Trainer, rows: list[list[int]], padding: int = 0) -> torch.Tensor:
    """The last row's final hidden states. Several rows are laid flat, and a single one takes the model's own path."""
    plain, states = without_adapter(trainer.model), []
    ids = torch.tensor(rows, device=trainer.args.device)
    mask = torch.ones_like(ids)
    mask[:, :padding] = 0
    head = {} if plain.get_output_embeddings() is None else {"labels": ids, "fused_lm_head": True}
    with (
        plain.base_model.register_forward_hook(lambda _, __, output: states.append(output[0])),
        laid_flat(trainer.model) if len(rows) > 1 else nullcontext(),
    ):
        trainer.model_wrapped(input_ids=ids, attention_mask=mask, use_cache=False, **head)
    return torch.cat(states)[0, -len(_LAST_ROW) :].float() if states else torch.tensor([[torch.nan]])
