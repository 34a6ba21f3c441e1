"""Tiny models of many families, and their gradients with and without padding."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import transformers
from trl.trainer.utils import add_fused_lm_head

from tuneguard_trainer.engine.flat_check import why_flat_fails
from tuneguard_trainer.models.flat_rows import cannot_be_flat, laid_flat

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_WINDOW = {"sliding_window": 12}  # longer than the rows of the job's own test, and shorter than some here
_OWN = {
    "mistral": _WINDOW,
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": _WINDOW | _EXPERTS,
    "mixtral": _EXPERTS,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _LINEAR,
    "llama4_text": _EXPERTS | {"intermediate_size_mlp": 64},
}


def model_of(family, attention=None, auto_class=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = _SIZES | _OWN.get(family, {}) | options
    if family == "falcon":
        del sizes["head_dim"]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = auto_class.from_config(config, attn_implementation=attention).eval()
    if model.get_output_embeddings() is not None:
        add_fused_lm_head(model)
    return model


def why_padded(model, dtype=torch.float32):
    """As the job decides it."""
    trainer = SimpleNamespace(model=model, model_wrapped=model, args=SimpleNamespace(device=model.device))
    return cannot_be_flat(model) or why_flat_fails(trainer, dtype)


def outcome(model, lengths, flat, multiple=1):
    """What the model gives the loss, and the gradient of a weighted sum of that."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 128, mask.shape, generator=generator) * mask
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device), "use_cache": False}
    model.zero_grad()
    with laid_flat(model, multiple) if flat else nullcontext():
        if model.get_output_embeddings() is None:
            figures = model(**inputs).logits
        else:
            figures = model(
                **inputs, labels=ids.masked_fill(~mask, -100).to(model.device), fused_lm_head=True
            ).log_probs
    (figures * torch.rand(figures.shape, generator=generator).to(model.device)).sum().backward()
    return figures.detach(), torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


def gap(model, lengths=(30, 17, 9, 2), multiple=1):
    """Between flat and padded: the larger of the relative errors in the output and in the gradient."""
    pairs = zip(outcome(model, lengths, True, multiple), outcome(model, lengths, False), strict=True)
    return max(float((found.float() - expected.float()).norm() / expected.float().norm()) for found, expected in pairs)
