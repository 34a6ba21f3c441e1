"""A spec, read together with its model and its method."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard.api.spelling import did_you_mean
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.models.base import CAUSAL_LM, BaseModel

DEFAULT_SEED = 42


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    base: BaseModel
    method: Method
    strict: bool = True
    """False for a job that an earlier release began. It keeps that release's reading of its settings."""
    reward_parameters: int = 0
    """Those of its reward models, for a plan."""

    @cached_property
    def options(self) -> dict[str, dataclasses.Field[object]]:
        """Those of the method's config."""
        return {each.name: each for each in dataclasses.fields(self.method.config) if each.init}

    @cached_property
    def args(self) -> dict[str, Any]:
        """training.args, less misspelt ones. A null stands for the default, since kubectl drops it."""
        # The first is an older name, whose value is in the settings. The second is Tuneguard's to carry out.
        known = self.options.keys() - {"gradient_checkpointing", "padding_free"}
        given = {name: value for name, value in self.spec.training.args.items() if name in known and value is not None}
        # YAML reads an unquoted `no` as false.
        return {name: "no" if value is False and name.endswith("_strategy") else value for name, value in given.items()}

    def misspelt_args(self) -> Iterator[str]:
        for name in self.spec.training.args:
            if name not in self.options and not (name == "padding_free" and self.method.flat):
                hint = did_you_mean(name, self.options)
                yield f"training.args.{name} is not an option of {self.method.config.__name__}{hint}"

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.base.load_tokenizer(self.args.get("eos_token"), self.args.get("pad_token"))

    @property
    def evaluates(self) -> bool:
        return self.spec.dataset.has_held_out and self.args.get("eval_strategy") != "no"

    @property
    def learning_rate(self) -> float:
        return float(self.spec.training.learning_rate or self.method.config.learning_rate)

    @property
    def data_seed(self) -> int:
        seed = self.args.get("data_seed", self.args.get("seed", DEFAULT_SEED))
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise BadInput(f"training.args: a seed is a whole number from 0 to {2**32 - 1}, not {seed!r}")
        return seed

    def schedule(self, rows: int) -> Schedule:
        spec, seed = self.spec, self.data_seed
        steps = spec.training.max_steps or math.ceil(spec.training.epochs * math.ceil(rows / spec.batch_size))
        return Schedule(rows, spec.batch_size, seed if spec.dataset.shuffle else None, steps, self.method.reshuffle)

    def configure_head(self, classes: Classes, pad_token_id: int | None) -> None:
        """A decoder's head reads the last token before the padding."""
        if self.method.head:
            self.base.config.update({**self.method.head(classes), "pad_token_id": pad_token_id})
            self.base.config.get_text_config().pad_token_id = pad_token_id


def method_named(name: str) -> Method:
    return cast(Method, import_module(f"tuneguard_trainer.methods.{name}").METHOD)


def recipe_for(spec: Spec, base: BaseModel, strict: bool = True, reward_parameters: int = 0) -> Recipe:
    """Also refuses what the spec alone does not show to be impossible."""
    if base.adapter is not None and spec.lora is None and spec.zero_stage == 3:
        raise BadInput(
            "model.name is an adapter, which ZeRO-3 cannot merge. Set lora to go on training it, or merge it first"
        )
    if spec.zero_stage == 3 and (spec.trains_single_embeddings or base.adapter_tokens):
        raise BadInput(
            "Under ZeRO-3, an adapter cannot train the embeddings of added tokens. Use fsdp, or zeroStage: 2"
        )
    stored = getattr(base.config, "quantization_config", None) or {}
    if stored.get("quant_method") == "bitsandbytes" and spec.model.quantization is None:
        raise BadInput(f"model.name: {base.source} is quantized with bitsandbytes. Set model.quantization, and lora")
    method, encoder_decoder = method_named(spec.method), base.config.is_encoder_decoder
    if method.for_causal_model and not encoder_decoder:
        method = method.for_causal_model
    if base.adapter is not None and (base.adapter_task or CAUSAL_LM.task) != method.kind.task:
        raise BadInput(
            f"model.name is an adapter for {base.adapter_task or 'no task'}, "
            f"and {spec.method} needs {method.kind.task}. Merge it into its base model first"
        )
    if encoder_decoder and method.kind is CAUSAL_LM:
        raise BadInput(
            f"model.name: {spec.model.name} is an encoder-decoder model, and {spec.method} needs a causal one. "
            "Use method: seq2seq"
        )
    method.check(spec, base)
    return Recipe(spec, base, method, strict, reward_parameters)
