"""The options of TRL's GRPOConfig that a job cannot follow, and those that have nothing to act on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tuneguard.api.spec import Lora, Spec
from tuneguard.api.spelling import did_you_mean
from tuneguard_trainer.models.base import BaseModel

MEAN_OVER_TOKENS = ("dapo", "bnpo", "cispo", "vespo")
"""The other losses are means over the answers."""

_FRESH = "each step generates its own answers, for batchSize prompts, and trains on them once"
_GENERATE = "answers come from transformers' generate"
_COUPLES = "it couples the rows of a micro-batch, so slicing would change it"
_REFUSED: dict[str, tuple[object, str]] = {
    "num_iterations": (1, _FRESH),
    "steps_per_generation": (1, _FRESH),
    "generation_batch_size": (None, _FRESH),
    "top_entropy_quantile": (1, _COUPLES),
    "use_adaptive_entropy": (False, "a checkpoint does not hold its state"),
    "use_vllm": (False, _GENERATE),
    "use_transformers_paged": (False, _GENERATE),
    "use_transformers_continuous_batching": (False, _GENERATE),
    "log_completions_hub_repo": (None, "log_completions writes to the trainer's log"),
}
"""With the one value that each may have."""
_CHOICES = {
    "loss_type": (*MEAN_OVER_TOKENS, "grpo", "dr_grpo", "sapo", "luspo"),
    "scale_rewards": ("group", "batch", "none", True, False),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": ("token", "sequence"),
    "cache_implementation": ("dynamic", "static"),
}
_LEAST = {"num_generations": 2, "num_generations_eval": 1, "max_completion_length": 1, "top_k": 0}
_ABOVE_ZERO = {"temperature": float("inf"), "repetition_penalty": float("inf"), "top_p": 1}
_OF_ONE_ROW = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "min_new_tokens"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "exponential_decay_length_penalty", "prefill_chunk_size"),
)
"""The generation_kwargs that depend neither on the other rows nor on the padding."""
_ON_POLICY = "the model that is trained is the one that generated the answers, so no ratio is ever clipped"
UNUSED = {
    **dict.fromkeys(("epsilon", "epsilon_high", "delta", "off_policy_mask_threshold"), _ON_POLICY),
    **dict.fromkeys(("vllm_", "transformers_continuous_batching_config"), _GENERATE),
    **dict.fromkeys(("log_unique_prompts", "log_multimodal"), "log_completions writes to the trainer's log"),
    **dict.fromkeys(("entropy_coef_", "entropy_target"), "it needs use_adaptive_entropy"),
    "max_tool_calling_iterations": "the model's tool calls are not carried out",
    "label_smoothing_factor": "the loss of grpo has no smoothing",
}


def option_faults(spec: Spec, base: BaseModel) -> Iterator[str]:
    args = {name: value for name, value in spec.training.args.items() if value is not None}
    yield from (f"training.args.{fault}" for fault in (*_refused(args, base), *_out_of_range(args)))
    weights, rewards = args.get("reward_weights"), spec.named_rewards
    is_list = isinstance(weights, list) and all(isinstance(each, int | float) for each in weights)
    if weights is not None and not (is_list and len(weights) == len(rewards)):
        yield f"training.args.reward_weights must be a list with a number for each of rewards, so {len(rewards)} in all"
    if args.get("cast_lm_head_to_fp32") and spec.lora and getattr(base.config, "tie_word_embeddings", False):
        yield "training.args.cast_lm_head_to_fp32: TRL cannot do that with lora if the head is tied to the embedding"
    for columns in (spec.dataset.columns, *(each.columns for each in spec.dataset.ingredients.values())):
        for name in columns.to_dict().keys() - {"prompt", "messages", "text"} if columns else ():
            yield f"dataset.columns.{name} does not apply to grpo. The reward functions get each column by its own name"
    for name, count in Counter(each.name for each in rewards).items():
        if count > 1:
            yield f"rewards: {count} are named {name}, so their metrics could not be told apart. Rename one"


def dropout_warnings(spec: Spec) -> Iterator[str]:
    if spec.training.args.get("disable_dropout") is False:
        yield "With disable_dropout: false, the weights depend on the slices, and so do the answers of later steps."
    elif spec.lora and spec.lora.dropout not in (0, Lora().dropout):
        yield "lora.dropout has no effect: grpo trains without dropout, unless training.args.disable_dropout is false."


def _refused(args: dict[str, Any], base: BaseModel) -> Iterator[str]:
    for name, (allowed, reason) in _REFUSED.items():
        if args.get(name, allowed) != allowed:
            yield f"{name} cannot be {args[name]!r:.60}: {reason}"
    if args.get("entropy_coef") and args.get("loss_type", "dapo") not in MEAN_OVER_TOKENS:
        yield f"entropy_coef needs a loss_type of {', '.join(MEAN_OVER_TOKENS)}. With another, {_COUPLES}"
    config = base.config.get_text_config()
    balances = args.get("router_aux_loss_coef", getattr(config, "router_aux_loss_coef", 0))
    if balances and hasattr(config, "output_router_logits"):
        yield f"router_aux_loss_coef must be 0. The router's loss has a weight of {balances}, and {_COUPLES}"
    for name in ("generation_kwargs", "chat_template_kwargs"):
        if not isinstance(args.get(name, {}), dict):
            yield f"{name} must be an object, not {args[name]!r:.60}"
    for key in args["generation_kwargs"] if isinstance(args.get("generation_kwargs"), dict) else ():
        if key not in _OF_ONE_ROW:
            hint = did_you_mean(key, _OF_ONE_ROW) or f". It takes {', '.join(_OF_ONE_ROW)}"
            yield f"generation_kwargs cannot have {key!r:.60}{hint}"


def _out_of_range(args: dict[str, Any]) -> Iterator[str]:
    for name, choices in _CHOICES.items():
        if name in args and args[name] not in choices:
            words = ", ".join(each for each in choices if isinstance(each, str))
            yield f"{name} cannot be {args[name]!r:.60}. Choose one of {words}"
    for name, least in _LEAST.items():
        if type(value := args.get(name, least)) is not int or not least <= value <= 10**8:
            yield f"{name} must be a whole number of {least} or more, not {value!r:.60}"
    for name, most in _ABOVE_ZERO.items():
        if not isinstance(value := args.get(name, 1), int | float) or not 0 < value <= most:
            yield f"{name} must be a number above 0{f' and at most {most}' * (most == 1)}, not {value!r:.60}"
    if not isinstance(value := args.get("min_p", 0), int | float) or not 0 <= value <= 1:
        yield f"min_p must be a number from 0 to 1, not {value!r:.60}"
