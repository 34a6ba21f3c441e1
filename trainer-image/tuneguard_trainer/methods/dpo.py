"""Direct preference optimization, on pairs of answers. The loss is a mean over the step's pairs."""

from typing import Any, ClassVar

import torch
from trl import DPOConfig, DPOTrainer

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.columns import Columns
from tuneguard_trainer.data.encoder import Draft, Encoder
from tuneguard_trainer.data.records import Record, shared_length
from tuneguard_trainer.data.shapes import Part, Shaped, Shaper, alike, part_of
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.engine.loop import COUPLED_DPO_LOSSES, Batch
from tuneguard_trainer.engine.method import Method
from tuneguard_trainer.engine.reference import PREFERENCE_METRICS, ReferenceTrainer
from tuneguard_trainer.models.base import BaseModel


class PairShaper(Shaper):
    needs = "chosen and rejected"

    def recognize(self, row: Columns) -> Shaped | None:
        if not {"chosen", "rejected"} <= row.keys():
            return None
        name, prompt = self.prompt(row) or self._question(row) or ("", "")
        prompt, (chosen, rejected) = alike(prompt, [part_of(row, "chosen"), part_of(row, "rejected")])
        # Many sets repeat the prompt in both conversations, beside a column of its own.
        if not name or (isinstance(chosen, list) and chosen[0] == rejected[0] and chosen[0]["role"] != "assistant"):
            name, shared = "implicit prompt", _shared_start(chosen, rejected)
            row.read &= {"chosen", "rejected"}
            if not shared:
                raise BadInput("the row has no prompt, and chosen and rejected do not start with the same one")
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        name = "preference pairs" if name == "prompt" else f"preference pairs ({name})"
        return name, {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def _question(self, row: Columns) -> tuple[str, Part] | None:
        """Orca's pairs. In some other sets, both answers repeat the question."""
        question, answers = dict(row).get("question"), (row["chosen"], row["rejected"])
        if not question or not isinstance(question, str):
            return None
        if all(isinstance(each, str) for each in answers) and question in answers[0][: shared_length(*answers)]:
            return None
        return "question", self.instruction(row, "question")


def _shared_start(chosen: Any, rejected: Any) -> int:
    """As in TRL, each answer keeps something, and the space before it."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    return shared - 1 if chosen[shared - 1 : shared] == " " else shared


class PairEncoder(Encoder):
    shaper_class: ClassVar[type[Shaper]] = PairShaper
    sequence_names, whole_answers = ("chosen", "rejected"), True

    def draft(self, record: Record) -> Draft:
        return Draft([self.answer(record, key) for key in self.sequence_names])

    def row(self, sequences: list[Tokens], label: str | None) -> Row:
        """Both answers start where the first of them parts from the prompt."""
        start = min(each.answer[0] for each in sequences)
        return super().row([each.trained_from(start) for each in sequences], label)

    @classmethod
    def made_up_row(cls, text: Tokens, answer: Tokens, classes: Classes) -> Row:
        return Row(text, text)


class Dpo(ReferenceTrainer, DPOTrainer):
    def collate(self, rows: list[Row]) -> Batch:
        parts = [(*row.first.split(), row.sequences[1].split()[1]) for row in rows]
        names = ("prompt_ids", "chosen_ids", "rejected_ids")
        batch = dict(self.data_collator([dict(zip(names, each, strict=True)) for each in parts]))
        chosen, rejected = torch.tensor([row.reference for row in rows], dtype=torch.float32).unbind(1)
        return batch | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def items(self, row: Row, metric: str = "loss") -> int:
        by_token = {
            "entropy": row.sequences,
            "mean_token_accuracy": row.sequences[:1],
            "logits/chosen": row.sequences[:1],
            "logits/rejected": row.sequences[1:],
        }
        return sum(tokens.trained for tokens in by_token[metric]) if metric in by_token else 1


def _refuse_coupled_losses(spec: Spec, base: BaseModel) -> None:
    asked = spec.training.args.get("loss_type")
    for name in COUPLED_DPO_LOSSES.intersection(map(str, asked if isinstance(asked, list) else [asked])):
        raise BadInput(f"training.args.loss_type: {name} couples the rows of a step, so slicing would change it")


METHOD = Method(
    Dpo,
    DPOConfig,
    PairEncoder,
    metrics=(*PREFERENCE_METRICS, "rewards/accuracies", "mean_token_accuracy"),
    owned_args=lambda _: {"max_length": None},
    unused_args={"label_smoothing_factor": "use label_smoothing"},
    check=_refuse_coupled_losses,
    flat=True,
)
