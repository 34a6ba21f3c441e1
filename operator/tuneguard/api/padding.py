"""How TRL pads a slice."""

import math

GPU_PADDING = 128
"""On some cards, such as the H100, TRL pads each slice to a multiple of this."""


def padded_length(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
