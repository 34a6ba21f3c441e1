"""A plan in words."""

from rich.console import Console

from tuneguard.api.padding import GPU_PADDING, padded_length
from tuneguard.api.plan import HOST_PHASES, Plan, Room, Suggestion
from tuneguard.api.quantity import amount, readable, rounded_up
from tuneguard.api.spec import Spec
from tuneguard.cli.display import say
from tuneguard.recovery.remedies import HEADROOM

_MOMENTS = {
    "train": "in a slice of {}",
    "eval": "in an evaluation slice of {}",
    "optimizer": "in the optimizer's update",
    "generation": "in a generation slice of {}",
}


def show_plan(console: Console, found: Plan, spec: Spec) -> None:
    _show_figures(console, found)
    if found.room:
        _show_verdict(console, found, found.room)
    else:
        say(console, "\nTo learn whether it fits, give --device-memory, such as 24Gi.")
    _show_host(console, found, spec)
    _show_storage(console, found, spec)
    if found.suggestions:
        say(console, "\nWhat a change would reach on each device, in slices of one row", "bold")
    for each in found.suggestions:
        verdict = "fits" if each.fits else "too much"
        say(console, f"  {readable(each.peak_bytes):>11}  {verdict:<8}  {each.change}{_remarks(each, found)}")
    for note in found.notes:
        say(console, f"\nNote: {note}", "dim")


def _show_figures(console: Console, found: Plan) -> None:
    ranks = f"{found.ranks} {found.device.upper()}{'s' * (found.ranks > 1)}"
    say(console, f"{found.parameters:,} parameters, {found.trained_parameters:,} trained, in {found.dtype} on {ranks}")
    moment = _MOMENTS[found.peak_in].format(found.worst_slice)
    say(console, f"\nPeak on each device: {readable(found.peak_bytes)}, {moment}", "bold")
    for name, size in found.parts:
        if size or name not in ("buffers", "cache"):
            remark = _of_all_gradients(found) if name == "gradients" and found.peak_in != "generation" else ""
            say(console, f"  {name:<12} {readable(size):>11}  {size / found.peak_bytes:4.0%}{remark}")
    if found.offload_bytes:
        say(console, f"  Each rank also keeps {readable(found.offload_bytes)} in host memory.")
    if fullest := found.generation:
        cache = f"{readable(fullest.cache_bytes)} is the key-value cache"
        say(console, f"\nGeneration: up to {readable(fullest.peak_bytes)} in a slice of {fullest}, of which {cache}.")
    say(console, "\nPeak by length, in slices of one row", "bold")
    for piece in found.by_length:
        over = "  too much" if found.room and piece.peak_bytes > found.room.usable_bytes else ""
        say(console, f"  {piece.length:>7,} tokens {readable(piece.peak_bytes):>11}{over}")


def _of_all_gradients(found: Plan) -> str:
    whole = found.all_gradient_bytes or 0
    if found.parts.gradients >= whole:
        return ""
    return f"  of {readable(whole)} in all: the peak comes before the backward pass has made the rest"


def _show_host(console: Console, found: Plan, spec: Spec) -> None:
    tensors, needed, snapshots = found.host_bytes or 0, found.memory_needed_bytes or 0, found.snapshot_bytes or 0
    processes = needed - (found.least_host_bytes or 0)
    say(console, f"\nHost memory for each pod: {readable(tensors + processes)}", "bold")
    when = HOST_PHASES[found.host_peak_in or "train"]
    say(console, f"That is {readable(tensors)} of tensors {when}, and {readable(processes)} for the processes.")
    if tensors + processes > needed:
        say(console, f"Snapshots take {readable(snapshots)} of it. Without them the job runs in {readable(needed)}.")
    if found.fits_host is not None:
        _show_whether_enough(
            console, "resources.limits.memory", spec.resources.limits["memory"], found.fits_host, needed
        )


def _show_storage(console: Console, found: Plan, spec: Spec) -> None:
    needed = found.storage_bytes or 0
    say(console, f"\nStorage: {readable(needed)}", "bold")
    say(console, f"At its fullest, the volume holds {found.storage}.")
    if found.fits_storage is None:
        say(console, f"The claim {spec.storage.claim_name} must have that much free.")
    else:
        _show_whether_enough(console, "storage.size", spec.storage.size, found.fits_storage, needed)


def _show_whether_enough(console: Console, field: str, size: int | str, fits: bool, needed: int) -> None:
    given = f"{field} is {readable(amount(size))}"
    if fits:
        say(console, f"{given}, which is enough.", "green")
    else:
        say(console, f"{given}, which is too little. Raise it to {rounded_up(int(needed * HEADROOM))}.", "red")


def _show_verdict(console: Console, found: Plan, room: Room) -> None:
    aside = f"{readable(room.context_bytes)} for CUDA and " * bool(room.context_bytes)
    say(
        console,
        f"\nOf {readable(room.limit_bytes)}, {readable(room.usable_bytes)} is left for tensors, "
        f"after {aside}{readable(room.allocator_bytes)} for the allocator.",
    )
    largest, fits = found.largest_slice, found.peak_bytes <= room.usable_bytes
    if found.fits:
        say(console, "It fits as specified.", "green")
        say(console, _start(found))
    elif fits:
        say(console, "The device has room, but the pod has too little host memory.", "red")
    elif largest:
        say(console, "It does not fit as specified. It fits with smaller slices, which give the same result.", "yellow")
        multiple = GPU_PADDING if found.device == "gpu" and not found.flat else 1
        budget = largest.rows * padded_length(largest.length, multiple)
        settings = f"training.tokenBudget: {budget} or training.microBatchSize: {largest.rows}"
        say(console, f"Set {settings}, or leave it to the remedy reduceBatch.")
    else:
        say(console, f"It does not fit, even in slices of one row: those need {readable(found.one_row_bytes)}.", "red")
    least = found.peak_bytes if largest else found.one_row_bytes
    if not fits and least <= room.usable_bytes + room.allocator_bytes:
        how = "as specified" if largest else "in slices of one row"
        say(console, f"Only the allocator's margin is short, so it may still run {how}.")
    if largest:
        say(console, f"The largest slice that fits is {largest}, at {readable(largest.peak_bytes)}.")


def _start(found: Plan) -> str:
    told = f"The job starts with {'flat' if found.flat else 'padded'} slices of at most {found.token_budget:,} tokens"
    if found.recompute_above is None:
        return f"{told}."
    return f"{told}. Those of up to {found.recompute_above:,} run without activation checkpointing."


def _remarks(suggestion: Suggestion, found: Plan) -> str:
    remarks = ["changes the result"] * suggestion.changes_result
    remarks += ["a remedy that the job allows"] * suggestion.automatic
    if needed := suggestion.memory_needed_bytes:
        remarks.append(f"too much only for the host: it needs resources.limits.memory: {rounded_up(needed)}")
    elif (suggestion.host_bytes or 0) > 1.01 * (found.least_host_bytes or 0):
        remarks.append(f"{readable(suggestion.host_bytes or 0)} of tensors in each pod's host memory")
    return f" ({'; '.join(remarks)})" if remarks else ""
