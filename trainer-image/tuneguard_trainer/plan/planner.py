"""Puts a job's plan together."""

from pathlib import Path

from tuneguard.api.plan import Device, Plan
from tuneguard.api.quantity import amount, readable
from tuneguard.api.spec import Remedy, Spec
from tuneguard.recovery.remedies import first_settings
from tuneguard_trainer.model import BaseModel, find_model
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.room import Limit
from tuneguard_trainer.plan.skeleton import LEFT_OUT_ARGS, traced_attention
from tuneguard_trainer.plan.suggestions import Adviser
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import find_workload


def make_plan(
    spec: Spec, inputs: Path, scratch: Path, device_memory: int | None = None, device: Device | None = None
) -> Plan:
    device = device or ("gpu" if spec.gpus else "cpu")
    base = find_model(spec.model, inputs, None)
    workload = find_workload(spec, base, inputs, scratch / "tokens", device == "gpu")

    def tracer_for(variant: Spec) -> Tracer:
        return Tracer(variant, base, workload.longest.classes, device == "gpu", scratch / "trainer")

    job, longest = Estimator(spec, tracer_for(spec)), workload.longest
    peak = job.peak(*workload.worst)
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
        host_bytes=job.footprint.host_bytes or None,
        lengths_from="data" if workload.from_data else "maxLength",
        one_row_bytes=job.least(workload),
        by_length=[job.of_row(each).of_slice for each in makers],
        notes=workload.notes + _notes(spec, base, device, device_memory),
    )
    if device_memory is not None:
        limit = Limit(device_memory, is_cap=False)
    elif spec.device_memory_limit is not None and amount(spec.device_memory_limit):
        limit = Limit(amount(spec.device_memory_limit), is_cap=True)
    else:
        return plan

    plan.room = room = limit.room(job)
    plan.fits, one_fits = plan.peak_bytes <= room.usable_bytes, plan.one_row_bytes <= room.usable_bytes
    plan.fits_with_smaller_slices = plan.fits or one_fits
    if one_fits:
        plan.largest_slice = job.widest(workload, room.usable_bytes, first_settings(spec).micro_batch_size).of_slice
    elif not plan.fits:
        plan.suggestions = Adviser(job, workload, limit, tracer_for).suggestions()
    if one_fits and not plan.fits and not spec.recovery.allows(Remedy.REDUCE_BATCH):
        plan.notes.append(
            "recovery.remedies lacks reduceBatch, so only training.microBatchSize can make slices smaller."
        )
    return plan


def _notes(spec: Spec, base: BaseModel, device: Device, device_memory: int | None) -> list[str]:
    notes = []
    if device == "cpu" and not spec.gpus:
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
