"""One rank's part in one attempt, from the volume check to the exported model."""

import logging
import math
from typing import Any

from tuneguard.api.base import BadInput
from tuneguard.api.output import OutputFolder
from tuneguard.api.records import Activity, Launch, Progress
from tuneguard.api.spec import Spec
from tuneguard_trainer.callbacks import CheckpointCallback
from tuneguard_trainer.checkpoints import Checkpoint, CheckpointStore, Origin
from tuneguard_trainer.config import build_config, user_args
from tuneguard_trainer.data.loading import load_data
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.device_memory import device_memory
from tuneguard_trainer.errors import blaming
from tuneguard_trainer.export import export_model
from tuneguard_trainer.methods.optimizer_state import bytes_per_element, drop_state
from tuneguard_trainer.methods.stepping import Stepping
from tuneguard_trainer.methods.table import recipe_for
from tuneguard_trainer.model import find_model
from tuneguard_trainer.needs.preflight import Preflight
from tuneguard_trainer.needs.sizes import sizes_of, trained_dtype
from tuneguard_trainer.private.sharding import allow_float16_on_cpu
from tuneguard_trainer.private.trainers import score_only_trained_tokens
from tuneguard_trainer.push import push_model
from tuneguard_trainer.ranks import Ranks
from tuneguard_trainer.reporter import Reporter
from tuneguard_trainer.safeguards.bundle import Safeguards
from tuneguard_trainer.training_facts import histogram, record_training
from tuneguard_trainer.weights import compute_dtype, keep_master_weights, load_model, read_weights, stop_at_end_of_turn

log = logging.getLogger("tuneguard")

DEFAULT_SEED = 42


def run(launch: Launch, reporter: Reporter) -> None:
    spec, settings, output = launch.job.spec, launch.attempt.settings, OutputFolder(launch.output)
    ranks = Ranks(spec, offload=bool(settings.offload))
    memory = device_memory(ranks.device, spec.device_memory_limit)
    reporter.gauge, reporter.heartbeat.device = memory.measure, "cuda" if ranks.on_gpu else "cpu"
    reporter.heartbeat.has_bf16 = ranks.has_bf16
    reporter.begin(Activity.LOAD)
    dtype = compute_dtype(spec.model, settings, ranks)
    ranks.require_one_volume(output.work)

    store = CheckpointStore(output, launch.job, ranks)
    checkpoint = store.take_over()
    commit = checkpoint.manifest.origin.model_commit if checkpoint else None
    base = ranks.on_leader(lambda: find_model(spec.model, launch.inputs, commit))
    recipe = recipe_for(spec, base)
    args = user_args(spec, recipe)
    tokenizer = base.load_tokenizer(args.get("eos_token"))
    data = load_data(launch, base, tokenizer, ranks)
    origin = Origin(model=base.fingerprint, model_commit=base.named_commit, data=data.train.fingerprint)
    _require_same_origin(checkpoint, origin)

    schedule = schedule_for(spec, len(data.train), args.get("data_seed", args.get("seed", DEFAULT_SEED)))
    schedule.reshuffle = recipe.reshuffle
    first = checkpoint.manifest.step if checkpoint else 0
    reporter.heartbeat.progress = Progress(
        step=first,
        total_steps=schedule.total_steps or 0,
        resumed_from_step=first,
        committed_step=first,
        tokens=checkpoint.manifest.tokens if checkpoint else 0,
        padded_tokens=checkpoint.manifest.padded_tokens if checkpoint else 0,
        max_length=data.train.max_length,
        truncated_tokens=data.train.truncated_tokens,
    )
    reporter.begin(Activity.LOAD)
    log.info("Attempt %d goes on from step %d with %s", launch.attempt.number, first, settings.to_json())

    config = build_config(spec, recipe, settings, schedule, dtype, ranks, store.folder)
    record_training(launch, ranks, config, lambda: histogram(data.train.lengths, data.train.max_length))
    if spec.method == "classification":
        _set_classes(base.config, data.train.classes, tokenizer.pad_token_id)
    preflight, stored = Preflight(launch, ranks, reporter), base.stored_dtype
    preflight.before_loading(base, dtype)
    model = load_model(spec, base, recipe, dtype, ranks, config.seed)
    if data.train.conversational and recipe.task == "CAUSAL_LM":
        stop_at_end_of_turn(model, tokenizer)
    safeguards = Safeguards(launch, ranks, reporter, memory)
    stepping = Stepping(
        launch=launch,
        data=data,
        schedule=schedule,
        ranks=ranks,
        reporter=reporter,
        memory=memory,
        safeguards=safeguards,
        model_fingerprint=origin.model,
    )
    with blaming("The trainer refuses the job", ValueError, ImportError):
        trainer = recipe.trainer(stepping=stepping, model=model, args=config, processing_class=tokenizer)
    keep_master_weights(spec, model)
    trained = trained_dtype(spec, dtype)
    preflight.before_training(sizes_of(model, dtype, stored, trained, bytes_per_element(trainer, trained)))
    trainer.add_callback(preflight)
    score_only_trained_tokens()
    if config.fp16 and not ranks.on_gpu and not spec.zero_stage:
        allow_float16_on_cpu(trainer.accelerator)
    saves = CheckpointCallback(launch, store, origin, ranks, reporter, safeguards.divergence)
    with safeguards.around(trainer, saves, store, checkpoint):
        trainer.train(resume_from_checkpoint=str(checkpoint.folder) if checkpoint else None)
    if trainer.state.global_step != schedule.total_steps:
        raise RuntimeError(f"training stopped at step {trainer.state.global_step} of {schedule.total_steps}")

    reporter.begin(Activity.SAVE, timed=False)
    drop_state(trainer)
    merge_into = (lambda: read_weights(base, recipe, dtype)) if spec.export.merge else None
    export_model(trainer, dtype, output, store, ranks, bool(settings.gather_on_cpu), merge_into)
    if destination := spec.export.push:
        ranks.on_leader(lambda: push_model(output.model, destination))
    reporter.begin(Activity.DONE)
    ranks.close()


def _set_classes(config: Any, classes: list[str], pad_token_id: int) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    config.pad_token_id = pad_token_id  # a decoder classifies at the last token before the padding


def schedule_for(spec: Spec, rows: int, seed: object) -> Schedule:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise BadInput(f"training.args: a seed is a whole number from 0 to {2**32 - 1}, not {seed!r}")
    schedule = Schedule(rows, spec.batch_size, seed if spec.dataset.shuffle else None)
    schedule.total_steps = spec.training.max_steps or math.ceil(spec.training.epochs * len(schedule))
    return schedule


def _require_same_origin(checkpoint: Checkpoint | None, origin: Origin) -> None:
    if checkpoint and (earlier := checkpoint.manifest.origin) != origin:
        changed = "training data" if earlier.data != origin.data else "model"
        raise BadInput(
            f"The {changed} has changed since step {checkpoint.manifest.step} was committed. "
            "Put it back, or start a new job in another output folder"
        )
