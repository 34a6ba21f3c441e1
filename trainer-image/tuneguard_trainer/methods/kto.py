"""Kahneman-Tversky optimization, on answers that are good or bad. The loss is a mean over the step's rows."""

from dataclasses import replace

import torch
from trl import KTOConfig, KTOTrainer

from tuneguard.api.base import BadInput
from tuneguard.api.records import Activity
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.columns import LABELS, Columns
from tuneguard_trainer.data.encoder import Draft, Encoder
from tuneguard_trainer.data.records import Record, usual
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.shapes import Shaped, Shaper
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens
from tuneguard_trainer.engine.loop import Batch
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.engine.reference import PREFERENCE_METRICS, ReferenceTrainer
from tuneguard_trainer.engine.trainer import Measured

GOOD, BAD = "good", "bad"
_GOOD, _BAD = ("true", "yes", "y", "t", "1", "1.0"), ("false", "no", "n", "f", "0", "0.0")


class JudgedShaper(Shaper):
    needs = "a label, with prompt and completion or with messages"

    def recognize(self, row: Columns) -> Shaped | None:
        key = row.first(LABELS)
        if key is None or (exchange := self.exchange(row)) is None:
            return None
        word = usual(str(row[key]))
        if word not in _GOOD + _BAD:
            raise BadInput(f"{key} must be true or false (or yes or no, 1 or 0), not {row[key]!r:.60}")
        return f"KTO labels ({exchange[0]})", exchange[1] | {"label": word in _GOOD}


class JudgedEncoder(Encoder):
    shaper_class, whole_answers = JudgedShaper, True

    def draft(self, record: Record) -> Draft:
        return Draft([self.answer(record, "completion")], GOOD if record["label"] else BAD)

    @classmethod
    def made_up_row(cls, text: Tokens, answer: Tokens, classes: Classes) -> Row:
        return Row(text, label=GOOD)


class Kto(ReferenceTrainer, KTOTrainer):
    def reference_rows(self, rows: list[Row], source: Rows) -> list[Row]:
        """Gives each row its prompt with the answer of the row before it, as TRL does within a batch."""
        if not self.calculate_KL:
            return rows
        paired = []
        for row, before in zip(rows, [rows[-1], *rows[:-1]], strict=True):
            prompt, answer = row.first.split()[0], before.first.split()[1]
            mismatch = Tokens(prompt + answer, [IGNORED] * len(prompt) + answer)
            paired.append(replace(row, second=mismatch.window(0, source.max_length)))
        return paired

    def collate(self, rows: list[Row]) -> Batch:
        examples = []
        for row in rows:
            prompt, answer = row.first.split()
            mismatch = {"KL_completion_ids": row.second.split()[1]} if row.second else {}
            examples.append({"prompt_ids": prompt, "completion_ids": answer, "label": row.label == GOOD} | mismatch)
        logps = torch.tensor([row.reference[0] for row in rows], dtype=torch.float32)
        return dict(self.data_collator(examples)) | {"ref_logps": logps, "ref_KL_logps": logps.new_zeros(1)}

    def step_rows(self, source: Rows, numbers: list[int], activity: Activity) -> list[Row]:
        """The KL term is a mean over the whole step, so a pass without gradients works it out first."""
        rows = super().step_rows(source, numbers, activity)
        if self.calculate_KL:
            self.model_wrapped.train(activity is Activity.TRAIN)
            found = self.per_row(self.reference_rows(rows, source), activity, self.policy_kl_logps)
            ratios = sum(logp - rows[position].reference[1] for position, logp in found.items())
            self.step_kl = self.engine.context.ranks.total([ratios])[0] / len(rows)
        return rows

    def items(self, row: Row, metric: str = "loss") -> int:
        kind, _, side = metric.partition("/")
        if side and side != ("chosen" if row.label == GOOD else "rejected"):
            return 0
        return row.first.trained if kind in ("entropy", "logits") else 1

    def summarize(self, measured: list[Measured]) -> dict[str, float]:
        metrics = super().summarize(measured)
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics


METHOD = Method(
    Kto,
    KTOConfig,
    JudgedEncoder,
    metrics=(*PREFERENCE_METRICS, "kl"),
    owned_args=lambda _: {"max_length": None},
    unused_args={"label_smoothing_factor": "the loss of kto has no smoothing"},
    flat=True,
    reshuffle=False,  # as in TRL, a row keeps its neighbours: the reference's KL figures depend on them
)
