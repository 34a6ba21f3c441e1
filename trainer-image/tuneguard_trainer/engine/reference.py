"""For a method that compares the model with a reference: the model as it was when the job began."""

from dataclasses import replace

from tuneguard.api.records import Activity
from tuneguard_trainer.compat.trainers import PreferenceInternals
from tuneguard_trainer.data.rows import Rows
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import Row
from tuneguard_trainer.engine.reference_cache import Table, reference_table
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.strategies import reshard

_BY_SIDE = tuple(f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected"))
PREFERENCE_METRICS = ("entropy", "rewards/margins", *_BY_SIDE)


class ReferenceTrainer(SlicedTrainer, PreferenceInternals):
    """Gives each row its `reference`."""

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self._tables: dict[Rows, Table] = {}
        if "ref" in getattr(self.model, "peft_config", {}):  # TRL's frozen copy of an adapter that is trained further
            self.model.delete_adapter("ref")

    def reference_rows(self, rows: list[Row], source: Rows) -> list[Row]:
        """A step's rows, with the sequences that the reference is asked about."""
        return rows

    def step_rows(self, source: Rows, numbers: list[int], activity: Activity) -> list[Row]:
        rows = zip(source.take(numbers), self._tables[source][numbers].tolist(), strict=True)
        return [replace(row, reference=(first, second)) for row, (first, second) in rows]

    def before_resuming(self) -> None:
        context = self.engine.context
        self.model_is_wrapped()
        context.memory.training_begins()
        self.model_wrapped.eval()
        self._tables[self.data.train] = self._table(self.data.train, self.schedule)
        if self.data.eval:
            self._tables[self.data.eval] = self._table(self.data.eval, self.get_eval_dataloader())
        reshard(self.model)
        context.memory.lift_cap()
        context.reporter.begin(Activity.LOAD)

    def _table(self, source: Rows, schedule: Schedule) -> Table:
        def compute(numbers: list[int]) -> dict[int, tuple[float, float]]:
            rows = self.reference_rows(source.take(numbers), source)
            found = self.engine.retrier.run(lambda: self.per_row(rows, Activity.REFERENCE, self.logps_now))
            return {numbers[position]: figures for position, figures in found.items()}

        context, origin = self.engine.context, self.engine.origin
        # Figures that were kept across a truncation would belong to other tokens. A KL row joins two rows' parts.
        length = min(source.max_length, 2 * source.lengths.max())
        key = f"{origin.model} {origin.weights} {source.fingerprint} {length} {schedule.seed} {schedule.batch_size}"
        key += " bf16" if context.launch.attempt.settings.bf16 else ""
        folder = context.output.work / "reference" / context.launch.job.metadata.uid
        return reference_table(folder, key, len(source), schedule, compute, context.ranks)
