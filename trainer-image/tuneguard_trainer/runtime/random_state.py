"""The state of every random number generator that a step may draw from."""

import random
from typing import Any, Self

import numpy as np
import torch


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def as_data(self) -> dict[str, Any]:
        """In types that torch loads without running code."""
        numpy = [each.tolist() if isinstance(each, np.ndarray) else each for each in self._numpy]
        return {"python": self._python, "numpy": tuple(numpy), "cpu": self._cpu, "cuda": self._cuda}

    @classmethod
    def from_data(cls, data: dict[str, Any], device: torch.device) -> Self:
        state = cls(device)
        state._python, state._numpy, state._cpu = data["python"], data["numpy"], data["cpu"]
        state._cuda = data["cuda"] if device.type == "cuda" else None
        return state

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)
