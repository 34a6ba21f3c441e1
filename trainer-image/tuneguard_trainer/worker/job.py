"""One rank's part in one attempt, from the volume check to the exported model."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from tuneguard.api.launch import Launch
from tuneguard.api.quantity import amount
from tuneguard.api.records import Activity
from tuneguard_trainer.builder.data import load_data, open_data
from tuneguard_trainer.builder.layout import settle_layout
from tuneguard_trainer.builder.recipe import Recipe, recipe_for
from tuneguard_trainer.builder.trainer import build_config, build_trainer
from tuneguard_trainer.checkpoints.store import RULES, Origin
from tuneguard_trainer.checks.job import examine, summary
from tuneguard_trainer.checks.libraries import unused_kernels
from tuneguard_trainer.data.rows import Data, Prepared
from tuneguard_trainer.engine.best import go_back_to_best, is_out_of_patience, step_it_stopped_at
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.engine import Engine
from tuneguard_trainer.engine.facts import histogram, record_training
from tuneguard_trainer.engine.new_length import require_room_for_resumed
from tuneguard_trainer.engine.optimizer_state import bytes_per_element
from tuneguard_trainer.engine.rehearsal import Rehearsal
from tuneguard_trainer.engine.sizing import Sizer
from tuneguard_trainer.engine.trainer import SlicedTrainer
from tuneguard_trainer.models.adapters import lora_in_effect
from tuneguard_trainer.models.base import CAUSAL_LM, SEQ_CLS, find_model
from tuneguard_trainer.models.export_check import SAMPLE_TOKENS, ExportCheck, is_adapter, trained_logits
from tuneguard_trainer.models.generation import stop_at_end_of_turn
from tuneguard_trainer.models.loading import compute_dtype, load_model, read_with_adapter
from tuneguard_trainer.models.long_rows import Thrift, remedies_for, remedies_in
from tuneguard_trainer.models.quantized_shards import hand_over_bytes
from tuneguard_trainer.models.strategies import innermost_optimizer
from tuneguard_trainer.plan.forecast import Forecast, Forecaster
from tuneguard_trainer.plan.room import HostShare, Limit, Limits
from tuneguard_trainer.resources.preflight import Preflight
from tuneguard_trainer.resources.sizes import Sizes, sizes_of, trained_dtype
from tuneguard_trainer.rollout.frozen import count_parameters, find_reward_models
from tuneguard_trainer.rollout.scoring import Scorer
from tuneguard_trainer.runtime.errors import as_bad_input
from tuneguard_trainer.runtime.heartbeat import Reporter
from tuneguard_trainer.runtime.host_memory import HostMemory
from tuneguard_trainer.worker.origin import origin_of, require_readable, reward_digests

log = logging.getLogger("tuneguard")

CLASSIFIED_ROWS = 5
"""A classifier gives one answer for a row, where a language model gives one for each token."""


def run(launch: Launch, reporter: Reporter) -> None:
    forecaster = Forecaster(launch.mailbox) if os.environ["RANK"] == "0" else None
    context = Context.open(launch, reporter)
    spec, settings, ranks = context.spec, launch.attempt.settings, context.ranks
    recipe, data, origin = _read_job(context)
    reward_models = find_reward_models(spec, launch.inputs, origin.rewards)
    if spec.zero_stage and recipe.base.adapter_tokens:  # which the spec does not show
        reporter.cannot_shard_further()
    base, schedule = recipe.base, recipe.schedule(len(data.train))
    steps, length = schedule.total_steps or 0, data.train.max_length
    require_room_for_resumed(context, steps)
    context.report_start(total_steps=steps, max_length=length, truncated_tokens=data.train.truncated_tokens)
    first, schedule.total_steps = reporter.progress.step, step_it_stopped_at(context) or steps
    log.info("Attempt %d goes on from step %d with %s", launch.attempt.number, first, settings.to_json())

    dtype, stored = compute_dtype(spec.model, settings, ranks), base.stored_dtype
    config = build_config(recipe, settings, schedule, dtype, ranks, context.store.folder)
    record_training(launch, ranks, config, lambda: histogram(data.train.lengths, length), lora_in_effect(spec, base))
    preflight = Preflight(launch, ranks, reporter)
    preflight.before_loading(base, dtype)
    limits = _limits(context, preflight)
    if forecaster:
        forecaster.ask(replace(recipe, reward_parameters=count_parameters(reward_models)), data, context, dtype, limits)
    recipe.configure_head(data.classes, recipe.tokenizer.pad_token_id)
    model = load_model(spec, base, recipe.method.kind, dtype, ranks, config.seed, recipe.strict)
    if data.train.conversational and recipe.method.kind is CAUSAL_LM:
        stop_at_end_of_turn(model, recipe.tokenizer, base.stop_tokens(recipe.tokenizer))
    forecast = ranks.on_leader(forecaster.answer if forecaster else Forecast)
    if config.ddp_find_unused_parameters is None and forecast.uses_every_weight:
        config.ddp_find_unused_parameters = False  # with an adapter, DDP would search the graph after every slice
    trainer = build_trainer(recipe, config, model, recipe.tokenizer, ranks.on_gpu)
    if spec.rewards:
        trainer.scorer = Scorer(trainer, context, base, reward_models, dtype)

    trained = trained_dtype(spec, dtype)
    with as_bad_input("training.args.optim", ValueError, ImportError):
        sizes = sizes_of(model, dtype, stored, trained, bytes_per_element(trainer, trained))
    told = summary(recipe, sizes.trained, sizes.trained + sizes.frozen, steps)
    log.info("%s", told)
    for offer in unused_kernels(spec) if ranks.on_gpu else ():
        log.info("%s", offer)
    reporter.will_train(told)
    context.share_warnings()
    preflight.before_training(sizes)

    if spec.shards_quantized:
        hand_over_bytes(model, ranks.device)
    engine = Engine(trainer, context, origin, preflight)
    engine.loop.thrift = Thrift(remedies_in(settings))
    reporter.model_takes(remedies_for(trainer))
    trainer.add_callback(sizer := Sizer(engine, forecast.cost, preflight.share_of_rank))
    if spec.recovery.rehearse:
        trainer.add_callback(Rehearsal(trainer, context, sizer))
    trainer.train_on(engine, data, schedule, partial(settle_layout, recipe, trainer, dtype), dtype)
    last, has_no_patience = trainer.state.global_step, is_out_of_patience(spec, trainer.state)
    if last != steps and not has_no_patience:
        raise RuntimeError(f"training stopped at step {last} of {steps}")
    reporter.exports(go_back_to_best(trainer, context) if spec.training.keep_best else last)

    innermost_optimizer(trainer).state.clear()  # the last step is committed, and the export has use for its memory
    HostMemory().give_back_unused()
    merge_from = partial(read_with_adapter, spec, base, recipe.method.kind, dtype) if spec.export.merge else None
    engine.export(dtype, _export_check(trainer, recipe, sizes, preflight), merge_from)
    reporter.begin(Activity.DONE)
    ranks.close()


def _read_job(context: Context) -> tuple[Recipe, Data, Origin]:
    """The leader finds the model, checks the job and tokenizes its rows. The other ranks take its word."""
    launch, spec, resumed = context.launch, context.spec, context.resumed
    require_readable(resumed, spec)
    begun, length = resumed.manifest.origin if resumed else None, launch.attempt.settings.max_length
    base = context.ranks.on_leader(lambda: find_model(spec.model, launch.inputs, begun.model_commit if begun else None))
    recipe = recipe_for(spec, base, strict=begun is None or begun.rules >= RULES)

    def examined() -> tuple[list[Prepared], list[Prepared], Origin]:
        cache = context.output.work / "tokens"
        read_data = partial(load_data, recipe, launch.inputs, cache, length, launch.job.metadata.uid, begun)
        # A model's own code runs once, when its weights are loaded. The adapter's targets are checked then too.
        builds = bool(spec.lora) and not base.trust_remote_code and not resumed
        data, _ = examine(recipe, read_data, launch.inputs, build_model=builds)
        origin = origin_of(base, data.train.fingerprint, resumed, reward_digests(spec, launch.inputs, resumed))
        return data.train.parts, data.eval.parts if data.eval else [], origin

    trained, evaluated, origin = context.ranks.on_leader(examined)
    return recipe, open_data(recipe, trained, evaluated, length), origin


def _limits(context: Context, preflight: Preflight) -> Limits:
    """The memory that is there, on the rank that has the least. Other processes may hold a part of a GPU."""
    ranks, cap = context.ranks, amount(context.spec.device_memory_limit or 0)
    caps = [Limit(cap, is_cap=True)] if cap else []
    if ranks.on_gpu:
        return [*caps, Limit(min(ranks.gather(torch.cuda.mem_get_info(ranks.device)[0])), is_cap=False)]
    return [*caps, HostShare(preflight.share_for_tensors)]


def _export_check(trainer: SlicedTrainer, recipe: Recipe, sizes: Sizes, preflight: Preflight) -> ExportCheck:
    base, kind, dtype, train = recipe.base, recipe.method.kind, sizes.compute, trainer.data.train

    def load(folder: Path) -> PreTrainedModel:
        if is_adapter(folder):
            return read_with_adapter(recipe.spec, base, kind, dtype, folder, trainer.engine.context.ranks)
        return kind.auto_class.from_pretrained(folder, trust_remote_code=base.trust_remote_code)

    taken = train.take(list(range(min(len(train), CLASSIFIED_ROWS if kind is SEQ_CLS else 1))))
    rows = [row.first.window(0, SAMPLE_TOKENS, keep_ends=True).input_ids for row in taken]
    has_room = preflight.has_room_for(sizes.base * dtype.itemsize + sizes.exported_bytes)
    return ExportCheck(rows, trained_logits(trainer, rows), dtype, load, has_room)
