"""Loads the model that a job trains: in the right types, quantized or not, with its adapter and its head."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig, PreTrainedModel, set_seed
from transformers.initialization import no_init_weights

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Model, Spec
from tuneguard.api.status import Settings
from tuneguard_trainer.compat.models import keep_trainable
from tuneguard_trainer.models.adapters import adapter_config, merged, with_new_adapter
from tuneguard_trainer.models.base import SEQ_CLS, BaseModel, ModelKind
from tuneguard_trainer.models.generation import keep_saveable
from tuneguard_trainer.models.quantized_shards import quantizing_on, require_sharding_of_bytes, share_scales
from tuneguard_trainer.models.vocabulary import make_room, start_from_pieces
from tuneguard_trainer.runtime import hub_kernels
from tuneguard_trainer.runtime.errors import as_bad_input
from tuneguard_trainer.runtime.ranks import Ranks

log = logging.getLogger("tuneguard")


def compute_dtype(model: Model, settings: Settings, ranks: Ranks) -> torch.dtype:
    if settings.bf16:
        return torch.bfloat16
    if model.dtype != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[model.dtype]
    return torch.bfloat16 if ranks.on_gpu and ranks.has_bf16 else torch.float32


def read_weights(base: BaseModel, kind: ModelKind, dtype: torch.dtype, **options: Any) -> Any:
    errors = (OSError, ValueError, ImportError, SafetensorError)
    with as_bad_input(f"model.name: cannot load the weights of {base.source}", *errors):
        found = kind.auto_class.from_pretrained(
            base.source,
            config=base.config,
            dtype=dtype,
            ignore_mismatched_sizes=kind is SEQ_CLS,  # a head for other classes is replaced
            use_kernels=hub_kernels.asked_for(os.environ),
            **base.hub_options,
            **options,
        )
    model = found[0] if options.get("output_loading_info") else found
    keep_trainable(model)
    make_room(model, base.vocabulary)
    start_from_pieces(model, base.added_tokens)
    return found


def empty_model(base: BaseModel, kind: ModelKind, **options: object) -> PreTrainedModel:
    """Built from the config alone. Its weights are never written."""
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with no_init_weights():
        model = kind.auto_class.from_config(config, trust_remote_code=base.trust_remote_code, **options)
        model.tie_weights()
        make_room(model, base.vocabulary)
    model.tie_weights()
    return model


def loaded_dtype(spec: Spec, compute: torch.dtype) -> torch.dtype:
    # In a full fine-tune the loaded weights are the master copy. DeepSpeed and peft make their own.
    is_master = spec.model.master_weights and spec.lora is None and spec.distributed.strategy != "deepspeed"
    return torch.float32 if is_master else compute


def load_model(
    spec: Spec, base: BaseModel, kind: ModelKind, compute: torch.dtype, ranks: Ranks, seed: int, strict: bool = True
) -> Any:
    """Without `strict`, the model is built as 0.2.0 built it, so that a checkpoint of that release fits."""
    dtype, attention = loaded_dtype(spec, compute), spec.model.attn_implementation

    if spec.shards_quantized:
        require_sharding_of_bytes()
    set_seed(seed)
    if spec.distributed.strategy == "fsdp" and not ranks.is_leader:
        # The leader sends each rank its shards. Memory that is never written is never resident.
        model = empty_model(base, kind, dtype=dtype, attn_implementation=attention)
        if hub_kernels.asked_for(os.environ):  # as reading the weights does
            model.set_use_kernels(True)
        report = {}
    else:
        with _quantized(spec, compute, ranks) as options:
            model, report = read_weights(
                base, kind, dtype, attn_implementation=attention, output_loading_info=True, **options
            )
    missing = ranks.on_leader(lambda: sorted(report["missing_keys"]))
    if spec.shards_quantized:
        share_scales(model, ranks)
    if spec.distributed.strategy == "fsdp":
        _take_leaders_types(model, ranks)
        _share_embedding_module(model)

    set_seed(seed)  # as TRL does, just before it adds an adapter
    upcast = spec.model.master_weights and spec.zero_stage != 3
    keep_saveable(model)
    if base.adapter is None:
        return with_new_adapter(model, spec.lora, base, kind, missing, upcast, strict) if spec.lora else model
    log.info("Starting from the adapter %s", spec.model.name)
    with as_bad_input("lora", ValueError, OSError):
        model = PeftModel.from_pretrained(
            model,
            base.adapter.source,
            revision=base.adapter.revision,
            config=adapter_config(base, spec.lora if strict else None),
            is_trainable=True,
            autocast_adapter_dtype=upcast,
        )
        return model if spec.lora else merged(model, untie=strict).requires_grad_()


def read_with_adapter(
    spec: Spec, base: BaseModel, kind: ModelKind, dtype: torch.dtype, folder: Path, ranks: Ranks | None = None
) -> Any:
    """A fresh base model with the adapter in `folder`: in host memory, or with `ranks` as it was trained."""
    with _quantized(spec, dtype, ranks) as options:
        return PeftModel.from_pretrained(read_weights(base, kind, dtype, **options), folder, torch_device="cpu")


def read_as_named(spec: Spec, base: BaseModel, kind: ModelKind, dtype: torch.dtype, ranks: Ranks | None) -> Any:
    """With the adapter that it is named by, if any. With `ranks`, it is quantized as the spec asks."""
    attention = spec.model.attn_implementation if kind is not SEQ_CLS else None
    with _quantized(spec, dtype, ranks) as options:
        model, report = read_weights(
            base, kind, dtype, attn_implementation=attention, output_loading_info=True, **options
        )
    if base.adapter:
        with as_bad_input(f"model.name: cannot load {base.adapter.source}", ValueError, OSError):
            return PeftModel.from_pretrained(
                model, base.adapter.source, revision=base.adapter.revision, torch_device="cpu"
            )
    if kind is SEQ_CLS and (missing := sorted(report["missing_keys"])):
        raise BadInput(f"model.name has no weights for {missing[0]}, so its scores would be random")
    return model


def _share_embedding_module(model: PreTrainedModel) -> None:
    """T5's encoder and decoder each wrap the one embedding in a module of their own. FSDP wants a single owner."""
    owner = model.get_input_embeddings()
    for name, module in list(model.named_modules()):
        if module is not owner and type(module) is type(owner) and module.weight is owner.weight:
            model.set_submodule(name, owner)


def _take_leaders_types(model: PreTrainedModel, ranks: Ranks) -> None:
    """Reading the weights keeps some of them in float32, and building from the config does not."""
    tensors = model.state_dict(keep_vars=True)
    types = ranks.on_leader(lambda: {name: tensor.dtype for name, tensor in tensors.items()})
    for name, dtype in types.items():
        tensors[name].data = tensors[name].data.to(dtype)


@contextmanager
def _quantized(spec: Spec, compute: torch.dtype, ranks: Ranks | None) -> Iterator[dict[str, Any]]:
    """The options with which to read the weights within the block."""
    if spec.model.quantization is None or ranks is None:
        yield {}
        return
    place = "cpu" if spec.shards_quantized else ranks.device
    with quantizing_on(ranks.device) if spec.shards_quantized else nullcontext():
        yield {"quantization_config": quantization_config(spec, compute), "device_map": {"": place}}


def quantization_config(spec: Spec, compute: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=spec.model.quantization == "4bit",
        load_in_8bit=spec.model.quantization == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
        llm_int8_skip_modules=["lm_head", "score", "classifier", "classification_head"],
    )


def keep_master_weights(spec: Spec, model: PreTrainedModel) -> None:
    """TRL casts the adapter of a quantized model to bfloat16, and peft leaves a new head in the base's type."""
    if spec.model.master_weights and spec.distributed.strategy != "deepspeed":
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
