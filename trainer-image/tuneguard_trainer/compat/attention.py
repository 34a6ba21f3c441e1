"""How a transformers model chooses its attention function, and makes the mask that goes with it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Function = Callable[..., Any]


def attention_of(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def takes_any_attention(model: PreTrainedModel) -> bool:
    """Some that do lack the flag, so a look at the model's module counts too."""
    modules = map(inspect.getmodule, type(model).__mro__)  # FSDP and a model's own code derive classes
    own = (each for each in modules if each and each.__name__.startswith("transformers.models."))
    return bool(model._supports_attention_backend) or any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in own)


@cache
def wrap_attention(wrapper: Callable[[str, Function], Function]) -> None:
    """For good, since a checkpointed layer looks its function up again in the backward pass.

    To register a new name instead would lose each model's own eager function, and fail its tests for the old name.
    """
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda name, default: wrapper(name, look_up(name, default))


@contextmanager
def wrapping_masks(name: str, wrapper: Callable[[Function], Function]) -> Iterator[None]:
    ALL_MASK_ATTENTION_FUNCTIONS[name] = wrapper(ALL_MASK_ATTENTION_FUNCTIONS[name])
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS[name]
