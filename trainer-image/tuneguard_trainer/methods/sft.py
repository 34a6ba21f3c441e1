"""Supervised fine-tuning. The loss is a mean over the step's trained tokens."""

from trl import SFTConfig, SFTTrainer

from tuneguard_trainer.data.encoder import Encoder
from tuneguard_trainer.data.tokens import IGNORED, Row
from tuneguard_trainer.engine.loop import Batch
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.engine.trainer import SlicedTrainer


class Sft(SlicedTrainer, SFTTrainer):
    def collate(self, rows: list[Row]) -> Batch:
        # A lone token predicts nothing, and the loss cannot take an empty tensor.
        examples = [
            {"input_ids": row.first.input_ids, "labels": row.first.labels}
            if len(row.first) > 1
            else {"input_ids": row.first.input_ids * 2, "labels": [IGNORED] * 2}
            for row in rows
        ]
        return dict(self.data_collator(examples))

    def items(self, row: Row, metric: str = "loss") -> int:
        return row.first.trained


METHOD = Method(
    Sft,
    SFTConfig,
    Encoder,
    metrics=("entropy", "mean_token_accuracy"),
    owned_args=lambda _: {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}},
    flat=True,
)
