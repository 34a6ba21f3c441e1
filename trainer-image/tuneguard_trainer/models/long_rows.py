"""The remedies tileLayers and offloadActivations: the same arithmetic, with less of a long row in memory at a time."""

import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Trainer

from tuneguard.api.spec import Remedy
from tuneguard.api.status import Settings
from tuneguard_trainer.compat.models import around_each_checkpoint
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.compat.sharding import is_zero_partitioned
from tuneguard_trainer.compat.trainers import short_loss_tiles

TILES = 8
Fetch = Callable[[], torch.Tensor]


def remedies_in(settings: Settings) -> list[Remedy]:
    flags = {Remedy.TILE_LAYERS: settings.tile_layers, Remedy.OFFLOAD_ACTIVATIONS: settings.offload_activations}
    return [remedy for remedy, is_set in flags.items() if is_set]


def remedies_for(trainer: Trainer) -> list[Remedy]:
    """torch.compile would compile the changed layers for each new length."""
    if trainer.args.torch_compile:
        return []
    asked = trainer.args.activation_checkpointing_kwargs or {}
    offloads = asked.get("offload") and trainer.args.device.type == "cuda"
    return [Remedy.TILE_LAYERS] * bool(_mlps(trainer.model)) + [Remedy.OFFLOAD_ACTIVATIONS] * (not offloads)


def _stow(tensor: torch.Tensor) -> Fetch:
    """Not in pinned memory, of which torch would keep a block for each new length."""
    if tensor.is_cuda:
        return partial(tensor.to("cpu").to, tensor.device)
    file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the graph does
    torch.save(tensor, file)

    def fetch() -> torch.Tensor:
        file.seek(0)
        loaded: torch.Tensor = torch.load(file, weights_only=True)
        return loaded

    weakref.finalize(fetch, file.close)
    return fetch


@dataclass(frozen=True)
class Thrift:
    remedies: Collection[Remedy] = ()
    stow: Callable[[torch.Tensor], Fetch] = _stow
    """Takes an activation off the device."""

    @contextmanager
    def applied_to(self, model: torch.nn.Module) -> Iterator[None]:
        """The block must hold the backward pass too, which runs the layers again."""
        with ExitStack() as patches:
            if Remedy.TILE_LAYERS in self.remedies:
                patches.enter_context(short_loss_tiles())
                for mlp in _mlps(model):
                    patches.enter_context(overriding(mlp, forward=partial(_in_tiles, mlp, mlp.forward)))
            if Remedy.OFFLOAD_ACTIVATIONS in self.remedies:
                patches.enter_context(around_each_checkpoint(model, self._stowing))
            yield

    def _stowing(self) -> AbstractContextManager[None]:
        def pack(tensor: torch.Tensor) -> Fetch:
            # A mask or a table of positions is shared by all layers, and stays on the device in any case.
            return self.stow(tensor.detach()) if tensor.requires_grad and tensor.numel() else tensor.detach

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch())


def _mlps(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those of transformers, which are known to treat each token by itself. A router or a convolution does not."""

    def is_mlp(module: torch.nn.Module) -> bool:
        kind, parts = type(module), " ".join(name for name, _ in module.named_children())
        is_named = kind.__module__.startswith("transformers.models.") and kind.__name__.endswith(("MLP", "ActDense"))
        return is_named and not any(word in parts for word in ("expert", "router", "conv"))

    return list(filter(is_mlp, model.modules()))


def _in_tiles(mlp: torch.nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if len(inputs) != 1 or options or not inputs[0].numel():
        return forward(*inputs, **options)
    # Each call gathers ZeRO-3's weights, so all ranks must make as many, even with no token for some.
    count = TILES if any(map(is_zero_partitioned, mlp.parameters())) else min(TILES, inputs[0].shape[-2])
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([run(tile.contiguous()) for tile in inputs[0].tensor_split(count, dim=-2)], dim=-2)
