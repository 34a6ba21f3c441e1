"""What is known of a script's trainer and model before any batch has run."""

import torch
from torch.utils.data import IterableDataset
from transformers import Trainer

from tuneguard_trainer.compat import script as internals
from tuneguard_trainer.engine.loop import COUPLED_DPO_LOSSES
from tuneguard_trainer.models.activations import pretrained_parts
from tuneguard_trainer.models.strategies import innermost_optimizer
from tuneguard_trainer.resources.sizes import ADAM_STATES, Sizes, sizes_of

_COUPLED_LAYERS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


def _is_trl(trainer: Trainer, *names: str) -> bool:
    # By name, so that a script that does not use TRL does not pay for importing it.
    return any(kind.__name__ in names and kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def has_paired_batches(trainer: Trainer) -> bool:
    return _is_trl(trainer, "DPOTrainer", "RewardTrainer")


def has_trls_pair_loss(trainer: Trainer) -> bool:
    """It is a mean over rows. A measurement could miss that: it is a small difference of large, rounded sums."""
    return has_paired_batches(trainer) and trainer.compute_loss.__module__.startswith("trl.")


def uncut_because(trainer: Trainer) -> str | None:
    """Why slices of a micro-batch would not train as the whole does."""
    if _is_trl(trainer, "KTOTrainer", "BCOTrainer"):
        return "the trainer takes its baseline, such as KTO's KL term, over the rows of a micro-batch"
    if _is_trl(trainer, "DPOTrainer") and (coupled := COUPLED_DPO_LOSSES.intersection(trainer.args.loss_type)):
        return f"DPO's {min(coupled)} loss couples the rows of a micro-batch"
    if method := internals.own_step_method(trainer):
        return f"the trainer has its own {method}, which may do more than find a gradient"
    if _normalizes_batches(trainer):
        return "batch normalization couples the rows of a micro-batch"
    routed = (getattr(each.config, "output_router_logits", False) for each in pretrained_parts(trainer.model))
    if getattr(trainer, "aux_loss_enabled", False) or any(routed):
        return "the experts' auxiliary loss couples the rows of a micro-batch"
    if trainer.args.parallelism_config and trainer.args.parallelism_config.non_data_parallel_size > 1:
        return "its ranks share rows, in tensor, context or sequence parallelism"
    return None


def _normalizes_batches(trainer: Trainer) -> bool:
    return any(isinstance(module, _COUPLED_LAYERS) for module in trainer.model.modules())


def keeps_state(trainer: Trainer) -> bool:
    return bool(internals.own_step_method(trainer)) or _normalizes_batches(trainer)


def loader_workers(trainer: Trainer) -> int:
    """0 for a stream, whose order depends on the number of its workers."""
    return 0 if isinstance(trainer.train_dataset, IterableDataset) else trainer.args.dataloader_num_workers


def limit_loader_workers(trainer: Trainer, most: int) -> None:
    args = trainer.args
    args.dataloader_num_workers = min(args.dataloader_num_workers, most)
    if not args.dataloader_num_workers:  # the loader refuses these without workers
        args.dataloader_persistent_workers, args.dataloader_prefetch_factor = False, None


def float_types(model: torch.nn.Module) -> set[torch.dtype]:
    return {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}


def sizes(trainer: Trainer) -> Sizes:
    """What is not known is taken to be small, so that no script is refused for it."""
    model, optimizer = trainer.model, innermost_optimizer(trainer)
    narrowest = min(float_types(model), key=lambda each: each.itemsize)
    types = (each.dtype for each in model.parameters() if each.requires_grad)
    trained = (
        torch.float32 if trainer.is_deepspeed_enabled else min(types, key=lambda it: it.itemsize, default=narrowest)
    )
    is_adam = isinstance(optimizer, torch.optim.Adam) if optimizer else trainer.args.optim.startswith("adamw_torch")
    return sizes_of(model, narrowest, narrowest, trained, ADAM_STATES * trained.itemsize * is_adam)
