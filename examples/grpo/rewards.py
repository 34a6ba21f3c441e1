"""Rewards for sums. `total` is a column of the data, and has a value for each completion."""

import re
from typing import Any

Messages = list[dict[str, str]]


def correct(completions: list[Messages], total: list[int], **_: Any) -> list[float]:
    """1 if the answer's last number is the sum."""
    numbers = (re.findall(r"\d+", completion[0]["content"]) for completion in completions)
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, total, strict=True)]
