"""What differs between DDP, FSDP2 and DeepSpeed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import ParallelismConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import Trainer

from tuneguard.api.base import BadInput
from tuneguard.api.offload import ZERO_OPTIONS, offloaded
from tuneguard.api.spec import Spec
from tuneguard.api.status import Settings
from tuneguard_trainer.compat import sharding
from tuneguard_trainer.runtime.ranks import Ranks

_AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_OWNED_BY_TUNEGUARD = (*_AUTO, "zero_optimization.stage", "bf16.enabled", "fp16.enabled")


def strategy_args(spec: Spec, settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Readies this process for the strategy, and returns its options for TRL's config."""
    distributed = spec.distributed
    if distributed.strategy == "fsdp":
        # Only the leader reads the weights, so that a node holds one copy of them and not eight.
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": True}
        args: dict[str, Any] = {"fsdp": True, "fsdp_config": config | {"cpu_offload": bool(settings.offload)}}
        if distributed.sharding == "hybrid":
            mesh = ParallelismConfig(dp_replicate_size=distributed.nodes, dp_shard_size=spec.ranks_per_node)
            args["parallelism_config"] = mesh
        return args
    if distributed.strategy == "deepspeed":
        os.environ["DS_ACCELERATOR"] = ranks.device.type
        try:
            sharding.start_deepspeed("nccl" if ranks.on_gpu else "gloo")
        except ModuleNotFoundError as error:
            raise BadInput(f"strategy: deepspeed needs the extra tuneguard[deepspeed]: {error}") from error
        # An offload keeps the default, fused AdamW: the plain one needs 8 bytes a parameter more for its update.
        plain = {} if ranks.on_gpu or settings.offload else {"optim": "adamw_torch"}
        return {"deepspeed": deepspeed_config(spec, bool(settings.offload))} | plain
    return {}


def deepspeed_config(spec: Spec, offload: bool = False) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": spec.zero_stage, "reduce_bucket_size": "auto"}
    if spec.zero_stage == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    if offload:
        # torch rounds each block of pinned memory up to a power of two, which can double what the host needs.
        places = offloaded(spec, True).items()
        zero |= {ZERO_OPTIONS[part]: {"device": place, "pin_memory": False} for part, place in places}
    if spec.distributed.offload and not offloaded(spec, True):
        raise BadInput("distributed.offload is true, but distributed.config turns all offloading off. Remove one")
    config: dict[str, Any] = dict.fromkeys(_AUTO, "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": zero}
    # DeepSpeed's own Adam for the host would have to be compiled, and is not the optimizer that was asked for.
    if offload:
        config["zero_force_ds_cpu_optimizer"] = False
    return _overlaid(config, spec.distributed.config or {}, "")


def _overlaid(base: dict[str, Any], overlay: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overlay.items():
        if isinstance(base.get(key), dict):
            if not isinstance(value, dict):
                raise BadInput(f"distributed.config.{prefix}{key} must be an object")
            merged[key] = _overlaid(base[key], value, f"{prefix}{key}.")
        elif prefix + key in _OWNED_BY_TUNEGUARD and value != base[key]:
            raise BadInput(f"distributed.config.{prefix}{key} cannot be set: it follows from the rest of the spec")
        else:
            merged[key] = value
    return merged


def local_shard(parameter: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The part that this rank holds, and the number of elements in the whole."""
    if sharding.is_zero_partitioned(parameter):
        return sharding.zero_shard(parameter)
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter, parameter.numel()


@torch.no_grad()
def has_finite_weights(model: torch.nn.Module, ranks: Ranks) -> bool:
    real = []
    for parameter in (each for each in model.parameters() if each.requires_grad):
        part, whole = local_shard(parameter)
        if sharding.is_zero_partitioned(parameter):  # its last shard is padded, with whatever was in memory
            part = part[: max(whole - ranks.rank * part.numel(), 0)]
        real.append(part)
    return all(ranks.gather(all(bool(part.isfinite().all()) for part in real)))


def parameter_share(spec: Spec, model: torch.nn.Module) -> float:
    """The share of the parameters that this rank holds. The libraries can fall back to whole copies in silence."""
    shards = [local_shard(parameter) for parameter in model.parameters()]
    held, whole = sum(part.numel() for part, _ in shards), sum(size for _, size in shards)
    if spec.ranks > 1 and spec.shards_weights and held >= whole:
        raise RuntimeError(f"strategy: {spec.distributed.strategy} left all {whole:,} parameters on each rank")
    return round(float(held / whole), 4)


def innermost_optimizer(trainer: Trainer) -> Any:
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def optimizer_shards(spec: Spec, model: torch.nn.Module) -> list[tuple[int, torch.dtype]]:
    """For each trainable parameter, how many of its elements this rank's optimizer updates, and in which type."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if spec.zero_stage:
        return [(local_shard(parameter)[1] // spec.ranks, torch.float32) for parameter in trainable]
    return [(local_shard(parameter)[0].numel(), parameter.dtype) for parameter in trainable]


def joined_on_host(tensor: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """As `gathered`, but with no memory of the device, and whole on the leader alone."""
    if not (sharding.is_zero_partitioned(tensor) or isinstance(tensor, DTensor)):
        return tensor
    part, elements = local_shard(tensor)
    parts = ranks.tensors_on_leader(part.detach().to("cpu", copy=True))
    if not parts:
        return part
    # Both cut along the first dimension, in the order of the ranks. ZeRO's padding and a hybrid mesh's copies follow.
    return torch.cat([each.flatten() for each in parts])[:elements].view(sharding.whole_shape(tensor))


@contextmanager
def gathered(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The whole of a tensor that may be sharded. Every rank must ask for the same tensors in the same order."""
    if sharding.is_zero_partitioned(tensor):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([tensor]):
            yield tensor
    else:
        yield tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward one, FSDP leaves the outermost weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def holds_whole_state(trainer: Trainer) -> bool:
    return not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
