"""Kubernetes resource quantities, such as `24Gi` and `500m`."""

import math
import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema
from pydantic_core import PydanticKnownError

_PATTERN = r"^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$"
_SCALES: dict[str | None, Decimal] = {
    None: Decimal(1),
    "m": Decimal("0.001"),
    **{unit: Decimal(1000) ** power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTP", 1)},
}


def _checked(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise PydanticKnownError("string_type")
    if not re.fullmatch(_PATTERN, str(value)):
        raise PydanticKnownError("string_pattern_mismatch", {"pattern": _PATTERN})
    return value


Quantity = Annotated[
    int | str,
    BeforeValidator(_checked),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _PATTERN, "maxLength": 32, "minimum": 0}),
]


def amount(quantity: int | str, parts: int = 1) -> int:
    """The quantity in whole units (bytes, for memory), or in these parts of a unit, rounded up."""
    match = re.fullmatch(_PATTERN, str(quantity))
    if match is None:
        raise ValueError(f"{quantity!r} is not a quantity")
    return math.ceil(Decimal(match[1]) * _SCALES[match[2]] * parts)


def readable(size: int) -> str:
    """A number of bytes, for a sentence."""
    if size < 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def rounded_up(size: int) -> str:
    """The quantity that holds so many bytes, for a spec."""
    return f"{math.ceil(size / 2**30)}Gi" if size > 8 * 2**30 else f"{math.ceil(size / 2**20)}Mi"
