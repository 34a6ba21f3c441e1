"""For a job that learns from its own answers: checks what those depend on, and tries its rewards."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from transformers import TrainerState

from tuneguard.api.base import BadInput
from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.checks.model import head_faults
from tuneguard_trainer.data.prompts import columns_of
from tuneguard_trainer.data.rows import Data
from tuneguard_trainer.models.flat_rows import rescales_positions_above
from tuneguard_trainer.rollout.answers import Answer
from tuneguard_trainer.rollout.frozen import find_reward_models
from tuneguard_trainer.rollout.functions import Logged, RewardFunction
from tuneguard_trainer.rollout.options import dropout_warnings
from tuneguard_trainer.runtime.faults import Faults
from tuneguard_trainer.runtime.user_warnings import warn

MADE_UP_ANSWER = "The answer is 42."


def answer_faults(recipe: Recipe, data: Data) -> Iterator[str]:
    for each in dropout_warnings(recipe.spec):
        warn(each)
    longest = max(int(rows.cut_lengths[0].max()) for rows in (data.train, data.eval) if rows)
    if (most := rescales_positions_above(recipe.base.config)) and longest > most:
        yield (
            f"A prompt with its answer can have {longest:,} tokens. Beyond {most:,}, this model changes its RoPE for "
            f"all rows of a slice, so the answers would depend on the slices. Set training.maxLength to {most}"
        )


def try_rewards(recipe: Recipe, data: Data, inputs: Path, same_libraries: bool) -> None:
    """Each function is called once, with one group. A reward model's weights are not read."""
    spec, tokenizer, faults = recipe.spec, recipe.tokenizer, Faults()
    ids = tokenizer(MADE_UP_ANSWER, add_special_tokens=False)["input_ids"]
    answer = Answer.to(data.train.take([0])[0], ids, tokenizer)
    state = TrainerState(max_steps=recipe.schedule(len(data.train)).total_steps)
    for reward in (each for each in spec.named_rewards if each.function):
        with faults.noted(), redirect_stdout(sys.stderr):
            try:
                RewardFunction(reward, inputs)([answer] * spec.group_size, columns_of(data), state, Logged())
            except BadInput as error:
                if same_libraries or not isinstance(error.__cause__, ModuleNotFoundError):
                    raise
                warn(f"{error}. The job's image must have that.")
    with faults.noted():
        for model in find_reward_models(spec, inputs).values():
            model.row(answer)
            with model.as_subject():
                for fault in head_faults(model.base):
                    raise BadInput(fault)
            if not data.train.conversational:
                warn(
                    f"The prompts are text, so as in TRL, {model.entry} reads a prompt and its answer with no special "
                    "token. method: reward trains with one at the end. Conversations avoid the difference."
                )
    faults.refuse()
