"""All that is particular to one built-in method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from transformers import TrainingArguments

from tuneguard.api.spec import Spec
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.encoder import Encoder
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.base import CAUSAL_LM, BaseModel, ModelKind


@dataclass(frozen=True)
class Method:
    trainer: type[SlicedTrainer]
    config: type[TrainingArguments]
    encoder: type[Encoder]
    kind: ModelKind = CAUSAL_LM
    classes: Callable[[Spec, Rows, Rows | None], Classes] = lambda spec, train, held_out: Classes(train.labels)
    """From the labels in the data."""
    head: Callable[[Classes], Mapping[str, object]] | None = None
    """For a model that gets a new head: its entries in the model's config, given the classes in the data."""
    metrics: tuple[str, ...] = ()
    """Those of an evaluation, beside the loss."""
    best_metric: str = "loss"
    """The one by which evaluations are compared, unless the job names another."""
    owned_args: Callable[[Spec], Mapping[str, object]] = lambda spec: {}
    unused_args: Mapping[str, str] = field(default_factory=dict)
    """Options of its config that have no effect, each with the reason. A name that ends in _ is a prefix."""
    check: Callable[[Spec, BaseModel], None] = lambda spec, base: None
    reshuffle: bool = True
    flat: bool = False
    """Its rows can lie end to end: its batches have an attention_mask, and its model is one that `laid_flat` takes."""
    for_causal_model: "Method | None" = None
    """What takes its place when the model has no encoder."""
