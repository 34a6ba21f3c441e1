"""QLoRA under FSDP. The packed weights are sharded as bytes, and every rank holds all of their scales.

The usual way dresses those bytes up as bfloat16. Some of them then look like a NaN, which torch's CUDA code for
copying them would rewrite.
"""

from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import PreTrainedModel

from tuneguard.api.base import BadInput
from tuneguard_trainer.compat.models import quantize
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.runtime.ranks import Ranks


def require_sharding_of_bytes() -> None:
    if torch.__version__ < "2.13":
        raise BadInput(f"model.quantization with strategy: fsdp needs torch 2.13, and this is {torch.__version__}")


def quantizing_on(device: torch.device) -> AbstractContextManager[None]:
    """For a model that is read into host memory, since no one card may hold it. Each weight visits the device."""
    functional = import_module("bitsandbytes.functional")
    pack = functional.quantize_4bit

    def pack_there(weight: torch.Tensor, **options: Any) -> tuple[torch.Tensor, Any]:
        packed, scales = pack(weight.to(device), **options)
        scales.to("cpu")
        return packed.cpu(), scales

    return overriding(functional, quantize_4bit=pack_there)


def _layers(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, import_module("bitsandbytes.nn").Linear4bit)]


def _scales_of(layer: Any) -> dict[str, torch.Tensor]:
    return dict(layer.weight.quant_state.as_dict(packed=True))


def share_scales(model: PreTrainedModel, ranks: Ranks) -> None:
    """The leader has read the model. The others have an empty one, which gets the same layers here."""
    config = ranks.on_leader(lambda: model.config.quantization_config)
    if not ranks.is_leader:
        quantize(model, config, unwritten=True)
    for layer in _layers(model):
        weight, saved = layer.weight, ranks.on_leader(partial(_scales_of, layer))
        scales = import_module("bitsandbytes.functional").QuantState.from_dict(saved, torch.device("cpu"))
        weight.quant_state = layer.quant_state = scales
        weight.data, layer.quant_storage = weight.data.reshape(-1).view(torch.uint8).view(-1, 1), torch.uint8


def hand_over_bytes(model: torch.nn.Module, device: torch.device) -> None:
    """accelerate would leave bitsandbytes' own parameters whole. A layer adds its scales to what is gathered."""
    for layer in _layers(model):
        layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
        layer.quant_state.to(device)
