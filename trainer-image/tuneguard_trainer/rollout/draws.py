"""Draws each answer's tokens with random numbers of its own, so that it does not matter which answers share a slice."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import LogitsProcessor

Key = tuple[int, int, int, int]
"""The seed, the step, the row and the sample's number."""

_TOKENS_AHEAD = 16


class Draws(LogitsProcessor):
    """Goes last, and leaves the drawn token with the highest score.

    Another slice rounds the logits differently. Along a cumulative sum, that would move the draw whenever it fell among
    rare tokens. The Gumbel-max trick moves it only in a near tie. It is used twice, for a block of the vocabulary and
    then within that block, which takes a few hundred random numbers for a token in place of a vocabulary's worth.
    """

    def __init__(self, keys: Sequence[Key]) -> None:
        # RandomState, unlike Generator, gives the same numbers in every NumPy release, and they are the same for a GPU.
        self._streams = [np.random.RandomState(key) for key in keys]
        self._ahead: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows, vocabulary = scores.shape
        side = math.isqrt(vocabulary - 1) + 1
        blocks = pad(scores, (0, side * side - vocabulary), value=-math.inf).view(rows, side, side)
        for_block, for_token = self._noise(side, scores.device)
        block = (blocks.logsumexp(dim=2) + for_block).argmax(dim=1)
        within = (blocks[torch.arange(rows, device=scores.device), block] + for_token).argmax(dim=1)
        return scores.scatter_(1, (block * side + within).clamp(max=vocabulary - 1)[:, None], math.inf)

    def _noise(self, side: int, device: torch.device) -> torch.Tensor:
        if not self._ahead:
            uniform = np.stack([each.random_sample((_TOKENS_AHEAD, 2, side)) for each in self._streams], axis=2)
            self._ahead = list(torch.from_numpy(uniform).to(device).log_().neg_().log_().neg_().float())
        return self._ahead.pop(0)
