"""What a step's answers and rewards come to, under TRL's names for the metrics."""

import math
from statistics import fmean

import torch
from trl.trainer.utils import nanstd, print_prompt_completions_sample

from tuneguard_trainer.engine.trainer import Measured
from tuneguard_trainer.rollout.advantages import Judgement
from tuneguard_trainer.rollout.answers import Answer
from tuneguard_trainer.rollout.functions import Logged

EXTREMES = {"completions/min_length": min, "completions/max_length": max}
METRICS = (
    "reward",
    "reward_std",
    "frac_reward_zero_std",
    "completions/mean_length",
    "completions/clipped_ratio",
    *EXTREMES,
)
_OTHERS = (
    *("loss", "policy_loss", "entropy", "entropy_coef", "kl", "grad_norm", "learning_rate"),
    *("step", "epoch", "tokens", "num_tokens", "padded_tokens", "seconds", "runtime"),
)
"""A function's own metric of such a name goes under rewards/."""


def of_answers(lengths: list[int], cut_off: list[bool]) -> list[Measured]:
    figures = {"completions/mean_length": fmean(lengths), "completions/clipped_ratio": fmean(cut_off)}
    figures |= {name: pick(lengths) for name, pick in EXTREMES.items()}
    return [Measured(name, value, len(lengths)) for name, value in figures.items()]


def of_rewards(names: list[str], scores: torch.Tensor, judged: Judgement, logged: list[Logged]) -> list[Measured]:
    """A reward that applied to no answer has no figure."""
    columns = {("reward", "reward_std"): judged.rewards}
    columns |= {(f"rewards/{name}/mean", f"rewards/{name}/std"): scores[..., at] for at, name in enumerate(names)}
    is_flat = judged.spreads.isclose(torch.zeros(()))
    found = [Measured("frac_reward_zero_std", is_flat.float().mean().item(), is_flat.numel())]
    for (mean, spread), values in columns.items():
        count = int((~values.isnan()).sum())
        found += [
            Measured(mean, values.nanmean().item(), count),
            Measured(spread, nanstd(values.flatten()).item(), count),
        ]
    own = {*METRICS, *_OTHERS, *(each.name for each in found)}
    for each in logged:
        for name, told in each.metrics.items():
            taken = name in own or name.startswith("eval_")
            found.append(Measured(f"rewards/{name}" if taken else name, fmean(told), len(told)))
    return [each for each in found if each.items and not math.isnan(each.value)]


def show(
    answers: list[Answer],
    names: list[str],
    scores: torch.Tensor,
    judged: Judgement,
    logged: list[Logged],
    step: int,
    most: int | None,
) -> None:
    """Prints TRL's table of completions."""
    columns = dict.fromkeys(name for each in logged for name in each.extra)
    extra = {name: [value for each in logged for value in each.extra[name]] for name in columns}
    print_prompt_completions_sample(
        [each.record["prompt"] for each in answers],
        [each.completion for each in answers],
        dict(zip(names, scores.flatten(0, 1).T.tolist(), strict=True)),
        judged.advantages.flatten().tolist(),
        step,
        most,
        {name: values for name, values in extra.items() if len(values) == len(answers)},
    )
