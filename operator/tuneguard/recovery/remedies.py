"""Which remedies can help with a verdict, in what order, and what each one changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tuneguard.api.offload import offloaded
from tuneguard.api.quantity import amount, readable
from tuneguard.api.records import Activity, SliceShape, Stage
from tuneguard.api.spec import Remedy, Spec
from tuneguard.api.status import GPU_OOM, OUT_OF_MEMORY, Cause, Settings
from tuneguard.recovery.budget import share_to_keep
from tuneguard.recovery.case import Case
from tuneguard.recovery.topology import sharded_further, strategy_name, topology_of

IN_STEP_REMEDIES = (Remedy.REDUCE_BATCH, Remedy.ACTIVATION_CHECKPOINTING)
"""Those that need no relaunch."""
MEMORY_GROWTH, SHM_GROWTH = 1.5, 4
HEADROOM = 1.1
"""Above a need that was worked out, and not measured."""
# /dev/shm counts towards the memory limit. This bounds it where there is none.
MAX_SHM_BYTES = 64 * 2**30


@dataclass(frozen=True)
class Treatment:
    remedy: Remedy
    settings: Settings
    phrase: str
    """Ends the sentence "Resuming from step 150 ..."."""


def memory_limit(spec: Spec, settings: Settings) -> int | None:
    """The trainer's memory limit in bytes: the spec's, or the one that raiseMemory set if that is higher."""
    asked = spec.resources.limits.get("memory")
    return None if asked is None else max(amount(asked), amount(settings.memory_limit or 0))


def _changed(case: Case, remedy: Remedy, phrase: str, **changes: object) -> Treatment:
    return Treatment(remedy, case.settings.model_copy(update=changes), phrase)


def _expandable_segments(case: Case) -> Treatment | None:
    remedy = Remedy.EXPANDABLE_SEGMENTS
    withdrawn = any(attempt.remedy is remedy or attempt.settings.expandable_segments for attempt in case.attempts)
    if case.verdict.cause not in GPU_OOM or case.settings.expandable_segments or withdrawn:
        return None
    return _changed(case, remedy, "with expandable segments", expandable_segments=True)


def _reduce_batch(case: Case) -> Treatment | None:
    if case.slice and case.stage:
        return _reduce_stage(case, case.slice)
    if case.slice is None or case.slice.rows == 1:
        return None
    if case.spec.is_script:
        return _reduce_rows(case, case.slice)
    evaluating = case.activity is Activity.EVAL
    current = eval_token_budget(case.settings) if evaluating else case.settings.token_budget
    if current == 1:
        return None
    budget = max(int(min(case.slice.tokens, current) * share_to_keep(case, case.slice)), 1)
    if evaluating:
        phrase = f"with at most {budget:,} tokens an evaluation slice"
        return _changed(case, Remedy.REDUCE_BATCH, phrase, eval_token_budget=budget)
    # A longer row runs alone, and must not keep as many activations as have just failed.
    above = budget if case.slice.recomputes is False else case.settings.recompute_above
    phrase = f"with at most {budget:,} tokens a slice"
    return _changed(case, Remedy.REDUCE_BATCH, phrase, token_budget=budget, recompute_above=above)


def _reduce_stage(case: Case, failed: SliceShape) -> Treatment | None:
    """Once generation has a budget, it also leaves the weights sharded. That can make room for a single row."""
    generating = failed.stage is Stage.GENERATION
    field = "generation_budget" if generating else "scoring_budget"
    current = getattr(case.settings, field)
    if current == 1 or (failed.rows == 1 and not (generating and current is None and case.spec.shards_weights)):
        return None
    budget = max(int(min(failed.tokens, current or failed.tokens) * share_to_keep(case, failed)), 1)
    phrase = f"with at most {budget:,} tokens a {failed.stage} slice"
    return _changed(case, Remedy.REDUCE_BATCH, phrase, **{field: budget})


def _reduce_rows(case: Case, failed: SliceShape) -> Treatment | None:
    """A script's collator has padded its rows already, so its slices are bounded in rows and not in tokens."""
    evaluating = case.activity is Activity.EVAL
    field = "eval_micro_batch_size" if evaluating else "micro_batch_size"
    current = min(failed.rows, getattr(case.settings, field) or failed.rows)
    if current == 1 or case.script is None or case.script.uncut_because:
        return None
    rows = math.ceil(current * share_to_keep(case, failed))
    phrase = f"with at most {rows:,} {'row' if rows == 1 else 'rows'} {'an evaluation' if evaluating else 'a'} slice"
    return _changed(case, Remedy.REDUCE_BATCH, phrase, **{field: rows})


def eval_token_budget(settings: Settings) -> int:
    return min(settings.eval_token_budget or settings.token_budget, settings.token_budget)


def _activation_checkpointing(case: Case) -> Treatment | None:
    if case.slice and case.slice.recomputes is False:
        most = int(case.slice.tokens * share_to_keep(case, case.slice))
        phrase = f"with activation checkpointing in slices of more than {most:,} tokens"
        return _changed(case, Remedy.ACTIVATION_CHECKPOINTING, phrase, recompute_above=most)
    if case.settings.activation_checkpointing:
        return None
    if case.spec.is_script and not (case.script and case.script.can_checkpoint_activations):
        return None
    phrase = "with activation checkpointing"
    return _changed(case, Remedy.ACTIVATION_CHECKPOINTING, phrase, activation_checkpointing=True)


def _limit_that_holds(case: Case, needed: int) -> int | None:
    """In MiB, if the job's own limit is what is short, and it may have more."""
    current, most = memory_limit(case.spec, case.settings), amount(case.spec.recovery.max_memory or 0)
    mebibytes = min(int(needed * HEADROOM), most) // 2**20
    return mebibytes if current and current < needed <= mebibytes * 2**20 else None


def _with_memory(case: Case, mebibytes: int) -> Treatment:
    phrase = f"with a memory limit of {readable(mebibytes * 2**20)}"
    return _changed(case, Remedy.RAISE_MEMORY, phrase, memory_limit=f"{mebibytes}Mi")


def _raise_memory(case: Case) -> Treatment | None:
    if case.verdict.needed:
        enough = _limit_that_holds(case, case.verdict.needed)
        return _with_memory(case, enough) if enough else None
    current, most = memory_limit(case.spec, case.settings), case.spec.recovery.max_memory
    at_the_limit = case.verdict.killed or (case.verdict.cause is Cause.SHM_EXHAUSTED and not case.spec.shm_volume)
    if not at_the_limit or not current or most is None:
        return None
    mebibytes = min(int(current * MEMORY_GROWTH), amount(most)) // 2**20
    return _with_memory(case, mebibytes) if mebibytes * 2**20 > current else None


def _truncate(case: Case) -> Treatment | None:
    if case.slice is None or case.spec.is_script:  # only a script knows which of its tokens may go
        return None
    failed = min(case.slice.length, case.settings.max_length)
    length = max(failed // 2, case.min_length)
    if length >= failed:
        return None
    # Shorter rows must not join into a slice as large as the one that has just failed.
    budget = min(case.settings.token_budget, case.slice.rows * length)
    rows = "each prompt with its answer" if case.spec.longest_answer else "rows"
    phrase = f"with {rows} cut to {length:,} tokens, which changes the result"
    return _changed(case, Remedy.TRUNCATE, phrase, max_length=length, token_budget=budget)


def _shard(case: Case) -> Treatment | None:
    further, heartbeat = sharded_further(case.spec), case.verdict.heartbeat
    if further is None or case.settings.shard is not None:
        return None
    if not (heartbeat and heartbeat.can_shard_further and heartbeat.progress and heartbeat.progress.portable):
        return None
    phrase = f"with the model sharded over all {further.ranks:,} ranks by {strategy_name(topology_of(further))}"
    return _changed(case, Remedy.SHARD, phrase, shard=True, sharded_from=strategy_name(topology_of(case.spec)))


def _model_takes(case: Case, remedy: Remedy) -> bool:
    return bool(case.slice and case.verdict.heartbeat and remedy in case.verdict.heartbeat.model_takes)


def _tile_layers(case: Case) -> Treatment | None:
    if case.settings.tile_layers is not None or not _model_takes(case, Remedy.TILE_LAYERS):
        return None
    return _changed(case, Remedy.TILE_LAYERS, "with the MLPs and the loss run over pieces of a row", tile_layers=True)


def _offload_activations(case: Case) -> Treatment | None:
    remedy, settings = Remedy.OFFLOAD_ACTIVATIONS, case.settings
    if settings.offload_activations is not None or not (
        settings.activation_checkpointing and _model_takes(case, remedy)
    ):
        return None
    place = "host memory" if case.verdict.cause in GPU_OOM else "temporary files"
    return _changed(case, remedy, f"with the layers' inputs kept in {place}", offload_activations=True)


def could_offload(case: Case) -> bool:
    """Whether it would take anything off the GPU, given host memory enough."""
    if case.verdict.cause not in GPU_OOM or (case.spec.is_script and not (case.script and case.script.can_offload)):
        return False
    return offloaded(case.spec, True) != offloaded(case.spec, bool(case.settings.offload))


def _offload(case: Case) -> Treatment | None:
    if not could_offload(case):
        return None
    weights = "the weights and " * ("weights" in offloaded(case.spec, True))
    phrase, room = f"with {weights}the optimizer's state in host memory", case.host_room
    if room is None or room.with_offload <= room.available:
        return _changed(case, Remedy.OFFLOAD, phrase, offload=True)
    enough = _limit_that_holds(case, room.with_offload)
    if enough is None or not case.spec.recovery.allows(Remedy.RAISE_MEMORY):
        return None
    phrase += f", and a memory limit of {readable(enough * 2**20)}"
    return _changed(case, Remedy.OFFLOAD, phrase, offload=True, memory_limit=f"{enough}Mi")


def _gather_on_cpu(case: Case) -> Treatment | None:
    if case.verdict.cause not in GPU_OOM or case.settings.gather_on_cpu:
        return None
    return _changed(case, Remedy.GATHER_ON_CPU, "with the weights gathered in host memory", gather_on_cpu=True)


def _fewer_loader_workers(case: Case) -> Treatment | None:
    """The built-in methods read memory-mapped tokens, and have no workers."""
    current = case.script.loader_workers if case.script else 0
    if case.settings.loader_workers is not None:
        current = min(current, case.settings.loader_workers)
    if current <= 0:
        return None
    phrase = f"with {current // 2} of its {current} loader workers"
    return _changed(case, Remedy.FEWER_LOADER_WORKERS, phrase, loader_workers=current // 2)


def _larger_shm(case: Case) -> Treatment | None:
    """The default /dev/shm is as large as the memory limit already. Only one that the spec has sized can be smaller."""
    try:
        asked = amount((case.spec.shm_volume or {})["emptyDir"]["sizeLimit"])
    except (KeyError, TypeError, ValueError):
        return None
    current = max(asked, amount(case.settings.shm_size or 0))
    mebibytes = min(max(current, 2**24) * SHM_GROWTH, memory_limit(case.spec, case.settings) or MAX_SHM_BYTES) // 2**20
    if mebibytes * 2**20 <= current:
        return None
    phrase = f"with a /dev/shm of {readable(mebibytes * 2**20)}"
    return _changed(case, Remedy.LARGER_SHM, phrase, shm_size=f"{mebibytes}Mi")


def _bf16(case: Case) -> Treatment | None:
    if not case.in_float16 or not (case.verdict.heartbeat and case.verdict.heartbeat.has_bf16):
        return None
    return _changed(case, Remedy.BF16, "in bfloat16 in place of float16, which changes the result", bf16=True)


_REMEDIES: dict[Remedy, Callable[[Case], Treatment | None]] = {
    Remedy.EXPANDABLE_SEGMENTS: _expandable_segments,
    Remedy.REDUCE_BATCH: _reduce_batch,
    Remedy.ACTIVATION_CHECKPOINTING: _activation_checkpointing,
    Remedy.RAISE_MEMORY: _raise_memory,
    Remedy.TRUNCATE: _truncate,
    Remedy.SHARD: _shard,
    Remedy.TILE_LAYERS: _tile_layers,
    Remedy.OFFLOAD_ACTIVATIONS: _offload_activations,
    Remedy.OFFLOAD: _offload,
    Remedy.GATHER_ON_CPU: _gather_on_cpu,
    Remedy.FEWER_LOADER_WORKERS: _fewer_loader_workers,
    Remedy.LARGER_SHM: _larger_shm,
    Remedy.BF16: _bf16,
}
# Remedies that keep the result come first, and among them those that cost the least time. Loading, the optimizer and
# saving involve no slice.
_LESS_STATE = [Remedy.SHARD, Remedy.OFFLOAD, Remedy.RAISE_MEMORY]
_MORE_ROOM = [Remedy.EXPANDABLE_SEGMENTS, Remedy.SHARD, Remedy.RAISE_MEMORY, Remedy.TILE_LAYERS]
_BY_ACTIVITY = {
    Activity.TRAIN: [
        *(Remedy.REDUCE_BATCH, Remedy.ACTIVATION_CHECKPOINTING, *_MORE_ROOM),
        *(Remedy.OFFLOAD_ACTIVATIONS, Remedy.OFFLOAD, Remedy.TRUNCATE),
    ],
    Activity.REFERENCE: [Remedy.REDUCE_BATCH, *_MORE_ROOM, Remedy.OFFLOAD, Remedy.TRUNCATE],
    Activity.EVAL: [Remedy.REDUCE_BATCH, *_MORE_ROOM, Remedy.OFFLOAD],
    Activity.SCRIPT: [Remedy.EXPANDABLE_SEGMENTS, Remedy.RAISE_MEMORY],
    Activity.LOAD: _LESS_STATE,
    Activity.OPTIMIZER: _LESS_STATE,
    Activity.SAVE: [Remedy.GATHER_ON_CPU, *_LESS_STATE],
}
_FOR_THE_LOSS = (Remedy.ACTIVATION_CHECKPOINTING, Remedy.TILE_LAYERS, Remedy.OFFLOAD_ACTIVATIONS)
_BESIDE_A_GPU = [Remedy.FEWER_LOADER_WORKERS, Remedy.RAISE_MEMORY]
_BY_OTHER_CAUSE: dict[Cause | None, list[Remedy]] = {
    Cause.SHM_EXHAUSTED: [Remedy.LARGER_SHM, *_BESIDE_A_GPU],
    Cause.DIVERGED: [Remedy.BF16],
}


def _order(case: Case) -> list[Remedy]:
    if case.verdict.cause not in OUT_OF_MEMORY:
        return _BY_OTHER_CAUSE.get(case.verdict.cause, [])
    if case.verdict.needed:
        return [Remedy.RAISE_MEMORY]
    if not case.on_device:
        return _BESIDE_A_GPU
    first = [Remedy.EXPANDABLE_SEGMENTS] if case.verdict.cause is Cause.GPU_OOM_FRAGMENTATION else []
    usual = _BY_ACTIVITY.get(case.activity, [])
    return first + [each for each in usual if not (case.stage and each in _FOR_THE_LOSS)]


def treatments(case: Case) -> list[Treatment]:
    """Every remedy that could help, best first, whether or not the spec allows it."""
    return [treatment for remedy in dict.fromkeys(_order(case)) if (treatment := _REMEDIES[remedy](case))]


def choose(case: Case) -> Treatment | None:
    return next((each for each in treatments(case) if case.spec.recovery.allows(each.remedy)), None)
