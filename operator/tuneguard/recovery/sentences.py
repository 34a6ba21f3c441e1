"""Tells a failure in plain words: what happened, with figures, and what to do."""

from tuneguard.api.quantity import amount, readable, rounded_up
from tuneguard.api.records import Activity, Heartbeat, Verdict
from tuneguard.api.spec import Spec
from tuneguard.api.status import GPU_OOM, OUT_OF_MEMORY, Cause, Status
from tuneguard.recovery.case import Case
from tuneguard.recovery.diagnosis import one_line
from tuneguard.recovery.remedies import HEADROOM, could_offload, memory_limit, treatments

NOTABLE_GROWTH = 1.5
_HEADLINES = {
    Cause.GPU_OOM_FOREIGN: "Other processes filled the GPU",
    Cause.HARDWARE: "The GPU failed",
    Cause.NODE_FAILURE: "The node failed",
    Cause.SERVICE_UNAVAILABLE: "A service is unavailable",
    Cause.SHM_EXHAUSTED: "Shared memory (/dev/shm) ran out",
    Cause.DISK_FULL: "The disk filled up",
    Cause.MEMORY_LEAK: "Memory is leaking",
    Cause.DIVERGED: "Training diverged",
    Cause.PREEMPTED: "Interrupted",
    Cause.COLLECTIVE_TIMEOUT: "The ranks lost each other",
    Cause.UNKNOWN: "Failed",
}
_PLACES = {
    Activity.LOAD: "while loading",
    Activity.REFERENCE: "while computing the reference's log-probabilities",
    Activity.TRAIN: "at step {step:,}",
    Activity.OPTIMIZER: "in the optimizer's update at step {step:,}",
    Activity.EVAL: "in the evaluation after step {step:,}",
    Activity.SAVE: "while saving step {step:,}",
    Activity.SCRIPT: "in the script's own code",
    Activity.DONE: "after the last step",
}
_REHEARSED_PLACES = {
    Activity.TRAIN: "in the rehearsal of step {step:,}",
    Activity.OPTIMIZER: "in the rehearsal of the optimizer's state",
    Activity.EVAL: "in the rehearsal of the evaluation",
}


def full_stop(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def failed_step(verdict: Verdict) -> int | None:
    heartbeat = verdict.heartbeat
    stepless = (Activity.LOAD, Activity.REFERENCE, Activity.SCRIPT)
    if heartbeat is None or heartbeat.progress is None or heartbeat.activity in stepless or heartbeat.rehearsing:
        return None
    return heartbeat.progress.step + (heartbeat.activity in (Activity.TRAIN, Activity.OPTIMIZER))


def _place(verdict: Verdict, heartbeat: Heartbeat) -> str:
    if heartbeat.rehearsing and heartbeat.activity in _REHEARSED_PLACES:
        return _REHEARSED_PLACES[heartbeat.activity].format(step=heartbeat.rehearsed_step or 0)
    # A step is judged once its update is over, and the update is not to blame.
    activity = Activity.TRAIN if verdict.cause is Cause.DIVERGED and heartbeat.activity is Activity.OPTIMIZER else None
    return _PLACES[activity or heartbeat.activity].format(step=failed_step(verdict) or 0)


def what_happened(case: Case) -> str:
    verdict, heartbeat = case.verdict, case.verdict.heartbeat
    if verdict.cause is None or verdict.cause is Cause.USER_ERROR or verdict.needed:
        return full_stop(verdict.detail)
    where = f" {_place(verdict, heartbeat)}" if heartbeat else ""
    if heartbeat and case.spec.ranks > 1 and verdict.cause is not Cause.PREEMPTED and not verdict.hung:
        where += f" on rank {heartbeat.rank}"
    if verdict.cause is Cause.SERVICE_UNAVAILABLE:
        where = ""  # the detail says what it was needed for
    if verdict.cause not in OUT_OF_MEMORY:
        return full_stop(f"{'Hung' if verdict.hung else _HEADLINES[verdict.cause]}{where}: {verdict.detail}")

    kind = "GPU memory" if verdict.cause in GPU_OOM else "memory" if case.on_device else "host memory"
    piece = f"{case.stage} slice" if case.stage else "slice"
    sentence = f"Out of {kind}{where}" + (f" in a {piece} of {case.slice}" if case.slice else "")
    limit = memory_limit(case.spec, case.settings)
    if verdict.killed:
        sentence += f": killed at the limit of {readable(limit)}" if limit else ": killed by the kernel"
    elif verdict.cause is Cause.GPU_OOM_FRAGMENTATION and verdict.figures and verdict.figures.unallocated:
        sentence += f", with {readable(verdict.figures.unallocated)} reserved but too fragmented to use"
    return f"{sentence}.{_growth(heartbeat)}"


def _growth(heartbeat: Heartbeat | None) -> str:
    answers = heartbeat.progress.answers if heartbeat and heartbeat.progress else None
    if answers is None or answers.length < NOTABLE_GROWTH * answers.first_length:
        return ""
    return f" The answers have grown from a mean of {answers.first_length:,.0f} tokens to {answers.length:,.0f}."


def resuming(step: int, phrase: str, may_be_later: bool = False) -> str:
    if may_be_later:
        return f"Resuming from the newest checkpoint{f' (step {step:,} or later)' if step else ', if any,'} {phrase}."
    return f"Resuming from step {step:,} {phrase}." if step else f"Starting again {phrase}."


def going_on(case: Case, phrase: str) -> str:
    again = case.activity is Activity.TRAIN and failed_step(case.verdict) is not None
    return f"{what_happened(case)} {'Running the step again' if again else 'Going on'} {phrase}."


def _forbidden(case: Case) -> list[str]:
    names = [treatment.remedy for treatment in treatments(case)]
    return [f"recovery.remedies does not allow {', '.join(names)}."] if names else []


def no_way_to_converge(case: Case) -> str:
    if case.spec.is_script:
        return "Lower the script's learning rate, use bfloat16 if it uses float16, or look for broken rows."
    if case.in_float16:
        return " ".join([*(_forbidden(case) or ["This GPU has no bfloat16."]), "Use model.dtype: float32."])
    return "Lower training.learningRate, or look for broken rows."


def waited_in_vain(seconds: int) -> str:
    return f"The job has waited for {seconds:,} s, which is recovery.serviceWaitSeconds. Raise spec.retry to go on."


def no_larger_shm(case: Case) -> str:
    advice = "Raise resources.limits.memory, which /dev/shm counts towards"
    own = ", and the size of the volume that the spec mounts there" if case.spec.shm_volume else ""
    return " ".join([*_forbidden(case), f"{advice}{own}."])


def no_room_for(case: Case, needed: int) -> str:
    if case.verdict.cause is Cause.DISK_FULL:
        return "Free some space, or use a larger volume. storage.size sets the size of a new claim."
    return " ".join([*_forbidden(case), f"To make it fit, {_more_host_memory(case, needed)}."])


def _more_host_memory(case: Case, needed: int) -> str:
    limit = memory_limit(case.spec, case.settings)
    if limit and limit < needed:
        return f"raise resources.limits.memory to {rounded_up(int(needed * HEADROOM))}"
    return f"use a machine with more than {readable(needed)} of free memory"


def no_remedy_left(case: Case) -> str:
    """What was tried, and what would fit."""
    tried = dict.fromkeys(remedy for attempt in case.attempts for remedy in attempt.remedies)
    parts = [f"No remedy is left after {', '.join(tried)}." if tried else "No allowed remedy can help."]
    parts += _forbidden(case)
    if case.slice and case.script and case.script.uncut_because:
        parts.append(f"reduceBatch does not apply, because {one_line(case.script.uncut_because, 300)}.")
    heartbeat = case.verdict.heartbeat
    if case.on_device and case.slice and not case.stage and heartbeat and heartbeat.largest_slice:
        parts.append(f"The largest slice that fitted was {heartbeat.largest_slice}.")
    return " ".join([*parts, f"To make it fit, {'; or '.join(_ways_to_fit(case))}."])


def _ways_to_fit(case: Case) -> list[str]:
    spec = case.spec
    ways, room = [_more_memory(case)], case.host_room
    if not case.on_device:
        return ways
    if room and room.with_offload > room.available and could_offload(case):
        short = f"needs {readable(room.with_offload)} of host memory and has {readable(room.available)}"
        ways.append(f"{_more_host_memory(case, room.with_offload)} for offload, which {short}")
    if spec.is_script:
        if case.script is None:
            ways.append("call tuneguard_trainer.train(trainer) in place of trainer.train(), which allows reduceBatch")
        return [*ways, "use a smaller micro-batch or shorter rows in the script"]
    if case.slice and case.activity is Activity.EVAL:
        ways.append(f"keep evaluation rows under {case.slice.length:,} tokens")
    elif case.slice and 2 < case.slice.length <= case.min_length:
        ways.append(f"set recovery.minLength below {case.slice.length:,}")
    if spec.longest_answer:
        ways.append("lower training.args.max_completion_length")
    if spec.lora is None:
        ways.append("train a LoRA adapter")
    if spec.model.dtype == "float32":
        ways.append("use model.dtype: bfloat16")
    ways.append("shard the model over more ranks" + ("" if spec.shards_weights else " with fsdp or ZeRO-3"))
    return ways


def _more_memory(case: Case) -> str:
    figures, cap = case.verdict.figures, case.spec.device_memory_limit
    if case.verdict.cause in GPU_OOM:
        if figures is None or figures.allocated is None or figures.requested is None:
            return "use a GPU with more memory"
        needed = readable(figures.allocated + figures.requested)
        return f"raise deviceMemoryLimit above {needed}" if figures.allowed else f"use a GPU with well over {needed}"
    if cap is not None and case.activity is not Activity.SCRIPT and case.on_device and not case.verdict.killed:
        refused = f" (a request for {readable(figures.requested)} was refused)" if figures and figures.requested else ""
        return f"raise deviceMemoryLimit above {readable(amount(cap))}{refused}"
    if limit := memory_limit(case.spec, case.settings):
        return f"raise resources.limits.memory above {readable(limit)}"
    return "run it on a machine with more free memory"


def success(spec: Spec, status: Status) -> str:
    is_last = status.exported_step in (None, status.step)
    exported = "the model" if is_last else f"the model of the best step, {status.exported_step:,}"
    if (patience := spec.training.patience) and status.step < (status.total_steps or 0):
        return (
            f"Stopped at step {status.step:,} of {status.total_steps:,}, after {patience:,} "
            f"evaluation{'s' * (patience > 1)} with no improvement, and exported {exported}."
        )
    return f"Trained all {status.step:,} steps and exported {exported}."
