"""Builds a built-in method's trainer, and its config."""

import math
from pathlib import Path

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from tuneguard.api.base import BadInput
from tuneguard.api.status import Settings
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.compat import sharding, token_rows
from tuneguard_trainer.compat.models import leave_casting_to_autocast
from tuneguard_trainer.compat.trainers import NARROW_TILE, narrow_loss_tiles, score_only_trained_tokens
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.engine.slicing.costs import TimeCost
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.loading import keep_master_weights
from tuneguard_trainer.models.strategies import strategy_args
from tuneguard_trainer.resources.storage import keeps_best
from tuneguard_trainer.runtime.errors import as_bad_input
from tuneguard_trainer.runtime.ranks import Ranks

FOLLOWING_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def build_config(
    recipe: Recipe, settings: Settings, schedule: Schedule, dtype: torch.dtype, ranks: Ranks, folder: Path
) -> TrainingArguments:
    """It comes before the model, since it tells transformers whether to shard the weights as they are read."""
    for fault in recipe.misspelt_args():
        raise BadInput(fault)
    spec, args = recipe.spec, dict(recipe.args)
    if spec.dataset.has_held_out and args.get("eval_strategy", "epoch") == "epoch":
        # Counted in steps, an evaluation comes before its step's checkpoint, so a resumed job cannot miss one.
        args |= {"eval_strategy": "steps", "eval_steps": args.get("eval_steps", len(schedule))}
    if recipe.method.best_metric != "loss" and args.get("lr_scheduler_type") in FOLLOWING_A_METRIC:
        args.setdefault("metric_for_best_model", recipe.method.best_metric)
    if keeps_best(spec):  # Trainer takes more to be better, unless the metric is a loss
        metric = args.setdefault("metric_for_best_model", recipe.method.best_metric)
        args.setdefault("greater_is_better", not metric.endswith(("loss", "mae", "clipped_ratio", "zero_std")))
    args.pop("assistant_only_loss", None)  # it is in the labels already, and TRL refuses it for tokenized rows
    mixed = spec.model.master_weights
    owned = {
        "output_dir": str(folder),
        "per_device_train_batch_size": max(spec.batch_size // spec.ranks, 2),  # unused, but KTO refuses 1
        "max_steps": schedule.total_steps,
        "activation_checkpointing": settings.activation_checkpointing,
        "bf16": mixed and dtype is torch.bfloat16,
        "fp16": dtype is torch.float16,
        "use_cpu": not ranks.on_gpu,
        "save_strategy": "no",  # the engine asks for each save
        "logging_nan_inf_filter": False,
    }
    if spec.training.learning_rate is not None:
        owned["learning_rate"] = spec.training.learning_rate
    defaults = {"report_to": "none", "disable_tqdm": True, "logging_steps": 10} | strategy_args(spec, settings, ranks)
    with as_bad_input("training.args", ValueError, TypeError):
        config = recipe.method.config(**defaults | args | owned | dict(recipe.method.owned_args(spec)))
    if spec.distributed.strategy == "fsdp" and not ranks.on_gpu:
        sharding.allow_fsdp_on_cpu()
    return config


def build_trainer(
    recipe: Recipe, config: TrainingArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, on_gpu: bool
) -> SlicedTrainer:
    """Its slices are padded, until the model is known to take flat ones."""
    spec = recipe.spec
    rows = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})  # the libraries want some, and never train on them
    with as_bad_input("The trainer refuses the job", ValueError, ImportError):
        trainer = recipe.method.trainer(
            model=model, args=config, processing_class=tokenizer, train_dataset=rows, eval_dataset=rows
        )
    keep_master_weights(spec, model)
    score_only_trained_tokens()
    token_rows.show_bias()
    narrow_loss_tiles(not on_gpu and recipe.base.vocabulary > NARROW_TILE)
    if config.fp16 and config.use_cpu and not spec.zero_stage:  # DeepSpeed casts the weights in place of each operation
        sharding.allow_float16_on_cpu(trainer.accelerator)
    if trainer.accelerator.native_amp and not spec.zero_stage:
        leave_casting_to_autocast(model)
    hidden_size = getattr(model.config.get_text_config(), "hidden_size", math.inf)
    trainer.time_cost = TimeCost.on(on_gpu, spec.distributed.strategy != "ddp" and spec.ranks > 1, hidden_size)
    trainer.layout = trainer.padded_layout
    return trainer
