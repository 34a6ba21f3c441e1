"""Puts a job's plan together."""

from pathlib import Path

from tuneguard.api.plan import Device, Generating, Plan
from tuneguard.api.quantity import amount, readable
from tuneguard.api.spec import Remedy, Spec
from tuneguard.recovery.devices import idle_cards
from tuneguard.recovery.remedies import memory_limit
from tuneguard.recovery.start import chooses_recomputation, first_settings
from tuneguard_trainer.builder.recipe import recipe_for
from tuneguard_trainer.engine.slicing.budgets import planned
from tuneguard_trainer.models.base import BaseModel, could_be_hub_id, find_model
from tuneguard_trainer.plan.demands import worst_demands
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.generation import generation_cost, generation_peak
from tuneguard_trainer.plan.memory_cost import memory_cost
from tuneguard_trainer.plan.room import HostShare, Limit, Limits
from tuneguard_trainer.plan.suggestions import Adviser
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.weightless import LEFT_OUT_ARGS, traced_attention
from tuneguard_trainer.plan.workload import find_workload
from tuneguard_trainer.resources import storage
from tuneguard_trainer.resources.host import CPU_PROCESS_BYTES, offload_bytes, snapshot_bytes
from tuneguard_trainer.rollout.frozen import count_parameters, find_reward_models


def make_plan(
    spec: Spec,
    inputs: Path,
    scratch: Path,
    device_memory: int | None = None,
    device: Device | None = None,
    real_name: str | None = None,
) -> Plan:
    """`real_name` is the job's own model.name, if the spec has a stand-in for it."""
    device = device or ("gpu" if spec.gpu_request else "cpu")
    base = find_model(spec.model, inputs, None)
    downloads = base.revision is not None
    if real_name:
        downloads = could_be_hub_id(real_name) and not (inputs / real_name).is_dir()
    workload = find_workload(recipe_for(spec, base), inputs, scratch / "tokens")
    rewarding = count_parameters(find_reward_models(spec, inputs))

    def tracer_for(variant: Spec) -> Tracer:
        return Tracer(recipe_for(variant, base, reward_parameters=rewarding), device == "gpu", scratch / "trainer")

    job, longest = Estimator(spec, tracer_for(spec)), workload.longest
    limit, settings = _limit(spec, device_memory), first_settings(spec)
    limits: Limits = [limit] if limit else []
    if device == "cpu" and (in_pod := memory_limit(spec, settings)):
        limits.append(HostShare(in_pod // spec.ranks_per_node - CPU_PROCESS_BYTES))
    cost = memory_cost(job, workload.densest, longest, limits) if limits else None
    settings = planned(spec, settings, cost) if cost else settings
    peak, least, generation = job.peak(*worst_demands(workload, settings, job.tracer)), job.least(workload), None
    if spec.longest_answer:
        of_generation = (cost and cost.generation) or generation_cost(job, longest)
        generating = generation_peak(job, of_generation, longest)
        generation = Generating(**generating.of_slice.model_dump(), cache_bytes=generating.parts.cache or 0)
        peak = max(peak, generating, key=lambda each: each.total)
        least = max(least, generation_peak(job, of_generation, longest, rows=1).total)
    lengths = [length for length in (longest.length // 4, longest.length // 2, longest.length) if length >= 2]
    if not base.context or 2 * longest.length <= base.context:
        lengths.append(2 * longest.length)
    makers = [longest.cut_to(each) if each <= longest.length else longest.stretched_to(each) for each in lengths]
    plan = Plan(
        device=device,
        dtype=str(job.tracer.compute).removeprefix("torch."),
        ranks=spec.ranks,
        parameters=job.tracer.parameters,
        trained_parameters=sum(each.elements for each in job.footprint.trained),
        peak_bytes=peak.total,
        peak_in=peak.during,
        parts=peak.parts,
        worst_slice=peak.of_slice,
        flat=job.tracer.layout.flat,
        token_budget=settings.token_budget if limits else None,
        recompute_above=settings.recompute_above,
        all_gradient_bytes=job.footprint.gradients,
        lengths_from="data" if workload.data else "maxLength",
        one_row_bytes=least,
        generation=generation,
        by_length=[job.of_row(each).of_slice for each in makers],
        notes=workload.notes + _notes(spec, base, device, device_memory),
    )
    _add_host(plan, job)
    _add_storage(plan, job, workload.steps, scratch / "tokens", downloads)
    if frozen := job.tracer.frozen_bytes:
        plan.notes.append(f"The weights include {readable(frozen)} of models that only score the answers.")
    if not limits and chooses_recomputation(spec):
        plan.notes.append("Every slice is taken to recompute its activations. A job with memory to spare keeps them.")
    if limit is None:
        return plan

    plan.room = room = limit.room(job)
    all_fits, one_fits = plan.peak_bytes <= room.usable_bytes, plan.one_row_bytes <= room.usable_bytes
    plan.fits = all_fits and plan.fits_host is not False
    one_fits_host = job.fits_host(plan.one_row_bytes) is not False
    plan.fits_with_smaller_slices = plan.fits or (one_fits and one_fits_host)
    if one_fits:
        plan.largest_slice = job.widest(workload, room.usable_bytes, first_settings(spec).micro_batch_size).of_slice
    elif not all_fits:
        plan.suggestions = Adviser(job, workload, limit, tracer_for).suggestions()
    if one_fits and not all_fits and not spec.recovery.allows(Remedy.REDUCE_BATCH):
        plan.notes.append("recovery.remedies lacks reduceBatch, so the job will not make its slices smaller by itself.")
    return plan


def _limit(spec: Spec, device_memory: int | None) -> Limit | None:
    if device_memory is not None:
        return Limit(device_memory, is_cap=False)
    return Limit(cap, is_cap=True) if (cap := amount(spec.device_memory_limit or 0)) else None


def _add_host(plan: Plan, job: Estimator) -> None:
    spec = job.spec
    plan.host_bytes, plan.host_peak_in = job.host_need(plan.peak_bytes, snapshots=True)
    plan.snapshot_bytes = snapshot_bytes(spec, job.tracer.sizes)
    plan.least_host_bytes = job.host_need(plan.peak_bytes).size
    plan.memory_needed_bytes = job.least_memory_limit(plan.peak_bytes)
    plan.fits_host = job.fits_host(plan.peak_bytes)
    if job.footprint.offloaded:
        in_pod = offload_bytes(spec, job.tracer.sizes, bool(spec.distributed.offload))
        plan.offload_bytes = in_pod // spec.ranks_per_node


def _add_storage(plan: Plan, job: Estimator, steps: int | None, tokens: Path, downloads: bool) -> None:
    spec, sizes = job.spec, job.tracer.sizes
    plan.storage = need = storage.fullest(spec, sizes, storage.saves_ahead(0, steps, spec.training.save_steps))
    need.token_bytes = sum(each.stat().st_size for each in tokens.glob("*.arrow"))
    download = sizes.base * sizes.stored.itemsize * downloads
    need.download_bytes = 0 if spec.model_cache else download
    if download and spec.model_cache:
        plan.notes.append(f"The download of {readable(download)} goes to modelCache.")
    plan.storage_bytes = need.total
    plan.fits_storage = None if spec.storage.claim_name else need.total <= amount(spec.storage.size)


def _notes(spec: Spec, base: BaseModel, device: Device, device_memory: int | None) -> list[str]:
    notes = [idle] if (idle := idle_cards(spec)) else []
    if device == "cpu" and not spec.gpu_request:
        notes.append("The job asks for no GPU, so this is the plan for a CPU. --device gpu gives the other.")
    if device_memory and (cap := amount(spec.device_memory_limit or 0)) and cap < device_memory:
        notes.append(f"--device-memory stands in for deviceMemoryLimit, which would cap the job at {readable(cap)}.")
    if traced_attention(spec) != spec.model.attn_implementation:
        notes.append(f"{spec.model.attn_implementation} is planned as sdpa.")
    if left_out := [name for name in LEFT_OUT_ARGS if spec.training.args.get(name)]:
        notes.append(f"Planned without {', '.join(left_out)}, which a trace cannot follow.")
    if getattr(base.config, "quantization_config", None) and not spec.model.quantization:
        notes.append("The model is stored quantized. It is planned as if it were not, which needs more.")
    return notes
