"""Puts the safeguards around a trainer's `train()`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from tuneguard.api.records import Launch
from tuneguard_trainer.callbacks import CheckpointCallback, HeartbeatCallback
from tuneguard_trainer.checkpoints import Checkpoint, CheckpointStore
from tuneguard_trainer.device_memory import DeviceMemory
from tuneguard_trainer.private import sharding
from tuneguard_trainer.private.trainers import exact_checkpoints, one_optimizer_state, watching_gradients
from tuneguard_trainer.ranks import Ranks
from tuneguard_trainer.reporter import Reporter
from tuneguard_trainer.safeguards.divergence import DivergenceWatch
from tuneguard_trainer.safeguards.drift import StepMeter
from tuneguard_trainer.safeguards.last_step import LastStep
from tuneguard_trainer.safeguards.retry import Retrier
from tuneguard_trainer.safeguards.stopping import StopRequests


class Safeguards:
    def __init__(self, launch: Launch, ranks: Ranks, reporter: Reporter, memory: DeviceMemory) -> None:
        self.retrier = Retrier(launch, reporter)
        self.stop = StopRequests(ranks)
        self.divergence = DivergenceWatch(reporter, launch.job.spec.is_script)
        self._launch, self._ranks, self._reporter, self._memory = launch, ranks, reporter, memory

    @contextmanager
    def around(
        self, trainer: Any, saves: CheckpointCallback, store: CheckpointStore, resumed: Checkpoint | None
    ) -> Iterator[None]:
        # In this order, a step that has diverged is neither counted nor saved.
        callbacks = [
            self.divergence,
            HeartbeatCallback(self._launch.job.spec, self._reporter, self._memory),
            StepMeter(self._launch, self._memory, self._reporter, saves, self.stop),
            self.stop,
            saves,
        ]
        for callback in callbacks:
            trainer.add_callback(callback)
        if resumed and resumed.manifest.owes_evaluation:
            trainer.args.eval_on_start = True
        self.divergence.scaler = trainer.accelerator.scaler
        if trainer.is_fsdp_enabled:
            sharding.end_forward_of_all_groups(trainer.model)
            sharding.gather_head_with_embedding(trainer.model)
            if self._launch.attempt.settings.offload or not self._ranks.on_gpu:
                sharding.unpin_offload(trainer.accelerator)
        self._memory.model_loaded()
        with (
            closing(self.stop),
            exact_checkpoints(trainer),
            one_optimizer_state(trainer) if trainer.is_fsdp_enabled else nullcontext(),
            watching_gradients(trainer, self._note_gradient),
        ):
            try:
                yield
            except BaseException as error:
                self._memory.lift_cap()
                LastStep(saves, store, self._ranks, self._reporter, self.divergence).keep(trainer, error)
                raise
        self._reporter.meter = None
        for callback in callbacks:
            trainer.remove_callback(callback)

    def _note_gradient(self, norm: float) -> None:
        self.divergence.grad_norm = norm
