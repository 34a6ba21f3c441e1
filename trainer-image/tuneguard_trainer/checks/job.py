"""All that can be known of a job without its weights. `validate` and the job itself both start here."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel

from tuneguard_trainer.builder.recipe import Recipe
from tuneguard_trainer.checks.libraries import missing_libraries, unknown_libraries
from tuneguard_trainer.checks.model import head_faults, model_faults, tokenizer_faults, weightless_model
from tuneguard_trainer.checks.options import option_faults
from tuneguard_trainer.checks.rewards import answer_faults, try_rewards
from tuneguard_trainer.data.classes import MULTI_LABEL, REGRESSION
from tuneguard_trainer.data.rows import Data
from tuneguard_trainer.models.adapters import lora_in_effect, settings_at_odds
from tuneguard_trainer.models.strategies import deepspeed_config
from tuneguard_trainer.runtime.faults import Faults
from tuneguard_trainer.runtime.user_warnings import warn


def examine(
    recipe: Recipe, read_data: Callable[[], Data], inputs: Path, *, build_model: bool, same_libraries: bool = True
) -> tuple[Data, PreTrainedModel | None]:
    """Raises all the faults together. Returns the rows, and the model without its weights if that was built.

    A job that an earlier release began has a checkpoint, so its settings cannot change. Their faults only warn.
    """
    spec, base, args, faults, settings = recipe.spec, recipe.base, recipe.args, Faults(), Faults()
    tokenizer = recipe.tokenizer
    settings.extend(option_faults(recipe))
    settings.extend(unknown_libraries(spec, args))
    settings.extend(model_faults(spec, base))
    settings.extend(tokenizer_faults(base, tokenizer, args))
    settings.extend(settings_at_odds(spec, base))
    for missing in missing_libraries(spec, args):
        if same_libraries:
            settings.found.append(missing)
        else:
            warn(f"{missing} here. The job's image must have it.")
    if recipe.strict:
        faults.extend(settings.found)
    else:
        for fault in settings.found:
            warn(f"{fault}. The job goes on as it began.")
    with faults.noted():
        recipe.schedule(rows=1)
    if spec.zero_stage:
        with faults.noted():
            deepspeed_config(spec)

    data = model = None
    with faults.noted():
        data = read_data()
        recipe.configure_head(data.classes, tokenizer.pad_token_id)
        faults.extend(head_faults(base))
        if spec.rewards:
            faults.extend(answer_faults(recipe, data))
            try_rewards(recipe, data, inputs, same_libraries)
    if build_model:
        with faults.noted():
            model = weightless_model(recipe)
    faults.refuse()
    assert data is not None
    return data, model


def summary(recipe: Recipe, trained: int | None, parameters: int | None, steps: int) -> str:
    spec, lora = recipe.spec, lora_in_effect(recipe.spec, recipe.base)
    how = f"LoRA (r {lora.r}, alpha {lora.alpha})" if lora else "a full fine-tune"
    how += f" on {spec.model.quantization} weights" if spec.model.quantization else ""
    counts = f"{trained:,} trainable parameters of {parameters:,}, " if parameters else ""
    length = f"{steps:,} step{'s' * (steps != 1)} with batch size {spec.batch_size:,}"
    length += f" and {spec.group_size:,} answers to each prompt" * bool(spec.longest_answer)
    problem = recipe.base.config.problem_type if recipe.method.head else None
    kind = {MULTI_LABEL: " (multi-label)", REGRESSION: " (regression)"}.get(problem or "", "")
    return f"Method {spec.method}{kind}, {how}: {counts}{length}, learning rate {recipe.learning_rate:g}."
