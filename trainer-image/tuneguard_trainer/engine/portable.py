"""Writes and reads checkpoints of format 2, from which any ranks go on under any strategy.

docs/recovery.md lists their files.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from tuneguard.api.base import BadInput
from tuneguard.storage.manifests import File
from tuneguard_trainer.checkpoints.pieces import Piece, reading_pieces, write_pieces
from tuneguard_trainer.checkpoints.store import Checkpoint
from tuneguard_trainer.compat import trainers as internals
from tuneguard_trainer.compat.loss_scale import loss_scale, set_loss_scale
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.models.strategies import holds_whole_state
from tuneguard_trainer.models.trained_state import TrainedState
from tuneguard_trainer.resources.host import shard_count
from tuneguard_trainer.runtime.random_state import RandomState

STATE = "state"
_SCHEDULE = f"{STATE}/schedule.pt"


class PortableCheckpoints:
    def __init__(self, trainer: Trainer, context: Context) -> None:
        self._trainer, self._context = trainer, context
        self.hashed: list[File] = []
        """The large files that this rank wrote in the last save."""

    @contextmanager
    def in_place_of_the_trainers(self) -> Iterator[None]:
        """A job that 0.2.0 began still has Trainer read its checkpoint."""
        trainer, resumed = self._trainer, self._context.resumed
        with ExitStack() as patches:
            if self._context.spec.is_portable:
                patches.enter_context(internals.saving_with(trainer, self._save))
            if resumed and resumed.manifest.is_portable:
                loads = partial(self._load, resumed), partial(self._load_random_state, resumed)
                patches.enter_context(internals.resuming_with(trainer, *loads))
            yield

    def _save(self) -> None:
        trainer, ranks, step = self._trainer, self._context.ranks, self._trainer.state.global_step
        if self._context.reporter.has_committed(step):
            return
        folder, state = self._context.store.folder / f"checkpoint-{step}", TrainedState(trainer)
        (folder / STATE).mkdir(parents=True, exist_ok=True)
        # Ranks that hold the same shard take turns with its tensors.
        shards = shard_count(self._context.spec)
        turns = slice(ranks.rank // shards, None, ranks.size // shards)
        files = {f"{STATE}/optimizer-{ranks.rank}.safetensors": _by_name(state.moments()[turns])}
        if not holds_whole_state(trainer):
            weights = state.weights()[turns] + (state.buffers() if ranks.is_leader else [])
            files[f"{STATE}/weights-{ranks.rank}.safetensors"] = _by_name(weights)
        elif ranks.is_leader:
            files[self._describe_model(state.model, folder)] = state.loadable()
        self.hashed = [write_pieces(folder, path, pieces) for path, pieces in files.items()]
        torch.save(RandomState(ranks.device).as_data(), folder / STATE / f"random-{ranks.rank}.pt")
        if ranks.is_leader:
            torch.save(self._schedule(state), folder / _SCHEDULE)
            trainer.state.save_to_json(folder / TRAINER_STATE_NAME)

    def _describe_model(self, model: Any, folder: Path) -> str:
        """Writes all but the weights that `from_pretrained` needs, and returns the name of their file."""
        self._trainer.processing_class.save_pretrained(folder)
        if isinstance(model, PeftModel):
            model.active_peft_config.save_pretrained(str(folder))
            return "adapter_model.safetensors"
        model.save_pretrained(folder, state_dict={})
        return "model.safetensors"

    def _schedule(self, state: TrainedState) -> dict[str, Any]:
        """All parameter groups of a built-in method have one learning rate."""
        return {
            "shapes": state.shapes(),
            "updates": state.updates(),
            "learning_rate": state.optimizer.param_groups[0]["lr"],
            "scheduler": self._trainer.lr_scheduler.state_dict(),
            "loss_scale": loss_scale(self._trainer),
        }

    def _load(self, checkpoint: Checkpoint) -> None:
        trainer, state = self._trainer, TrainedState(self._trainer)
        saved = torch.load(checkpoint.folder / _SCHEDULE, weights_only=True)
        if differing := sorted(state.shapes().items() ^ saved["shapes"].items()):
            raise BadInput(
                f"{checkpoint.folder} and the model differ in the trained parameter {differing[0][0]}. "
                "Resume the job with the image that wrote the checkpoint"
            )
        with reading_pieces(checkpoint.files_like("*.safetensors")) as reader:
            state.load(reader, saved["updates"])
        groups = state.optimizer.param_groups
        for group in groups:
            group["lr"] = saved["learning_rate"]
        trainer.lr_scheduler.load_state_dict(_for_groups(saved["scheduler"], len(groups)))
        if saved["loss_scale"]:
            set_loss_scale(trainer, saved["loss_scale"])

    def _load_random_state(self, checkpoint: Checkpoint) -> None:
        """A rank that the job did not have then takes the state of one that it had."""
        ranks, count = self._context.ranks, len(checkpoint.files_like(f"{STATE}/random-*.pt"))
        saved = torch.load(checkpoint.folder / STATE / f"random-{ranks.rank % count}.pt", weights_only=True)
        RandomState.from_data(saved, ranks.device).restore()


def _by_name(pieces: Iterable[Piece]) -> dict[str, Piece]:
    return {piece.name: piece for piece in pieces}


def _for_groups(scheduler: dict[str, Any], count: int) -> dict[str, Any]:
    """A scheduler lists its rates by parameter group, and DeepSpeed drops a group that is empty."""
    rates = {name: each[:1] * count for name, each in scheduler.items() if "lr" in name and isinstance(each, list)}
    return scheduler | rates
