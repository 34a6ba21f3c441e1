"""Float16's loss scale, in a form that both torch's scaler and DeepSpeed's can take."""

from typing import Any

from transformers import Trainer


def _of_deepspeed(trainer: Trainer) -> Any:
    scaler = trainer.model_wrapped.optimizer.loss_scaler if trainer.is_deepspeed_enabled else None
    return scaler if scaler and scaler.dynamic else None


def loss_scale(trainer: Trainer) -> dict[str, float] | None:
    """None unless the trainer computes in float16."""
    if scaler := _of_deepspeed(trainer):
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": scaler.cur_scale, "good_steps": good_steps, "hysteresis": scaler.cur_hysteresis}
    state = trainer.accelerator.scaler.state_dict() if trainer.accelerator.scaler else None
    return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None


def set_loss_scale(trainer: Trainer, saved: dict[str, float]) -> None:
    """A trainer that has left float16 since, by the remedy bf16, has no use for it."""
    if scaler := _of_deepspeed(trainer):
        scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = saved["scale"], saved["good_steps"], -1
        scaler.cur_hysteresis = saved.get("hysteresis", scaler.cur_hysteresis)
    elif (scaler := trainer.accelerator.scaler) and (state := scaler.state_dict()):
        since_growth = saved["good_steps"] % state["growth_interval"]
        scaler.load_state_dict(state | {"scale": float(saved["scale"]), "_growth_tracker": since_growth})
