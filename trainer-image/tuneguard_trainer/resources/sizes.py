"""The few figures of a model that its needs follow from."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from tuneguard.api.spec import Spec
from tuneguard_trainer.compat.sharding import whole_shape

FLOAT32 = 4
ADAM_STATES = 2


@dataclass(frozen=True)
class Sizes:
    """Counts are of elements in the whole model, however it is sharded or quantized. Widths are in bytes."""

    frozen: int
    trained: int
    compute: torch.dtype
    stored: torch.dtype
    """Of the weights in the files that the model is read from."""
    trained_width: int
    state_width: float
    """What the optimizer keeps for each trained element."""
    has_adapter: bool
    adapted: int = 0
    """The frozen elements that a merge rewrites."""
    largest_adapted: int = 0
    packed: int = 0
    """The frozen elements that take 4 bits each."""

    @property
    def frozen_bytes(self) -> int:
        return (self.frozen - self.packed) * self.compute.itemsize + self.packed // 2

    @property
    def base(self) -> int:
        return self.frozen + (0 if self.has_adapter else self.trained)

    @property
    def exported_bytes(self) -> int:
        """Before any merge."""
        return self.trained * self.trained_width if self.has_adapter else self.base * self.compute.itemsize

    @property
    def saved_weight_bytes(self) -> int:
        return self.trained * self.trained_width + (0 if self.has_adapter else self.frozen * self.compute.itemsize)

    @property
    def state_bytes(self) -> int:
        return int(self.trained * self.state_width)


def _elements(parameter: Any) -> int:
    packed = getattr(parameter, "quant_state", None)  # bitsandbytes keeps two 4-bit weights in each byte
    return math.prod(packed.shape if packed else whole_shape(parameter))


def _adapted(model: PreTrainedModel) -> list[int]:
    layers = {each.get_base_layer() for each in model.modules() if isinstance(each, BaseTunerLayer)}
    return [_elements(each) for layer in layers for each in layer.parameters(recurse=False)]


def sizes_of(
    model: PreTrainedModel, compute: torch.dtype, stored: torch.dtype, trained: torch.dtype, state_width: float
) -> Sizes:
    adapted = _adapted(model)
    return Sizes(
        frozen=sum(_elements(each) for each in model.parameters() if not each.requires_grad),
        trained=sum(_elements(each) for each in model.parameters() if each.requires_grad),
        compute=compute,
        stored=stored,
        trained_width=trained.itemsize,
        state_width=state_width,
        has_adapter=hasattr(model, "peft_config"),
        adapted=sum(adapted),
        largest_adapted=max(adapted, default=0),
        packed=sum(_elements(each) for each in model.parameters() if getattr(each, "quant_state", None)),
    )


def trained_dtype(spec: Spec, compute: torch.dtype) -> torch.dtype:
    """Of the weights that a built-in method's optimizer updates."""
    return torch.float32 if spec.model.master_weights else compute


def guessed_sizes(spec: Spec, file_bytes: int, compute: torch.dtype, stored: torch.dtype) -> Sizes:
    """For a model that is not loaded yet. An adapter is taken to weigh nothing, and the optimizer to be Adam."""
    elements, width = file_bytes // stored.itemsize, trained_dtype(spec, compute).itemsize
    frozen = elements if spec.lora else 0
    sizes = Sizes(frozen, elements - frozen, compute, stored, width, ADAM_STATES * width, bool(spec.lora), frozen)
    return replace(sizes, packed=frozen) if spec.model.quantization == "4bit" else sizes
