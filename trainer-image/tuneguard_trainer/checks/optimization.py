"""Builds the job's schedule and an Adam around one number, so that the libraries' own checks run."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainingArguments, get_scheduler

from tuneguard_trainer.builder.trainer import FOLLOWING_A_METRIC
from tuneguard_trainer.runtime.user_warnings import warn

_ADAM = ("adam_beta1", "adam_beta2", "adam_epsilon")


def optimization_faults(args: dict[str, Any], learning_rate: float) -> Iterator[str]:
    yield from _adam_faults(args)
    name, options = args.get("lr_scheduler_type", "linear"), args.get("lr_scheduler_kwargs")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=learning_rate)
    try:
        get_scheduler(name, optimizer, 1, 10**9, scheduler_specific_kwargs=options and dict(options))
    except (TypeError, ValueError) as error:
        yield f"training.args.lr_scheduler_kwargs does not suit the {name} schedule: {error}"
    if args.get("warmup_steps") and name in ("constant", *FOLLOWING_A_METRIC):
        advice = ". Use constant_with_warmup" * (name == "constant")
        warn(f"training.args.warmup_steps has no effect: the {name} schedule has no warm-up{advice}.")
    if options and name in ("constant", "constant_with_warmup"):
        warn(f"training.args.lr_scheduler_kwargs has no effect: the {name} schedule has no options.")


def _adam_faults(args: dict[str, Any]) -> Iterator[str]:
    for name in sorted(args.keys() & _ADAM):
        first, second, epsilon = (float(args[it] if it == name else getattr(TrainingArguments, it)) for it in _ADAM)
        try:
            torch.optim.AdamW([torch.zeros(1)], betas=(first, second), eps=epsilon)
        except ValueError as error:
            yield f"training.args.{name}: {error}"
