"""Loads the model that a job trains: in the right types, quantized or not, with its adapter and its head."""

import logging
import os
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig, set_seed
from transformers.initialization import no_init_weights
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from tuneguard.api.spec import Lora, Model, Spec
from tuneguard.api.status import Settings
from tuneguard_trainer import hub_kernels
from tuneguard_trainer.errors import blaming
from tuneguard_trainer.methods.table import Recipe
from tuneguard_trainer.model import BaseModel
from tuneguard_trainer.ranks import Ranks

log = logging.getLogger("tuneguard")


def compute_dtype(model: Model, settings: Settings, ranks: Ranks) -> torch.dtype:
    if settings.bf16:
        return torch.bfloat16
    if model.dtype != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[model.dtype]
    return torch.bfloat16 if ranks.on_gpu and ranks.has_bf16 else torch.float32


def read_weights(base: BaseModel, recipe: Recipe, dtype: torch.dtype, **options: Any) -> Any:
    kinds = (OSError, ValueError, ImportError, SafetensorError)
    with blaming(f"model.name: cannot load the weights of {base.source}", *kinds):
        return recipe.auto_class.from_pretrained(
            base.source,
            config=base.config,
            dtype=dtype,
            ignore_mismatched_sizes=recipe.task == "SEQ_CLS",  # a head for other classes is replaced
            use_kernels=hub_kernels.asked_for(os.environ),
            **base.hub_options,
            **options,
        )


def loaded_dtype(spec: Spec, compute: torch.dtype) -> torch.dtype:
    # In a full fine-tune the loaded weights are the master copy. DeepSpeed and peft make their own.
    is_master = spec.model.master_weights and spec.lora is None and spec.distributed.strategy != "deepspeed"
    return torch.float32 if is_master else compute


def load_model(spec: Spec, base: BaseModel, recipe: Recipe, compute: torch.dtype, ranks: Ranks, seed: int) -> Any:
    dtype, attention = loaded_dtype(spec, compute), spec.model.attn_implementation
    merging = base.adapter is not None and spec.lora is None

    set_seed(seed)
    if spec.distributed.strategy == "fsdp" and not ranks.is_leader:
        # The leader sends each rank its shards. Memory that is never written is never resident.
        with no_init_weights():
            model = recipe.auto_class.from_config(
                base.config, dtype=dtype, attn_implementation=attention, trust_remote_code=base.trust_remote_code
            )
        model.tie_weights()
        if hub_kernels.asked_for(os.environ):  # as reading the weights does
            model.set_use_kernels(True)
        report = {}
    else:
        options = {"attn_implementation": attention, "output_loading_info": True} | _quantized(spec, compute, ranks)
        model, report = read_weights(base, recipe, dtype, **options)
    missing = ranks.on_leader(lambda: sorted(report["missing_keys"]))
    if spec.distributed.strategy == "fsdp":
        _take_leaders_types(model, ranks)
        _share_embedding_module(model)

    set_seed(seed)  # as TRL does, just before it adds an adapter
    upcast = spec.model.master_weights and spec.zero_stage != 3
    with blaming("lora", ValueError, OSError):
        if base.adapter is not None:
            log.info("Starting from the adapter %s, whose own rank and modules hold", spec.model.name)
            model = PeftModel.from_pretrained(
                model,
                base.adapter.source,
                revision=base.adapter.commit,
                is_trainable=True,
                autocast_adapter_dtype=upcast,
            )
            return model.merge_and_unload().requires_grad_() if merging else model
        if spec.lora is None:
            return model
        return get_peft_model(
            model, lora_config(spec.lora, base, recipe, model, missing), autocast_adapter_dtype=upcast
        )


def lora_config(lora: Lora, base: BaseModel, recipe: Recipe, model: Any, missing: list[str]) -> Any:
    return LoraConfig(
        task_type=recipe.task,
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules,
        modules_to_save=_new_modules(model, missing) if recipe.task == "SEQ_CLS" else None,
        revision=base.commit,
    )


def _share_embedding_module(model: Any) -> None:
    """T5's encoder and decoder each wrap the one embedding in a module of their own. FSDP wants a single owner."""
    owner = model.get_input_embeddings()
    for name, module in list(model.named_modules()):
        if module is not owner and type(module) is type(owner) and module.weight is owner.weight:
            model.set_submodule(name, owner)


def _take_leaders_types(model: Any, ranks: Ranks) -> None:
    """Reading the weights keeps some of them in float32, and building from the config does not."""
    tensors = model.state_dict(keep_vars=True)
    types = ranks.on_leader(lambda: {name: tensor.dtype for name, tensor in tensors.items()})
    for name, dtype in types.items():
        tensors[name].data = tensors[name].data.to(dtype)


def _new_modules(model: Any, missing: list[str]) -> list[str]:
    """The head, and what else the checkpoint lacks, such as BERT's pooler. The adapter must train and keep them."""
    heads = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    return heads + sorted({key.rpartition(".")[0] for key in missing if key.partition(".")[0] not in heads})


def _quantized(spec: Spec, compute: torch.dtype, ranks: Ranks) -> dict[str, Any]:
    if spec.model.quantization is None:
        return {}
    return {"quantization_config": quantization_config(spec, compute), "device_map": {"": ranks.device}}


def quantization_config(spec: Spec, compute: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=spec.model.quantization == "4bit",
        load_in_8bit=spec.model.quantization == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
        llm_int8_skip_modules=["lm_head", "score", "classifier", "classification_head"],
    )


def keep_master_weights(spec: Spec, model: Any) -> None:
    """TRL casts the adapter of a quantized model to bfloat16, and peft leaves a new head in the base's type."""
    if spec.model.master_weights and spec.distributed.strategy != "deepspeed":
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()


def stop_at_end_of_turn(model: Any, tokenizer: Any) -> None:
    """A base model that learns to converse must also stop at the template's end of turn. TRL sees only tokens here."""
    end = get_chat_template_end_of_turn_token_id(tokenizer)
    known = model.generation_config.eos_token_id
    ends = [known] if isinstance(known, int) else list(known or [])
    if end is not None and end not in ends:
        model.generation_config.eos_token_id = [*ends, end]
