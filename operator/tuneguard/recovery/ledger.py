"""Bookkeeping on a status: progress, conditions and the list of attempts."""

from datetime import datetime

from tuneguard.api.records import MAX_RECOVERIES, MAX_WARNINGS, Heartbeat, Progress
from tuneguard.api.spec import Remedy, Spec
from tuneguard.api.status import Attempt, Condition, ConditionType, Goodput, InStepRecovery, Phase, Settings, Status
from tuneguard.recovery.diagnosis import one_line
from tuneguard.recovery.remedies import IN_STEP_REMEDIES
from tuneguard.recovery.start import chooses_recomputation, first_settings

# The status travels to each pod in one variable, which Linux limits to 128 KiB.
RECENT_ATTEMPTS, REMEDIED_ATTEMPTS, EARLIER_RECOVERIES = 10, 20, 32
MAX_RECOVERY_BYTES, MAX_WARNING_BYTES = 400, 600
ZERO_LOSS_STEPS = 10
_SLICE_LIMITS = (
    *("token_budget", "eval_token_budget", "generation_budget", "scoring_budget"),
    *("micro_batch_size", "eval_micro_batch_size"),
)
_NO_LOSS = (
    "The loss has been 0 since step {:,}, so the model learns nothing. "
    "Look for rows with no token to train on, or for an overflow."
)
_NOTHING_FAVOURED = (
    "Since step {:,}, no answer that is trained on has scored better or worse than its group, so the model learns "
    "nothing from the rewards. Look for a reward that never varies, or for answers that are all cut off."
)


def add_attempt(status: Status, settings: Settings, not_before: datetime | None = None) -> None:
    status.attempt += 1
    attempts = [*status.attempts, Attempt(number=status.attempt, settings=settings.model_copy(), not_before=not_before)]
    recent = status.attempt - RECENT_ATTEMPTS
    older = [each for each in attempts if 1 < each.number <= recent]
    first = attempts[0].number  # it has the settings that the job asked for
    kept = {each.number for each in [each for each in older if each.remedies][-REMEDIED_ATTEMPTS:]}
    # However many attempts fail after it, a resumed or reopened job needs to know of the newest checkpoint.
    kept |= {max(attempts, key=lambda each: (each.committed_step or 0, -each.number)).number}
    status.attempts = [each for each in attempts if each.number in {first, *kept} or each.number > recent]
    room = EARLIER_RECOVERIES
    for each in reversed(status.attempts):
        each.recoveries = each.recoveries[max(len(each.recoveries) - room, 0) :]
        room -= len(each.recoveries)


def record_progress(spec: Spec, status: Status, progress: Progress) -> None:
    attempt = status.attempts[-1]
    if attempt.resumed_from_step is None:
        attempt.resumed_from_step = progress.resumed_from_step
        status.steps_lost = min(status.steps_lost + max(status.step - progress.resumed_from_step, 0), 2**53)
    # Ranks are heard at different moments, and an older word must not undo a newer one.
    elif progress.step < status.step:
        return
    status.step = attempt.reached_step = progress.step
    attempt.committed_step = max(progress.committed_step, attempt.committed_step or 0)
    attempt.parameter_share = progress.parameter_share
    status.total_steps, status.exported_step = progress.total_steps, progress.exported_step
    status.tokens, status.padded_tokens = progress.tokens, progress.padded_tokens
    status.truncated_tokens = progress.truncated_tokens
    if progress.step_seconds or status.goodput:
        status.goodput = (status.goodput or Goodput()).model_copy(update={"step_seconds": progress.step_seconds})
    if progress.loss is not None:
        status.loss = round(progress.loss, 4)
    if progress.eval_loss is not None:
        status.eval_loss = round(progress.eval_loss, 4)
    if progress.answers and progress.answers.reward is not None:
        status.reward = round(progress.answers.reward, 4)
    if progress.eval_reward is not None:
        status.eval_reward = round(progress.eval_reward, 4)
    if spec.training.max_length is None and 2 <= progress.max_length < attempt.settings.max_length:
        # The model's context is shorter than the default, which only the trainer can know. Nothing was changed by that.
        for each in status.attempts:
            each.settings.max_length = min(each.settings.max_length, progress.max_length)


def record_recoveries(spec: Spec, status: Status, heartbeat: Heartbeat) -> list[InStepRecovery]:
    """Returns those that are new. Whatever a trainer reports, a recovery can only make its slices smaller."""
    attempt = status.attempts[-1]
    known = max((each.number for each in attempt.recoveries), default=0)
    allowed = [remedy for remedy in IN_STEP_REMEDIES if spec.recovery.allows(remedy)]
    told = {each.number: each for each in heartbeat.recoveries if each.number > known and each.remedy in allowed}
    new = [told[number] for number in sorted(told)][: MAX_RECOVERIES - len(attempt.recoveries)]
    new = [each.model_copy(update={"message": one_line(each.message, MAX_RECOVERY_BYTES)}) for each in new]
    if new and heartbeat.settings:
        attempt.recoveries += new
        status.last_cause = new[-1].cause
        for name in _SLICE_LIMITS if Remedy.REDUCE_BATCH in allowed else ():
            if 0 < (limit := getattr(heartbeat.settings, name) or 0) < 2**53:
                setattr(attempt.settings, name, min(limit, getattr(attempt.settings, name) or limit))
        if heartbeat.settings.activation_checkpointing and Remedy.ACTIVATION_CHECKPOINTING in allowed:
            attempt.settings.activation_checkpointing = True
        return new
    return []


def record_slice_sizes(spec: Spec, status: Status, heartbeat: Heartbeat) -> None:
    """The trainer fits its slices to the memory that it finds, within what the spec allows."""
    attempt, told = status.attempts[-1], heartbeat.settings
    # Ranks are heard at different moments, and a word from before a recovery must not undo it.
    numbers = [max((each.number for each in it.recoveries), default=0) for it in (heartbeat, attempt)]
    if told is None or spec.is_script or numbers[0] != numbers[1]:
        return
    if told.token_budget > 0:
        attempt.settings.token_budget = min(told.token_budget, first_settings(spec).token_budget)
    if chooses_recomputation(spec) and told.recompute_above is not None and 0 <= told.recompute_above < 2**53:
        attempt.settings.recompute_above = told.recompute_above


def record_snapshots(status: Status, heartbeat: Heartbeat) -> None:
    if told := heartbeat.snapshots:
        attempt = status.attempts[-1]
        attempt.snapshot_every_steps = told.every_steps
        attempt.no_snapshots_because = told.none_because and one_line(told.none_because, MAX_RECOVERY_BYTES // 2)


def record_summary(status: Status, heartbeat: Heartbeat) -> str | None:
    """Returns it when it is new."""
    if status.summary or not heartbeat.summary:
        return None
    status.summary = one_line(heartbeat.summary, MAX_RECOVERY_BYTES)
    return status.summary


def record_warnings(status: Status, heartbeat: Heartbeat) -> list[str]:
    """Returns those that are new. Each attempt repeats what it finds in the data."""
    told = dict.fromkeys(one_line(each, MAX_WARNING_BYTES) for each in heartbeat.warnings)
    new = [each for each in told if each not in status.warnings][: MAX_WARNINGS - len(status.warnings)]
    status.warnings += new
    return new


def record_inexact_slices(status: Status, heartbeat: Heartbeat) -> str | None:
    """Returns the notice when it is new. It stays, since the checkpoints hold those steps."""
    if status.inexact_because or not (heartbeat.script and heartbeat.script.inexact_because):
        return None
    status.inexact_because = one_line(heartbeat.script.inexact_because, MAX_RECOVERY_BYTES)
    return changes_to_result(status).get("InexactSlices")


def record_zero_loss(status: Status, progress: Progress, now: datetime) -> str | None:
    """Returns the warning when it is new."""
    warned = status.condition("LossAtZero")
    if progress.zero_loss_steps >= min(ZERO_LOSS_STEPS, max(progress.total_steps, 1)) and not warned:
        since = progress.step - progress.zero_loss_steps + 1
        warning = (_NOTHING_FAVOURED if progress.answers else _NO_LOSS).format(since)
        set_condition(status, "LossAtZero", True, "LossAtZero", warning, now)
        return warning
    if warned and (progress.loss or progress.answers) and not progress.zero_loss_steps:
        set_condition(status, "LossAtZero", False, "Learning", "", now)
    return None


def committed_step(status: Status) -> int:
    return next((each.committed_step for each in reversed(status.attempts) if each.committed_step is not None), 0)


def has_exported(status: Status) -> bool:
    """Whether an attempt has succeeded with a trainer. A script that never calls `train` exports nothing."""
    since = (each for each in status.attempts if not status.extension or each.number >= status.extension.attempt)
    return any(each.ended_at and not each.cause and each.resumed_from_step is not None for each in since)


def set_condition(status: Status, kind: ConditionType, holds: bool, reason: str, message: str, now: datetime) -> None:
    new = Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        last_transition_time=now.replace(microsecond=0),
    )
    for index, old in enumerate(status.conditions):
        if old.type == kind:
            # A new obstacle starts a new wait.
            if old.status == new.status and (kind != "Blocked" or old.reason == reason):
                new.last_transition_time = old.last_transition_time
            status.conditions[index] = new
            return
    status.conditions.append(new)


def _truncation_notice(status: Status) -> str | None:
    """Says so when the current attempt trains on shorter rows than the job asked for."""
    asked, current = status.attempts[0].settings.max_length, status.attempts[-1]
    if current.settings.max_length >= asked:
        return None
    notice = f"To fit in memory, rows are cut to {current.settings.max_length:,} tokens instead of {asked:,}"
    if status.reward is not None:
        return f"{notice}. That counts a prompt with its answer, so the longest answer may be shorter."
    if current.resumed_from_step is None:
        return f"{notice}."
    return f"{notice}: each pass over the data loses {status.truncated_tokens:,} tokens."


def changes_to_result(status: Status) -> dict[str, str]:
    """Each way in which the job no longer trains as it was asked to: in one word, and in a sentence."""
    changes = {}
    if truncated := _truncation_notice(status):
        changes["Truncated"] = truncated
    if status.attempts[-1].settings.bf16:
        changes["Bfloat16"] = "After float16 overflowed, the job computes in bfloat16."
    if status.inexact_because:
        changes["InexactSlices"] = (
            f"To fit in memory, micro-batches are cut into slices, whose gradient may differ: {status.inexact_because}."
        )
    return changes


def derive_conditions(status: Status, now: datetime) -> None:
    phases: list[ConditionType] = ["Running", "Suspended", "Succeeded", "Failed"]
    for kind in phases:
        holds = status.phase == kind
        set_condition(status, kind, holds, status.reason or status.phase, status.message if holds else "", now)
    changes = changes_to_result(status) if status.attempts else {}
    reason = "And".join(changes) or "Unchanged"
    set_condition(status, "ResultChanged", bool(changes), reason, " ".join(changes.values()), now)
    if status.phase is Phase.RUNNING or status.finished:
        unblock(status, now)


def unblock(status: Status, now: datetime) -> None:
    set_condition(status, "Blocked", False, "NoObstacle", "", now)
