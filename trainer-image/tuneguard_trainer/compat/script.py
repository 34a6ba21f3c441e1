"""The internals of a trainer that a user's script has built. tests/training/test_script_*.py depend on each."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftModel
from transformers import PreTrainedModel, Trainer

from tuneguard_trainer.compat import sharding
from tuneguard_trainer.compat.overriding import overriding


def own_step_method(trainer: Trainer) -> str | None:
    """A method of the step that the trainer overrides. TRL's `training_step` for offloading only wraps Trainer's."""
    plain = ("transformers.", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "trl.trainer.reward_trainer")
    for name in ("training_step", "_prepare_inputs"):
        if not getattr(getattr(trainer, name), "__module__", "").startswith(plain):
            return name
    return None


def rebuild_accelerator(trainer: Trainer, changes: dict[str, Any], fsdp_on_cpu: bool) -> None:
    """Makes the trainer what it would be, had its arguments held `changes` from the start."""
    args = trainer.args
    for name, value in changes.items():
        setattr(args, name, value)
    del args._setup_devices
    args.__post_init__()
    if fsdp_on_cpu:
        sharding.allow_fsdp_on_cpu()
    trainer.create_accelerator_and_postprocess()


def inherit_layer_names(model: Any, parts: list[Any]) -> None:
    """FSDP shards layer by layer only if the outermost model names its layers, and a wrapper class does not."""
    if not getattr(model, "_no_split_modules", None):
        present = {type(module).__name__ for module in model.modules()}
        model._no_split_modules = sorted({name for part in parts for name in part._no_split_modules or ()} & present)


def count_items(trainer: Trainer, inputs: Any) -> Any:
    return trainer._get_num_items_in_batch([inputs], trainer.args.device) if isinstance(inputs, Mapping) else None


def counting_items_as(trainer: Trainer, items: Any) -> AbstractContextManager[None]:
    """An evaluation divides by the count of labels in the batch that it is given. A slice needs its whole batch's."""
    return overriding(trainer, _get_num_items_in_batch=lambda *_: items)


def on_device(trainer: Trainer, inputs: dict[str, Any]) -> dict[str, Any]:
    return cast(dict[str, Any], trainer._prepare_inputs(inputs))


def training_loss(trainer: Trainer, model: Any, inputs: dict[str, Any], items: Any) -> torch.Tensor:
    with trainer.compute_loss_context_manager():
        return cast(torch.Tensor, trainer.compute_loss(model, on_device(trainer, inputs), num_items_in_batch=items))


@contextmanager
def measuring(trainer: Trainer, model: Any, training: bool = False) -> Iterator[None]:
    """Leaves no trace in gradients, random numbers or TRL's metrics. Dropout is off, unless `training`."""
    device, modes = trainer.args.device, {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for name in ("_metrics", "_total_train_tokens"):
            if hasattr(trainer, name):
                stack.enter_context(overriding(trainer, **{name: copy.deepcopy(getattr(trainer, name))}))
        model.train(training)
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


@contextmanager
def checkpointing_in(trainer: Trainer, folder: Path, is_committed: Callable[[int], bool]) -> Iterator[None]:
    """Trainer's checkpoints go to `folder`. The script's `output_dir` stays as it is, for whatever else it writes."""
    save, save_checkpoint, run_epoch = trainer._save, trainer._save_checkpoint, trainer._run_epoch

    def save_once(*args: Any, **options: Any) -> None:
        if not is_committed(trainer.state.global_step):  # a step's end and its epoch's end can both ask
            save_checkpoint(*args, **options)

    def run_unless_finished(*args: Any, **options: Any) -> None:
        # Resumed from its last step in the middle of an epoch, Trainer would take one step more.
        if trainer.state.global_step < trainer.state.max_steps:
            run_epoch(*args, **options)

    def save_distinct(output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        # Trainer hands a plain module's tensors to safetensors, which refuses any that share memory, as T5's do.
        tensors = trainer.model.state_dict() if state_dict is None else state_dict
        names = {(each.data_ptr() or name, each.shape): name for name, each in reversed(tensors.items())}
        save(output_dir, {name: tensors[name].contiguous() for name in names.values()})

    replaced: dict[str, object] = {"_save_checkpoint": save_once, "_run_epoch": run_unless_finished}
    if not isinstance(trainer.model, PreTrainedModel | PeftModel) and type(trainer)._save is Trainer._save:
        trainer._save = save_distinct  # for good, since the script may call save_model afterwards
        replaced["_issue_warnings_after_load"] = lambda result: None  # it reads a PreTrainedModel's attributes
    with overriding(trainer, _get_output_dir=lambda trial: str(folder), **replaced):
        yield
