"""The internals of transformers' generation, and of keeping a sharded model whole for it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel, Trainer
from trl.models import unwrap_model_for_generation

from tuneguard_trainer.compat.models import keeping_activations
from tuneguard_trainer.compat.overriding import overriding


def require_usable(model: Any, config: GenerationConfig) -> None:
    """transformers checks the options only once it generates, and refuses the 2 that Kubernetes makes of 2.0."""
    try:
        config.temperature, config.repetition_penalty = float(config.temperature), float(config.repetition_penalty)
        config.sequence_bias = config.sequence_bias and [[ids, float(bias)] for ids, bias in config.sequence_bias]
        named = [*(ids for ids, _ in config.sequence_bias or ()), *(config.bad_words_ids or ())]
        model._prepare_special_tokens(trial := copy.deepcopy(config), device="cpu")
        model._get_logits_processor(trial, input_ids_seq_length=1, device="cpu")
        if (token := max(map(max, named), default=0)) >= model.config.get_text_config().vocab_size:
            raise ValueError(f"the model has no token {token}")
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"training.args.generation_kwargs: {error}") from error


def drawing_with(model: PreTrainedModel, last: LogitsProcessor) -> Any:
    """Within the block, `generate` applies its temperature and filters as ever, and then takes what `last` puts first.

    It would call a processor that it is given before those, and draw for all rows from one stream of random numbers.
    """
    sample = type(model)._sample

    def drawing(
        self: Any, ids: torch.Tensor, logits_processor: list[Any], generation_config: GenerationConfig, **more: Any
    ) -> Any:
        greedy = copy.copy(generation_config)
        greedy.do_sample = False
        logits_processor.append(last)
        return sample(self, ids, logits_processor=logits_processor, generation_config=greedy, **more)

    return overriding(type(model), _sample=drawing)


@contextmanager
def kept_whole(trainer: Trainer) -> Iterator[None]:
    """Each sharded weight is gathered once within the block. Every rank must run the model in it."""
    with ExitStack() as patches:
        for module in trainer.model.modules():
            if isinstance(module, FSDPModule):
                state: Any = module._get_fsdp_state()
                groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # older torch has one
                for group in filter(None, groups):
                    patches.enter_context(overriding(group, post_forward_mesh_info=None))
        if trainer.is_deepspeed_enabled:
            patches.enter_context(keeping_activations(trainer.model))  # or TRL would switch that off and on
            patches.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator))
        yield
