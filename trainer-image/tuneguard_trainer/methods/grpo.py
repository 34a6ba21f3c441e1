"""Group relative policy optimization: the model answers each prompt several times, and learns from the better ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from transformers import PreTrainedModel
from trl import GRPOConfig, GRPOTrainer

from tuneguard.api.records import Activity
from tuneguard.api.spec import Spec
from tuneguard_trainer.compat.grpo import GrpoInternals
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.prompts import PromptEncoder, Prompts
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens
from tuneguard_trainer.engine.loop import Batch
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.engine.trainer import Measured, SlicedTrainer
from tuneguard_trainer.models.base import BaseModel
from tuneguard_trainer.rollout import figures, options
from tuneguard_trainer.rollout.advantages import judge
from tuneguard_trainer.rollout.answers import Answer, padded
from tuneguard_trainer.rollout.generation import Generator, Request
from tuneguard_trainer.rollout.scoring import Scorer
from tuneguard_trainer.runtime.faults import Faults

_UNLIKELY = -100.0
"""The reference's figure where there is none. With 0, the KL term of an unlikely token would overflow."""


@dataclass(frozen=True)
class Sample(Row):
    advantage: float = 0
    reference_logps: np.ndarray | None = None


class Grpo(SlicedTrainer, GrpoInternals, GRPOTrainer):
    scorer: Scorer
    _show_answers: Callable[[int, int | None], None] | None = None

    def run_step(self, source: Rows, numbers: list[int], activity: Activity) -> tuple[list[Row], list[Measured]]:
        """Each stage is retried by itself, so an OOM in the update keeps the answers and their rewards."""
        context, retrier, prompts = self.engine.context, self.engine.retrier, source.take(numbers)
        requests, size = self._requests(prompts, numbers, activity), self._group_size(activity)
        limit = cast(Prompts, source).answer_limit
        drawn = retrier.run(partial(self._generator.answers, requests, limit, activity))
        answers = [Answer.to(prompts[at // size], ids, self.processing_class) for at, ids in enumerate(drawn)]
        scores, logged = self.scorer.rewards([answers[at : at + size] for at in range(0, len(answers), size)], activity)
        judged = judge(scores, self.args)

        cut_off = [ids[-1] not in (*self.eos_token_ids, self.processing_class.pad_token_id) for ids in drawn]
        rows = [
            _row(each, is_cut and self.mask_truncated_completions)
            for each, is_cut in zip(answers, cut_off, strict=True)
        ]
        logps = retrier.run(partial(self.scorer.reference_logps, rows, activity)) if self.beta else [None] * len(rows)
        advantages = judged.advantages.flatten().tolist()
        samples: list[Row] = [
            Sample(row.first, advantage=advantage, reference_logps=reference)
            for row, advantage, reference in zip(rows, advantages, logps, strict=True)
        ]
        _, measured = self.run_rows(lambda: samples, activity)
        self.has_signal = any(advantage and row.first.trained for row, advantage in zip(rows, advantages, strict=True))
        if context.ranks.is_leader:
            names = [each.name for each in context.spec.named_rewards]
            measured += figures.of_answers(list(map(len, drawn)), cut_off)
            measured += figures.of_rewards(names, scores, judged, logged)
            if self.args.log_completions and activity is Activity.TRAIN:
                self._show_answers = partial(figures.show, answers, names, scores, judged, logged)
        return samples, measured

    def rehearse_stages(self, source: Rows, numbers: list[int], activity: Activity) -> None:
        retrier, limit = self.engine.retrier, cast(Prompts, source).answer_limit
        requests = self._requests(source.take(numbers), numbers, activity)
        retrier.run(partial(self._generator.rehearse, requests, limit, activity))
        answered = source.at_their_longest(numbers * self._group_size(activity))
        retrier.run(partial(self.scorer.rehearse, answered, activity))

    def model_is_wrapped(self) -> None:
        super().model_is_wrapped()
        self._generator = Generator(self)

    def _group_size(self, activity: Activity) -> int:
        return int(self.num_generations if activity is Activity.TRAIN else self.num_generations_eval)

    def _requests(self, prompts: list[Row], numbers: list[int], activity: Activity) -> list[Request]:
        """Every evaluation draws with the same numbers, so that it differs from the last only by what was learned."""
        step = self.state.global_step + 1 if activity is Activity.TRAIN else 0
        return [
            Request(prompt.first.input_ids, (self.args.seed, step, number, sample))
            for prompt, number in zip(prompts, numbers, strict=True)
            for sample in range(self._group_size(activity))
        ]

    def collate(self, rows: list[Row]) -> Batch:
        batch = padded(rows, 1 if self.layout.flat else self.layout.multiple)
        reference = np.full((len(rows), batch["input_ids"].shape[1] - 1), _UNLIKELY, np.float32)
        for line, row in zip(reference, rows, strict=True):
            if isinstance(row, Sample) and row.reference_logps is not None:
                line[: row.length - 1] = row.reference_logps
        advantages = [row.advantage if isinstance(row, Sample) else 0.0 for row in rows]
        return batch | {"advantages": torch.tensor(advantages), "ref_per_token_logps": torch.from_numpy(reference)}

    def items(self, row: Row, metric: str = "loss") -> int:
        is_over_rows = metric == "loss" and self.loss_type not in options.MEAN_OVER_TOKENS
        return 1 if is_over_rows else row.first.trained

    def mean_loss(self, model: PreTrainedModel, inputs: Batch) -> torch.Tensor:
        return cast(torch.Tensor, self.loss_of_slice(model, inputs))

    def summarize(self, measured: list[Measured]) -> dict[str, float]:
        """TRL's figures of clipping are always 0 here."""
        kept = [each for each in measured if not each.name.startswith(("clip_ratio/", "cispo_clip_"))]
        metrics = {"loss": 0.0} | super().summarize(kept)
        return metrics | {
            name: pick(it.value for it in kept if it.name == name) for name, pick in figures.EXTREMES.items()
        }

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if "loss" in logs and self._show_answers:
            self._show_answers(self.state.global_step, self.args.num_completions_to_print)


def _row(answer: Answer, is_masked: bool) -> Row:
    labels = [IGNORED] * len(answer.prompt_ids) + ([IGNORED] * len(answer.ids) if is_masked else answer.ids)
    return Row(Tokens(answer.prompt_ids + answer.ids, labels))


def _check_options(spec: Spec, base: BaseModel) -> None:
    faults = Faults()
    faults.extend(options.option_faults(spec, base))
    faults.refuse()


def _owned_args(spec: Spec) -> dict[str, object]:
    """TRL wants whole groups in its unused batches. Dropout would make the answers depend on the slices."""
    args = spec.training.args
    return {
        "per_device_train_batch_size": spec.group_size,
        "per_device_eval_batch_size": args.get("num_generations_eval") or spec.group_size,
        "disable_dropout": args.get("disable_dropout") is not False,
    }


METHOD = Method(
    Grpo,
    GRPOConfig,
    PromptEncoder,
    classes=lambda *_: Classes([]),
    metrics=(*figures.METRICS, "entropy"),
    best_metric="reward",
    owned_args=_owned_args,
    unused_args=options.UNUSED,
    check=_check_options,
    flat=True,
)
