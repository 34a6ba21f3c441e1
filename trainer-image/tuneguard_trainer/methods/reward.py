"""A reward model, which scores the better answer of a pair higher. The loss is a mean over the step's pairs."""

import math

import torch
from trl import RewardConfig, RewardTrainer

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.columns import Columns
from tuneguard_trainer.data.encoder import Draft
from tuneguard_trainer.data.records import Record, shared_length
from tuneguard_trainer.data.shapes import Shaped
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.engine.loop import Batch
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.engine.trainer import Measured, SlicedTrainer
from tuneguard_trainer.methods.dpo import PairEncoder, PairShaper
from tuneguard_trainer.models.base import SEQ_CLS, BaseModel


class MarginShaper(PairShaper):
    """A pair may say by how much the better answer's score should lead."""

    own_columns = ("margin",)

    def recognize(self, row: Columns) -> Shaped | None:
        if (shaped := super().recognize(row)) is None or "margin" not in row:
            return shaped
        try:
            margin = float(str(row["margin"]))
        except ValueError:
            margin = math.nan
        if not math.isfinite(margin):
            raise BadInput(f"margin must be a number, such as 0.5, not {row['margin']!r:.60}")
        return shaped[0], shaped[1] | {"margin": margin}


class RewardEncoder(PairEncoder):
    shaper_class, needs_last_token = MarginShaper, True

    def draft(self, record: Record) -> Draft:
        return Draft(super().draft(record).passages, str(record["margin"]) if "margin" in record else None)

    def row(self, sequences: list[Tokens], label: str | None) -> Row:
        """The answers count from where they differ, so a pair that is cut to length keeps that place."""
        start = min(shared_length(*(it.input_ids for it in sequences)), *(it.answer[1] - 1 for it in sequences))
        return super().row([each.trained_from(start) for each in sequences], label)


class Reward(SlicedTrainer, RewardTrainer):
    def collate(self, rows: list[Row]) -> Batch:
        pairs = [{"chosen_ids": row.first.input_ids, "rejected_ids": row.sequences[1].input_ids} for row in rows]
        batch = dict(self.data_collator(pairs))
        if any(row.label for row in rows):
            batch["margin"] = torch.tensor([float(row.label or 0) for row in rows])
        return batch

    def summarize(self, measured: list[Measured]) -> dict[str, float]:
        metrics = super().summarize(measured)
        for name, extreme in (("min_reward", min), ("max_reward", max)):
            metrics[name] = extreme(each.value for each in measured if each.name == name)
        return metrics


def _refuse_encoder_decoder(spec: Spec, base: BaseModel) -> None:
    if base.config.is_encoder_decoder:
        raise BadInput(f"model.name: {spec.model.name} has an encoder and a decoder, and reward needs just one")


METHOD = Method(
    Reward,
    RewardConfig,
    RewardEncoder,
    SEQ_CLS,
    classes=lambda *_: Classes([]),
    head=lambda _: {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}, "problem_type": None},
    metrics=("accuracy", "margin", "min_reward", "mean_reward", "max_reward"),
    owned_args=lambda _: {"max_length": None},
    unused_args={"label_smoothing_factor": "the loss of a reward model has no smoothing"},
    check=_refuse_encoder_decoder,
    flat=True,
)
