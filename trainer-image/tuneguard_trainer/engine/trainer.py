"""A built-in method's step: its rows are shared among the ranks and cut into slices, whose gradients add up."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import EvalLoopOutput

from tuneguard.api.records import Activity
from tuneguard_trainer.compat.trainers import TokenizedRows, slice_metrics
from tuneguard_trainer.data.rows import Data, Rows
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens
from tuneguard_trainer.engine.engine import Engine, StepTotals
from tuneguard_trainer.engine.loop import Batch, Slice, SliceLoop
from tuneguard_trainer.engine.saving import can_repeat_evaluation
from tuneguard_trainer.engine.slicing.costs import TimeCost
from tuneguard_trainer.engine.slicing.limits import Layout, Positions, SliceLimits, slice_limits
from tuneguard_trainer.engine.slicing.step import plan_step
from tuneguard_trainer.models.flat_rows import laid_flat


class Measured(NamedTuple):
    """One slice's mean of a metric, and the number of items that it is a mean over."""

    name: str
    value: float
    items: float


class Turn(NamedTuple):
    """This rank's part in a round."""

    positions: Positions
    recomputes: bool | None = None
    """None unless the job chooses that for each slice."""
    idle: float = 0


class _Effort(NamedTuple):
    """One rank's, in a step."""

    measured: list[Measured]
    padding: int
    seconds: float
    waited: float


def means(measured: Iterable[Measured]) -> dict[str, float]:
    sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, value, items in measured:
        sums[name] += value * items
        counts[name] += items
    return {name: total / counts[name] for name, total in sums.items()}


class SlicedTrainer(TokenizedRows):
    """Goes before the library's trainer. A method overrides `collate`, and those of the next seven that it needs."""

    loss_is_scaled_for_ga = True
    loop: SliceLoop
    layout: Layout
    time_cost: TimeCost
    has_signal: bool | None = None
    """Whether the last step had anything to learn from, for a method whose loss does not show that."""
    _padding = 0

    def collate(self, rows: list[Row]) -> Batch:
        raise NotImplementedError

    def items(self, row: Row, metric: str = "loss") -> int:
        """How much the row counts in the mean of the loss, or of another metric."""
        return 1

    def padding(self, batch: Batch) -> int:
        return int((batch["attention_mask"] == 0).sum())

    def mean_loss(self, model: PreTrainedModel, inputs: Batch) -> torch.Tensor:
        return cast(torch.Tensor, super().compute_loss(model, inputs))

    def step_rows(self, source: Rows, numbers: list[int], activity: Activity) -> list[Row]:
        return source.at_their_longest(numbers)

    def run_step(self, source: Rows, numbers: list[int], activity: Activity) -> tuple[list[Row], list[Measured]]:
        """A whole step, or a batch of an evaluation: its rows, and what this rank has measured of them."""
        return self.run_rows(lambda: self.step_rows(source, numbers, activity), activity)

    def rehearse_stages(self, source: Rows, numbers: list[int], activity: Activity) -> None:
        """Whatever `run_step` does before the loss, as it would for these rows at worst."""

    def summarize(self, measured: list[Measured]) -> dict[str, float]:
        """The metrics of a whole step or evaluation, from all ranks' slices."""
        return means(measured)

    def train_on(
        self, engine: Engine, data: Data, schedule: Schedule, settle_layout: Callable[[], None], dtype: torch.dtype
    ) -> None:
        self.engine, self.loop, self.data, self.schedule = engine, engine.loop, data, schedule
        self._settle_layout = cache(settle_layout)
        self._unlogged: list[Measured] = []
        engine.train(lambda: self._totals, dtype)

    def model_is_wrapped(self) -> None:
        self._settle_layout()

    def training_step(self, model: PreTrainedModel, inputs: list[int], num_items_in_batch: None = None) -> torch.Tensor:
        """`inputs` has the row numbers of a whole step. Trainer updates the weights afterwards."""
        began, self.loop.waited = time.monotonic(), 0.0
        rows, measured = self.run_step(self.data.train, inputs, Activity.TRAIN)
        efforts = self.engine.context.ranks.gather(
            _Effort(measured, self._padding, time.monotonic() - began, self.loop.waited)
        )
        metrics = self.summarize([each for effort in efforts for each in effort.measured])
        self.engine.context.reporter.begin(Activity.OPTIMIZER)
        tokens = sum(len(tokens) for row in rows for tokens in row.sequences)
        slowest = max(each.seconds for each in efforts)
        waiting = sum(each.waited + slowest - each.seconds for each in efforts) / len(efforts) * (len(efforts) > 1)
        padded = tokens + sum(each.padding for each in efforts)
        self._totals = StepTotals(metrics.pop("loss", 0.0), tokens, padded, waiting, began, metrics, self.has_signal)
        self._unlogged += [Measured(name, value, 1) for name, value in metrics.items()]
        return torch.tensor(self._totals.loss, device=self.args.device)

    def run_rows(self, make_rows: Callable[[], list[Row]], activity: Activity) -> tuple[list[Row], list[Measured]]:
        def attempt() -> tuple[list[Row], list[Measured]]:
            rows, self._padding = make_rows(), 0
            # The ranks' gradients are averaged, so each rank's share is scaled up by their number.
            scale = self.engine.context.ranks.size / max(sum(map(self.items, rows)), 1)
            return rows, self.run_slices(rows, self._plan(rows, activity), activity, scale, ends_step=True)

        return self.engine.retrier.run(attempt)

    def run_slices(
        self, rows: list[Row], plan: list[Turn], activity: Activity, scale: float, ends_step: bool = False
    ) -> list[Measured]:
        """Each item's loss counts `scale` times in the gradient."""

        def measure(piece: Slice) -> list[Measured]:
            with slice_metrics(self, activity) as metrics, self._laid_out():
                if activity is Activity.TRAIN:
                    super(SlicedTrainer, self).training_step(self.model_wrapped, piece.batch())
                else:
                    with torch.no_grad(), self.compute_loss_context_manager():
                        self.compute_loss(self.model_wrapped, piece.batch())
            metrics.pop("num_tokens", None)
            return [
                Measured(name, value, items)
                for name, (value,) in (metrics | {"loss": [self._slice_loss.item()]}).items()
                if (items := sum(self.items(rows[position], name) for position in piece.positions))
            ]

        slices = self._slices(rows, plan, scale)
        if activity is Activity.TRAIN:
            return list(chain(*self.loop.train(slices, measure, ends_step)))
        self.model_wrapped.eval()  # the library's step switches back
        return list(chain(*self.loop.run(slices, activity, measure, self.may_stop_in(activity))))

    def per_row(self, rows: list[Row], activity: Activity, compute: Callable[[Batch], torch.Tensor]) -> dict[int, Any]:
        """A pass without gradients. It gives what `compute` finds for each of this rank's rows, by its position."""
        slices = self._slices(rows, self._plan(rows, activity), 0)
        may_stop = self.may_stop_in(activity)
        with self._laid_out():
            found = self.loop.run(slices, activity, lambda piece: compute(piece.batch()).tolist(), may_stop)
        pairs = (zip(piece.positions, values, strict=False) for piece, values in zip(slices, found, strict=True))
        return dict(chain(*pairs))

    def may_stop_in(self, activity: Activity) -> bool:
        return activity is not Activity.EVAL or can_repeat_evaluation(self)

    @property
    def padded_layout(self) -> Layout:
        """TRL has settled "auto" by now."""
        return Layout(flat=False, multiple=getattr(self.args, "pad_to_multiple_of", None) or 1)

    def _laid_out(self) -> AbstractContextManager[None]:
        return laid_flat(self.model, self.layout.multiple) if self.layout.flat else nullcontext()

    def limits(self, activity: Activity) -> SliceLimits:
        return slice_limits(self.engine.retrier.settings, activity, self.time_cost, self.layout)

    def turn(self, positions: Positions, recomputes: bool, activity: Activity, idle: float = 0) -> Turn:
        is_choice = activity is Activity.TRAIN and self.engine.retrier.settings.recompute_above is not None
        return Turn(positions, recomputes if is_choice else None, idle)

    def _plan(self, rows: list[Row], activity: Activity) -> list[Turn]:
        rank, ranks = self.engine.context.ranks.rank, self.engine.context.ranks.size
        return [
            self.turn(slices[rank], recomputes, activity, idle=1 - times[rank] / max(times))
            for slices, recomputes, times in plan_step(self.layout.lengths_of(rows), ranks, self.limits(activity))
        ]

    def _slices(self, rows: list[Row], plan: list[Turn], scale: float) -> list[Slice]:
        def of(turn: Turn) -> Slice:
            members = [rows[position] for position in turn.positions]
            weight, run = scale * sum(map(self.items, members)), members or [_filler(rows[0])]
            shape = self.layout.shape(run, turn.recomputes)
            return Slice(turn.positions, shape, weight, lambda: self._batch(run, is_filler=not members), turn.idle)

        return list(map(of, plan))

    def _batch(self, rows: list[Row], is_filler: bool) -> Batch:
        batch = self.collate(rows)
        tokens = int(batch["attention_mask"].sum())
        padding = -tokens % self.layout.multiple if self.layout.flat else self.padding(batch)
        self._padding += padding + tokens * is_filler
        return {key: it.to(self.args.device) if torch.is_tensor(it) else it for key, it in batch.items()}

    def compute_loss(self, model: PreTrainedModel, inputs: Batch, **_: object) -> torch.Tensor:
        loss = self.mean_loss(model, inputs)
        self._slice_loss = loss.detach()
        return loss

    def get_train_dataloader(self) -> Schedule:
        return self.schedule

    def get_resumed_dataloader(self, dataloader: Schedule, num_batches: int) -> Schedule:
        return dataloader.without_first(num_batches)

    def get_eval_dataloader(self, eval_dataset: object = None) -> Schedule:
        return Schedule(len(self.data.eval or ()), self.schedule.batch_size)

    def evaluation_loop(self, steps: Schedule, *_: object, metric_key_prefix: str, **__: object) -> EvalLoopOutput:
        assert self.data.eval is not None
        measured = [each for numbers in steps for each in self.run_step(self.data.eval, numbers, Activity.EVAL)[1]]
        metrics = self.summarize(list(chain(*self.engine.context.ranks.gather(measured))))
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(None, None, named, len(self.data.eval))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            progress = self.engine.context.reporter.progress
            logs |= means(self._unlogged) | {"num_tokens": progress.tokens, "padded_tokens": progress.padded_tokens}
            self._unlogged = []
        Trainer.log(self, logs, start_time)


def _filler(row: Row) -> Row:
    """The smallest row that takes every path of a real one. It runs at weight 0."""
    ends = [row.first.input_ids[0], row.first.input_ids[-1]]
    tokens = Tokens(ends, [IGNORED, ends[1]])
    return Row(tokens, row.second and tokens, row.label)
