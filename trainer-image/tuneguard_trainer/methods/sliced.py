"""The sliced step: a step's gradient is the same however its rows are cut.

The library's trainer gives the mean loss of a slice. Weighted by the slice's share of the step's items (its trained
tokens, or its rows), those means add up to the mean over the whole step.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from tuneguard.api.padding import padded_length
from tuneguard.api.records import Activity, SliceShape
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens
from tuneguard_trainer.methods.means import Means
from tuneguard_trainer.methods.rehearsal import Rehearsal
from tuneguard_trainer.methods.stepping import Stepping
from tuneguard_trainer.private.sharding import set_sync_gradients
from tuneguard_trainer.private.trainers import slice_metrics
from tuneguard_trainer.safeguards.last_step import can_repeat_evaluation
from tuneguard_trainer.slicing import plan_step

Batch = dict[str, Any]


@dataclass(frozen=True)
class Slice:
    positions: list[int]
    """Within the step's rows. A filler has none."""
    shape: SliceShape
    batch: Batch
    is_last: bool


class SlicedSteps(Trainer):
    """Goes before the library's trainer. A method says how rows are collated, and what its loss is a mean over."""

    loss_is_scaled_for_ga = True

    def __init__(self, stepping: Stepping, **kwargs: Any) -> None:
        data = stepping.data
        self.stepping = stepping
        self.slice_weight = 1.0
        self.slice_loss = torch.zeros(())
        self.planned_tokens = 0
        self.unlogged = Means()
        self.rehearsal = Rehearsal(self, stepping)
        super().__init__(train_dataset=data.train.dataset, eval_dataset=data.eval and data.eval.dataset, **kwargs)

    def collate(self, rows: list[Row]) -> Batch:
        raise NotImplementedError

    def padded(self, lengths: Sequence[int]) -> list[int]:
        """The lengths to which the collator pads these rows, each on its own. TRL has settled "auto" by now."""
        multiple = getattr(self.args, "pad_to_multiple_of", None) or 1
        return [padded_length(max(length, 2), multiple) for length in lengths]

    def items(self, row: Row, metric: str = "loss") -> int:
        """How much the row counts in the mean of the loss, or of another metric."""
        return 1

    def step_rows(self, source: Rows, numbers: list[int], activity: Activity) -> list[Row]:
        return source.take(numbers)

    def finish_batch(self, piece: Slice) -> Batch:
        return piece.batch

    def get_train_dataloader(self) -> Schedule:
        return self.stepping.schedule

    def get_resumed_dataloader(self, dataloader: Schedule, num_batches: int) -> Schedule:
        return dataloader.without_first(num_batches)

    def get_eval_dataloader(self, eval_dataset: object = None) -> Schedule:
        return Schedule(len(self.stepping.data.eval or ()), self.stepping.schedule.batch_size)

    def compute_loss(self, model: Any, inputs: Batch, **_: Any) -> Any:
        loss = self.mean_loss(model, inputs)
        self.slice_loss = loss.detach()
        return loss * self.slice_weight

    def mean_loss(self, model: Any, inputs: Batch) -> Any:
        return super().compute_loss(model, inputs)

    def training_step(self, model: Any, inputs: list[int], num_items_in_batch: None = None) -> torch.Tensor:
        stepping, source = self.stepping, self.stepping.data.train
        self.rehearsal.hold_if_due()
        rows, means = stepping.safeguards.retrier.run(self, partial(self.run_rows, source, inputs, Activity.TRAIN))
        metrics = self.derived(means.over(stepping.ranks))
        stepping.reporter.begin(Activity.OPTIMIZER)
        stepping.safeguards.divergence.loss = loss = metrics.pop("loss", 0.0)
        stepping.reporter.progress.tokens += sum(len(tokens) for row in rows for tokens in row.sequences)
        stepping.reporter.progress.padded_tokens += self.planned_tokens
        for name, value in metrics.items():
            self.unlogged.add(name, value, 1)
        return torch.tensor(loss, device=self.args.device)

    def evaluation_loop(self, dataloader: Schedule, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        held_out, retrier = self.stepping.data.eval, self.stepping.safeguards.retrier
        assert held_out is not None
        means = Means()
        for numbers in dataloader:
            means.join(retrier.run(self, partial(self.run_rows, held_out, numbers, Activity.EVAL))[1].sums)
        metrics = self.derived(means.over(self.stepping.ranks))
        self.stepping.reporter.progress.eval_loss = metrics["loss"] if math.isfinite(metrics["loss"]) else None
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(None, None, named, len(held_out))

    def derived(self, metrics: dict[str, float]) -> dict[str, float]:
        """Adds the metrics that are not means, and so follow only from a whole step's."""
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            progress = self.stepping.reporter.progress
            logs |= self.unlogged.values() | {"num_tokens": progress.tokens, "padded_tokens": progress.padded_tokens}
            self.unlogged = Means()
        Trainer.log(self, logs, start_time)

    def slices(self, rows: list[Row], activity: Activity, plan: list[list[int]] | None = None) -> Iterator[Slice]:
        """This rank's slices. Each is published in the heartbeat before it is handed out."""
        stepping, reporter = self.stepping, self.stepping.reporter
        lengths, (shortest,) = self.padded([row.length for row in rows]), self.padded([2])
        if plan is None:
            plans = plan_step(lengths, stepping.ranks.size, stepping.limits(activity))
            plan = plans[stepping.ranks.rank]
            self.planned_tokens = sum(len(each) * lengths[each[0]] for share in plans for each in share if each)
        for index, positions in enumerate(plan):
            shape = SliceShape(rows=max(len(positions), 1), length=lengths[positions[0]] if positions else shortest)
            reporter.begin(activity, shape)
            if activity is not Activity.EVAL or can_repeat_evaluation(self):
                stepping.safeguards.stop.check()
            batch = self.collate([rows[position] for position in positions] or [_filler(rows[0])])
            batch = {
                key: value.to(self.args.device) if torch.is_tensor(value) else value for key, value in batch.items()
            }
            yield Slice(positions, shape, batch, is_last=index == len(plan) - 1)

    def run_rows(
        self, source: Rows, numbers: list[int], activity: Activity, rehearsed: list[list[int]] | None = None
    ) -> tuple[list[Row], Means]:
        """Runs one step's slices, or in their place the `rehearsed` ones, which count for nothing."""
        training = activity is Activity.TRAIN
        if not training:  # the library's step switches back, and each switch visits every module
            self.model_wrapped.eval()
        rows, means = self.step_rows(source, numbers, activity), Means()
        # The ranks' gradients are averaged, so each rank's share is scaled up by their number.
        scale = 0 if rehearsed else self.stepping.ranks.size / max(sum(map(self.items, rows)), 1)
        for piece in self.slices(rows, activity, rehearsed):
            members = [rows[position] for position in piece.positions]
            self.slice_weight = scale * sum(map(self.items, members))
            with slice_metrics(self, activity) as metrics:
                if training:
                    self._forward_and_backward(self.finish_batch(piece), ends_step=piece.is_last and not rehearsed)
                    self.stepping.reporter.slice_fitted(piece.shape)
                else:
                    with torch.no_grad(), self.compute_loss_context_manager():
                        self.compute_loss(self.model_wrapped, self.finish_batch(piece))
            metrics.pop("num_tokens", None)
            for name, (value,) in (metrics | {"loss": [self.slice_loss.item()]}).items():
                means.add(name, value, sum(self.items(row, name) for row in members))
        return rows, means

    def _forward_and_backward(self, batch: Batch, ends_step: bool) -> None:
        model = self.model_wrapped
        set_sync_gradients(self.accelerator, ends_step)
        # FSDP2 must reduce after every slice: without that it keeps whole, unsharded gradients.
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not ends_step else nullcontext():
            super().training_step(model, batch)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # DeepSpeed's own checkpoint already holds the weights. Gathering them again would cost time and memory.
        if not self.is_deepspeed_enabled:
            super().save_model(output_dir, _internal_call)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one beside every checkpoint."""


def _filler(row: Row) -> Row:
    """The smallest row that takes every path of a real one. It runs at weight 0."""
    ends = [row.first.input_ids[0], row.first.input_ids[-1]]
    tokens = Tokens(ends, [IGNORED, ends[1]])
    return Row(tokens, row.second and tokens, row.label)
