"""`tuneguard plan`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tuneguard.api.base import BadInput
from tuneguard.api.plan import Device, Plan, Room, SlicePeak, Suggestion
from tuneguard.api.quantity import amount, readable
from tuneguard.api.spec import Model, Spec
from tuneguard.api.validation import read_job_file
from tuneguard.cli.display import say
from tuneguard.cli.inspection import exiting_on_bad_input, local_spec

_MOMENTS = {
    "train": "in a slice of {}",
    "eval": "in an evaluation slice of {}",
    "optimizer": "in the optimizer's update",
}


def plan(
    job_file: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The FineTuneJob, as you would apply it.")],
    device_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The memory of one device, such as 24Gi. Default: deviceMemoryLimit."),
    ] = None,
    device: Annotated[Device | None, typer.Option(help="Default: gpu if the job asks for one, else cpu.")] = None,
    model: Annotated[
        str | None, typer.Option(help="In place of model.name: a Hub id, or a folder with a config.json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Predict a job's memory with no GPU and no weights. Exits with 0 (whether it fits or not) or 2 (bad input)."""
    with exiting_on_bad_input():
        found = _plan(job_file, None if device_memory is None else _size(device_memory), device, model)
    if as_json:
        typer.echo(found.to_json(indent=2))
        return
    console = Console()
    _show_figures(console, found)
    if found.room:
        _show_verdict(console, found, found.room)
    else:
        say(console, "\nTo learn whether it fits, give --device-memory, such as 24Gi.")
    for note in found.notes:
        say(console, f"\nNote: {note}", "dim")


def _size(text: str) -> int:
    try:
        size = amount(text)
    except ValueError:
        size = 0
    if size < 2**20:
        raise BadInput(f"--device-memory must be a size of 1Mi or more, such as 24Gi or 24G, not {text!r}")
    return size


def _plan(job_file: Path, device_memory: int | None, device: Device | None, model: str | None) -> Plan:
    job, other_objects = read_job_file(job_file)
    if job.spec.is_script:
        raise BadInput(
            "A script builds its own model and batches, so there is nothing to plan from. For an estimate, describe "
            "its model, adapter and lengths in a job with method: sft, dpo, kto, seq2seq or classification."
        )
    with local_spec(job.spec, other_objects, "Planning") as (spec, scratch):
        from tuneguard_trainer.imports import quick_imports

        if model:
            name = str(Path(model).resolve()) if Path(model).is_dir() else model
            spec = spec.model_copy(update={"model": spec.model.model_copy(update={"name": name, "revision": None})})
        # No plan runs DeepSpeed, and any may try quantization.
        needs = Spec(model=Model(name="any", quantization="4bit"))
        with nullcontext() if "torch" in sys.modules else quick_imports(needs):
            from tuneguard_trainer.plan.planner import make_plan

        return make_plan(spec, job_file.resolve().parent, scratch, device_memory, device)


def _shape(piece: SlicePeak) -> str:
    return f"{piece.rows:,} x {piece.length:,} tokens"


def _show_figures(console: Console, found: Plan) -> None:
    ranks = f"{found.ranks} {found.device.upper()}{'s' * (found.ranks > 1)}"
    say(console, f"{found.parameters:,} parameters, {found.trained_parameters:,} trained, in {found.dtype} on {ranks}")
    moment = _MOMENTS[found.peak_in].format(_shape(found.worst_slice))
    say(console, f"\nPeak on each device: {readable(found.peak_bytes)}, {moment}", "bold")
    for name, size in found.parts:
        if size or name != "buffers":
            say(console, f"  {name:<12} {readable(size):>11}  {size / found.peak_bytes:4.0%}")
    if found.host_bytes:
        say(console, f"  Each rank also keeps {readable(found.host_bytes)} in host memory.")
    say(console, "\nPeak by length, in slices of one row", "bold")
    for piece in found.by_length:
        over = "  too much" if found.room and piece.peak_bytes > found.room.usable_bytes else ""
        say(console, f"  {piece.length:>7,} tokens {readable(piece.peak_bytes):>11}{over}")


def _show_verdict(console: Console, found: Plan, room: Room) -> None:
    aside = f"{readable(room.context_bytes)} for CUDA and " * bool(room.context_bytes)
    say(
        console,
        f"\nOf {readable(room.limit_bytes)}, {readable(room.usable_bytes)} is left for tensors, "
        f"after {aside}{readable(room.allocator_bytes)} for the allocator.",
    )
    largest = found.largest_slice
    if found.fits:
        say(console, "It fits as specified.", "green")
    elif largest:
        say(console, "It does not fit as specified. It fits with smaller slices, which give the same result.", "yellow")
        say(console, f"Set training.microBatchSize: {largest.rows}, or leave it to the remedy reduceBatch.")
    else:
        say(console, f"It does not fit, even in slices of one row: those need {readable(found.one_row_bytes)}.", "red")
    least = found.peak_bytes if largest else found.one_row_bytes
    if not found.fits and least <= room.usable_bytes + room.allocator_bytes:
        how = "as specified" if largest else "in slices of one row"
        say(console, f"Only the allocator's margin is short, so it may still run {how}.")
    if largest:
        say(console, f"The largest slice that fits is {_shape(largest)}, at {readable(largest.peak_bytes)}.")
    if found.suggestions:
        say(console, "\nWhat a change would reach, in slices of one row", "bold")
    for each in found.suggestions:
        verdict = "fits" if each.fits else "too much"
        say(console, f"  {readable(each.peak_bytes):>11}  {verdict:<8}  {each.change}{_remarks(each)}")


def _remarks(suggestion: Suggestion) -> str:
    remarks = ["changes the result"] * suggestion.changes_result + [
        "a remedy that the job allows"
    ] * suggestion.automatic
    if suggestion.host_bytes:
        remarks.append(f"{readable(suggestion.host_bytes)} of host memory a rank")
    return f" ({'; '.join(remarks)})" if remarks else ""
