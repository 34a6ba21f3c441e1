"""The models that score answers and are not trained: reward models, and the reference where it takes a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Model, Spec
from tuneguard_trainer.compat.models import layers
from tuneguard_trainer.compat.sharding import without_zero_init
from tuneguard_trainer.data.chat.marks import Conversation
from tuneguard_trainer.data.chat.template import Template
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.models.base import CAUSAL_LM, SEQ_CLS, BaseModel, ModelKind, find_model
from tuneguard_trainer.models.flat_rows import without_adapter
from tuneguard_trainer.models.loading import empty_model, read_as_named
from tuneguard_trainer.rollout.answers import Answer
from tuneguard_trainer.runtime.ranks import Ranks
from tuneguard_trainer.runtime.user_warnings import warn


class RewardModel:
    def __init__(self, entry: str, spec: Spec, inputs: Path, revision: str | None) -> None:
        """Reads no weights."""
        self.entry = entry
        with self.as_subject():
            named = Model.model_construct(name=entry, trust_remote_code=spec.model.trust_remote_code)
            self.base = base = find_model(named, inputs, revision)
            if not (base.adapter_task == SEQ_CLS.task if base.adapter else base.config.num_labels == 1):
                raise BadInput("model.name is no reward model, which gives a text one score. method: reward trains one")
            self._tokenizer = base.load_tokenizer(None, None)
        base.config.num_labels = 1
        self._template = Template(self._tokenizer, spec.training.args.get("chat_template_kwargs"))
        self.padding = self._tokenizer.pad_token_id
        # A decoder's head reads the last token before the padding.
        base.config.pad_token_id = base.config.get_text_config().pad_token_id = self.padding

    @contextmanager
    def as_subject(self) -> Iterator[None]:
        """The code that finds and loads a model speaks of model.name."""
        try:
            yield
        except BadInput as error:
            raise BadInput(str(error).replace("model.name", f"rewards: {self.entry}")) from error

    def row(self, answer: Answer) -> Row:
        """As in TRL, the tokenizer adds no token of its own."""
        prompt = answer.record["prompt"]
        if isinstance(prompt, str):
            text = prompt + answer.completion
        elif self._tokenizer.chat_template:
            text = self._template.apply(Conversation(prompt + answer.completion))
        else:
            raise BadInput(f"rewards: {self.entry} has no chat template, and the prompts are conversations")
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] or [self.padding]
        return self.within_context(Tokens(ids, ids))

    def within_context(self, tokens: Tokens) -> Row:
        if (context := self.base.context) and len(tokens) > context and not self.base.can_exceed_context:
            warn(f"{self.entry} has {context:,} positions, so it scores only the end of a longer prompt and answer.")
            tokens = tokens.window(len(tokens) - context, context, keep_ends=True)
        return Row(tokens)


def find_reward_models(spec: Spec, inputs: Path, revisions: dict[str, str] | None = None) -> dict[str, RewardModel]:
    """`revisions` pins those from the Hub, by name."""
    named = [each for each in spec.named_rewards if each.function is None]
    for each in named:
        if each.is_file:
            raise BadInput(f"rewards: {each} is a file. Name its function, as in {each}:correct")
    return {each.location: RewardModel(each.location, spec, inputs, (revisions or {}).get(each.name)) for each in named}


def copies_reference(spec: Spec, base: BaseModel) -> bool:
    """With a new adapter, the reference is the model with that adapter switched off."""
    has_new_adapter = spec.lora and not base.adapter and (spec.lora.args or {}).get("bias") in (None, "none")
    return bool(spec.rewards and spec.training.args.get("beta") and not has_new_adapter)


def count_parameters(reward_models: dict[str, RewardModel]) -> int:
    with torch.device("meta"), without_zero_init():
        return sum(empty_model(each.base, SEQ_CLS).num_parameters() for each in reward_models.values())


def load_frozen(spec: Spec, base: BaseModel, kind: ModelKind, dtype: torch.dtype, ranks: Ranks) -> Any:
    """The reference is quantized as the model in training is."""
    with without_zero_init():
        return read_as_named(spec, base, kind, dtype, ranks if kind is CAUSAL_LM else None).eval().requires_grad_(False)


def place(model: PreTrainedModel, spec: Spec, ranks: Ranks) -> None:
    """Sharded over all ranks if the model in training is, but always by FSDP: ZeRO expects one model in a process."""
    if not spec.shards_weights or getattr(model, "is_quantized", False):
        model.to(ranks.device)
        return
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    for module in (*layers(without_adapter(model)), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
