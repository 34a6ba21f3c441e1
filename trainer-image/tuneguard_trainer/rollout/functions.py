"""Loads a user's reward functions, calls them as TRL does, and says where one went wrong."""

import asyncio
import copy
import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from transformers import TrainerState

from tuneguard.api.base import BadInput
from tuneguard.api.rewards import Reward
from tuneguard.api.spelling import did_you_mean
from tuneguard.storage.manifests import checksum
from tuneguard.storage.python_files import imported_beside
from tuneguard_trainer.rollout.answers import Answer
from tuneguard_trainer.runtime.errors import is_out_of_memory

_LARGEST = float(np.finfo(np.float32).max)
_event_loop = cache(asyncio.new_event_loop)
"""One for all calls, since a client that a function keeps is tied to its loop."""


@dataclass
class Logged:
    """What the functions have passed to `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extra: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class RewardFunction:
    def __init__(self, reward: Reward, inputs: Path) -> None:
        self._subject, self._place = f"rewards: {reward}", None
        self._file = str(inputs / reward.location)
        if not reward.is_module and not (reward.is_file and Path(self._file).is_file()):
            raise BadInput(f"{self._subject}: there is no Python file {self._file}")
        with self._blamed("cannot be imported"):
            module = (
                import_module(reward.location)
                if reward.is_module
                else _run_file(self._file, checksum(Path(self._file)))
            )
        self._file = module.__file__ or self._file
        if not callable(function := getattr(module, reward.function or "", None)):
            known = [name for name, each in vars(module).items() if callable(each)]
            raise BadInput(f"{self._subject}: {self._file} has no such function{did_you_mean(reward.name, known)}")
        self._function, plain = function, inspect.unwrap(getattr(function, "func", function))
        code = getattr(plain, "__code__", None) or getattr(type(plain).__call__, "__code__", None)
        self._place = code and f"{code.co_filename}, line {code.co_firstlineno}"

    def __call__(
        self,
        answers: list[Answer],
        columns: Sequence[str],
        state: TrainerState,
        logged: Logged,
        divisible: bool = False,
    ) -> list[float]:
        """NaN stands for a None, with which a function says that it does not apply to an answer.

        If the answers are `divisible`, running out of memory is left to the remedies.
        """
        given = {name: [each.record.get(name) for each in answers] for name in columns}
        given["prompts"] = [each.record["prompt"] for each in answers]
        given["completions"], given["completion_ids"] = [it.completion for it in answers], [it.ids for it in answers]
        with self._blamed("failed", divisible):
            returned = self._function(
                **copy.deepcopy(given),  # a function may change what it gets
                trainer_state=state,
                log_metric=lambda name, value: logged.metrics[str(name)].append(float(value)),
                log_extra=lambda column, values: logged.extra[str(column)].extend(map(str, values)),
            )
            if inspect.isawaitable(returned):
                returned = _event_loop().run_until_complete(returned)
            values = list(returned) if isinstance(returned, Iterator) else returned
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise self._fault(f"returned {values!r:.60}, where a list with a number for each completion is needed")
        if len(values) != len(answers):
            raise self._fault(
                f"returned {len(values):,} value{'s' * (len(values) != 1)} for {len(answers):,} completions"
            )
        return [self._number(value, answer) for value, answer in zip(values, answers, strict=True)]

    def _number(self, value: Any, answer: Answer) -> float:
        if value is None:
            return math.nan
        is_number = (
            hasattr(value, "__float__") and not isinstance(value, str) and math.prod(getattr(value, "shape", ())) == 1
        )
        if is_number and abs(value) <= _LARGEST:
            return float(value)
        text = answer.completion if isinstance(answer.completion, str) else answer.completion[0].get("content")
        raise self._fault(
            f"returned {value!r:.60} for the completion {text!r:.120}. "
            "A reward is a finite number, or None where the function does not apply"
        )

    def _fault(self, what: str, place: str | None = None) -> BadInput:
        return BadInput(f"{self._subject} ({place or self._place or self._file}) {what}")

    @contextmanager
    def _blamed(self, what: str, may_run_out: bool = False) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if may_run_out and is_out_of_memory(error):
                raise
            lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == self._file]
            lines += [error.lineno] if isinstance(error, SyntaxError) and error.filename == self._file else []
            place = f"{self._file}, line {lines[-1]}" if lines else None
            raise self._fault(f"{what}: {type(error).__name__}: {error!s:.400}", place) from error


@cache
def _run_file(path: str, content: str) -> ModuleType:
    """Once for all of its functions. It can import the files beside it."""
    found = spec_from_file_location(f"tuneguard_rewards_{content}", path)
    assert found is not None
    module = sys.modules[found.name] = module_from_spec(found)
    for name, beside in imported_beside(Path(path)).items():
        if name in sys.modules and not beside.samefile(other := sys.modules[name].__file__ or sys.executable):
            raise ImportError(f"{beside} has the name of a module that is in use ({other}). Rename it")
    sys.path.insert(0, folder := str(Path(path).parent))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))  # cached bytecode could hide a quick edit
    finally:  # from now on, it must hide no module that the libraries import
        sys.path.remove(folder)
        sys.path.append(folder)
    return module
