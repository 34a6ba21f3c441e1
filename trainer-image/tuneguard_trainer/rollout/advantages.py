"""From a step's rewards to each answer's advantage over its group. It follows TRL, over the whole step."""

from typing import NamedTuple

import torch
from trl import GRPOConfig
from trl.trainer.utils import nanstd

_SLACK = 1e-4


class Judgement(NamedTuple):
    """Each has a row for each group, and a column for each of its answers."""

    rewards: torch.Tensor
    """The weighted sum. NaN where no reward applies."""
    advantages: torch.Tensor
    spreads: torch.Tensor
    """The standard deviation that the advantage is, or could be, scaled by."""


def judge(scores: torch.Tensor, args: GRPOConfig) -> Judgement:
    """`scores` has one more dimension, for the rewards, and NaN where one does not apply."""
    weights = torch.tensor(args.reward_weights or [1.0] * scores.shape[2], dtype=torch.float32)
    unscored = scores.isnan().all(dim=2)

    def weighted(each: torch.Tensor) -> torch.Tensor:
        return (each * weights).nansum(dim=2).masked_fill(unscored, torch.nan)

    rewards = weighted(scores)
    if args.multi_objective_aggregation == "normalize_then_sum":
        summed = weighted((scores - scores.nanmean(dim=1, keepdim=True)) / (_spread_in_groups(scores) + _SLACK))
        lead, spreads, is_scaled = summed - summed.nanmean(), _spread(summed), True
    else:
        lead, is_scaled = rewards - rewards.nanmean(dim=1, keepdim=True), args.scale_rewards != "none"
        spreads = _spread(rewards) if args.scale_rewards == "batch" else _spread_in_groups(rewards)
    advantages = lead / (spreads + _SLACK) if is_scaled else lead
    return Judgement(rewards, advantages.nan_to_num(nan=0.0), spreads.expand_as(rewards))


def _spread_in_groups(values: torch.Tensor) -> torch.Tensor:
    return nanstd(values, dim=1, keepdim=True) if values.shape[1] > 1 else torch.zeros_like(values)


def _spread(values: torch.Tensor) -> torch.Tensor:
    return nanstd(values.flatten()) if values.numel() > 1 else torch.zeros(())
