"""Plans a job from within the job, while its weights load.

A trace builds a second trainer out of fake tensors, and the libraries keep both in global state. So it runs in a fork.
"""

import multiprocessing
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from tuneguard.api.spec import Remedy, Spec
from tuneguard.api.status import Settings
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.builder.recipe import Recipe, recipe_for
from tuneguard_trainer.compat.overriding import overriding
from tuneguard_trainer.data.classes import Classes
from tuneguard_trainer.data.rows import Data
from tuneguard_trainer.engine.context import Context
from tuneguard_trainer.engine.slicing.costs import MemoryCost
from tuneguard_trainer.models.base import BaseModel
from tuneguard_trainer.models.long_rows import remedies_in
from tuneguard_trainer.plan.estimate import Estimator
from tuneguard_trainer.plan.memory_cost import memory_cost
from tuneguard_trainer.plan.room import Limits
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import RowMaker, densest_row
from tuneguard_trainer.runtime.user_warnings import forget_listeners, warn

PATIENCE_SECONDS = 300


class Forecast(NamedTuple):
    cost: MemoryCost | None = None
    uses_every_weight: bool = False
    """Each trained weight gets a gradient from every slice."""


@dataclass(frozen=True)
class _Question:
    spec: Spec
    base: BaseModel
    on_gpu: bool
    limits: Limits
    remedies: list[Remedy]
    length: int
    answer: int
    """Of the densest row."""
    longest_answer: int
    classes: Classes
    pad_token_id: int | None
    reward_parameters: int


class Forecaster:
    def __init__(self, folder: Path) -> None:
        """Make it before the process has a GPU or peers. The trace's trainer wants a `folder`, and writes nothing."""
        forking = multiprocessing.get_context("fork")
        self._pipe, theirs = forking.Pipe()
        self._process = forking.Process(target=_serve, args=(theirs, self._pipe, folder), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, recipe: Recipe, data: Data, context: Context, dtype: torch.dtype, limits: Limits) -> None:
        spec, row = _as_it_runs(recipe.spec, context.launch.attempt.settings, dtype), densest_row(recipe, data)
        facts = (
            remedies_in(context.launch.attempt.settings),
            row.length,
            row.answer,
            int(data.train.answer_lengths.max()),
            row.classes,
            recipe.tokenizer.pad_token_id,
            recipe.reward_parameters,
        )
        with suppress(BrokenPipeError):
            self._pipe.send(_Question(spec, replace(recipe.base), context.ranks.on_gpu, limits, *facts))

    def answer(self) -> Forecast:
        try:
            found = self._pipe.recv() if self._pipe.poll(PATIENCE_SECONDS) else f"it took over {PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            found = "the process that traces it has died"
        self._process.kill()
        self._process.join()
        if isinstance(found, Forecast):
            return found
        warn(f"The job's memory cannot be predicted, so its slices start at their largest and recompute: {found:.300}")
        return Forecast()


def _as_it_runs(spec: Spec, settings: Settings, dtype: torch.dtype) -> Spec:
    """With what remedies and the device have made of it."""
    spec = spec.model_copy(deep=True)
    spec.model = spec.model.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    spec.distributed.offload = bool(settings.offload)
    if settings.activation_checkpointing and not first_settings(spec).activation_checkpointing:
        spec.training.args["activation_checkpointing"] = True
    return spec


def _serve(pipe: Connection, other_end: Connection, folder: Path) -> None:
    other_end.close()  # so that the rank's death ends the wait below
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # a fork has none of OpenMP's threads
    forget_listeners()
    question = pipe.recv()
    with overriding(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
        try:
            pipe.send(_forecast(question, folder))
        except Exception as error:  # a model's code may raise anything when its tensors have no memory
            pipe.send(str(error) or type(error).__name__)


def _forecast(question: _Question, folder: Path) -> Forecast:
    recipe = recipe_for(question.spec, question.base, reward_parameters=question.reward_parameters)
    recipe.configure_head(question.classes, question.pad_token_id)
    job = Estimator(question.spec, Tracer(recipe, question.on_gpu, folder).with_remedies(question.remedies))
    densest = RowMaker(recipe, question.length, question.answer, question.classes)
    cost = memory_cost(job, densest, replace(densest, answer=question.longest_answer), question.limits)
    drops_layers = any("layerdrop" in name and value for name, value in recipe.base.config.to_dict().items())
    return Forecast(cost, job.tracer.has_used_every_weight and not drops_layers)
