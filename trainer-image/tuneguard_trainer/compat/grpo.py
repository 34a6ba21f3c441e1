"""The internals of TRL's GRPOTrainer, of which only the loss and the reading of its options are used."""

from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments
from trl.trainer import grpo_trainer
from trl.trainer.utils import add_fused_lm_head

from tuneguard_trainer.compat.generation import require_usable
from tuneguard_trainer.compat.overriding import overriding

_IGNORED = -100


class GrpoInternals(Trainer):
    """Goes before GRPOTrainer. A batch is padded on the right, and has labels on the answers, as in SFT."""

    def __init__(self, args: TrainingArguments, **kwargs: object) -> None:
        """With a beta, TRL would make a reference of its own."""
        never_called = [sum] * len(args.reward_weights or [1])
        with overriding(args, beta=0.0, log_completions=False):
            super().__init__(args=args, reward_funcs=never_called, **kwargs)
        self.beta, self.current_gradient_accumulation_steps = args.beta, 1
        require_usable(self.model, self.generation_config)

    def training_step(self, model: PreTrainedModel, inputs: Any, num_items_in_batch: None = None) -> Any:
        """TRL's own counts micro-batches, to know when to generate."""
        return Trainer.training_step(self, model, inputs)

    def loss_of_slice(self, model: PreTrainedModel, batch: dict[str, Any]) -> Any:
        """TRL wants prompts and answers padded apart, which is wider. Here all but the first token is "answer"."""
        ids, is_answer = batch["input_ids"], (batch["labels"] != _IGNORED).int()
        inputs = batch | {
            "prompt_ids": ids[:, :1],
            "prompt_mask": is_answer[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": is_answer[:, 1:],
            "num_items_in_batch": is_answer.sum() * self.accelerator.num_processes,
        }

        def figures(*_: object, **__: object) -> tuple[torch.Tensor, torch.Tensor, None]:
            found = per_token(model, batch)
            return found.log_probs, found.entropy, None

        with (
            overriding(self, _get_per_token_logps_and_entropies=figures),
            overriding(self.accelerator, reduce=lambda sums, **_: sums),
            overriding(grpo_trainer, nanmin=torch.min, nanmax=torch.max),  # for metrics that a trace cannot follow
        ):
            return self._compute_loss(model, inputs)

    def give_head_to(self, reference: PreTrainedModel) -> None:
        add_fused_lm_head(reference, temperature=self.temperature, cast_lm_head_to_fp32=self.args.cast_lm_head_to_fp32)


def per_token(model: PreTrainedModel, batch: dict[str, Any]) -> Any:
    """Each figure is about the token that comes next, and is 0 where that has no label."""
    return model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}, fused_lm_head=True)
