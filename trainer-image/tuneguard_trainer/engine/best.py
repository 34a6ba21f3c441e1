"""Follows the evaluations: which step is the best, when patience has run out, and the way back to that step."""

import math

from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from tuneguard.api.spec import Spec
from tuneguard_trainer.compat import trainers as internals
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.portable import Portable
from tuneguard_trainer.resources.storage import keeps_best
from tuneguard_trainer.runtime.user_warnings import warn


def note_if_best(trainer: Trainer, context: Context, control: TrainerControl, metrics: dict[str, float]) -> None:
    """A best step is saved, and its checkpoint is kept."""
    args, state, resumed = trainer.args, trainer.state, context.resumed
    name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    value = metrics.get(name, math.nan) if context.spec.rewards else metrics[name]  # a reward may apply to no row
    sign, step = 1 if args.greater_is_better else -1, state.global_step
    if step and math.isfinite(value) and (state.best_metric is None or sign * value > sign * state.best_metric):
        if resumed and resumed.manifest.step == step:  # an evaluation that it owed
            folder = resumed.folder
        else:
            folder, control.should_save = context.store.place_of(step), True
        state.best_metric, state.best_global_step, state.best_model_checkpoint = value, step, str(folder)


def find_best_again(state: TrainerState, context: Context) -> None:
    """The state names its checkpoint by a whole path, and the output folder may have been moved since."""
    if keeps_best(context.spec) and state.best_global_step:
        kept = context.ranks.on_leader(context.store.committed)
        folders = (str(each.folder) for each in kept if each.manifest.step == state.best_global_step)
        state.best_model_checkpoint = next(folders, None)


def is_out_of_patience(spec: Spec, state: TrainerState) -> bool:
    """It is read from the history, which every checkpoint has, so a resumed job counts on where it was."""
    since = {each["step"] for each in state.log_history if "eval_loss" in each}
    since = {step for step in since if step > (state.best_global_step or 0)}
    return spec.training.patience is not None and len(since) >= spec.training.patience


def step_it_stopped_at(context: Context) -> int | None:
    """For an attempt that resumes after patience ran out, and has only the export left to do."""
    if context.resumed is None or context.spec.training.patience is None:
        return None
    state = TrainerState.load_from_json(str(context.resumed.folder / TRAINER_STATE_NAME))
    return state.global_step if is_out_of_patience(context.spec, state) else None


def go_back_to_best(trainer: Trainer, context: Context) -> int:
    """Every rank calls this, after the last step. Returns the step whose weights the model then has."""
    best, last = trainer.state.best_global_step, trainer.state.global_step
    if best is None:
        warn("No evaluation was finite, so training.keepBest exports the last step.")
    if best in (None, last):
        return int(last)
    if (checkpoint := context.store.whole_one_of(best)) is None:
        warn(f"The checkpoint of the best step, {best:,}, is gone or damaged, so the last step is exported.")
        return int(last)
    if checkpoint.manifest.is_portable:
        Portable(trainer, context).load(checkpoint)
    else:
        internals.load_weights(trainer, checkpoint.folder)
    return int(best)
