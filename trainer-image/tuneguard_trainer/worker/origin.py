"""What a built-in method's weights came from, and whether a job may resume from them."""

from pathlib import Path

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard.storage.checkpoints import TRAINERS_FORMAT
from tuneguard.storage.manifests import checksum
from tuneguard.storage.python_files import imported_beside
from tuneguard_trainer.checkpoints.store import RULES, Checkpoint, Origin
from tuneguard_trainer.models.base import BaseModel
from tuneguard_trainer.rollout.frozen import find_reward_models
from tuneguard_trainer.runtime.user_warnings import warn


def origin_of(base: BaseModel, data: str, resumed: Checkpoint | None, rewards: dict[str, str] | None = None) -> Origin:
    origin = Origin(
        model=base.fingerprint,
        model_commit=base.named_revision,
        weights=base.weights_checksum(),
        tokenizer=base.tokenizer_fingerprint,
        rewards=rewards or None,
        data=data,
        rules=resumed.manifest.origin.rules if resumed else RULES,
    )
    if resumed and (changed := _change(resumed.manifest.origin, origin)):
        raise BadInput(
            f"{changed} since step {resumed.manifest.step} was committed. "
            "Put it back, raise startOver, or start a new job in another output folder"
        )
    for name, was in (resumed.manifest.origin.rewards or {}).items() if resumed else ():
        if resumed and (rewards or {}).get(name) != was:
            warn(
                f"The reward {name} has changed, and scores the steps after {resumed.manifest.step:,} in its new form."
            )
    return origin


def reward_digests(spec: Spec, inputs: Path, resumed: Checkpoint | None) -> dict[str, str]:
    """By name. A model from the Hub has its revision, and a function from an installed module has none."""
    models, digests = find_reward_models(spec, inputs, resumed.manifest.origin.rewards if resumed else None), {}
    for each in spec.named_rewards:
        if each.location in models:
            base = models[each.location].base
            digests[each.name] = base.named_revision or base.weights_checksum()
        elif each.is_file:
            path = inputs / each.location
            digests[each.name] = " ".join(map(checksum, (path, *imported_beside(path).values())))
    return digests


def _change(was: Origin, now: Origin) -> str | None:
    if (was.model, was.model_commit) != (now.model, now.model_commit) or was.weights not in (None, now.weights):
        return "The model has changed"
    if was.data == now.data:
        return None
    if was.tokenizer not in (None, now.tokenizer):
        return "The tokenizer or its chat template has changed"
    if was.rules < RULES:
        return (
            "An earlier release began this job, and its tokens cannot be used or made again. "
            "The training data, the tokenizer or the folder .tuneguard/tokens has changed"
        )
    return "The training data has changed"


def require_readable(resumed: Checkpoint | None, spec: Spec) -> None:
    """Trainer's own checkpoint loads only under the strategy that wrote it, and ZeRO's only on as many ranks."""
    if resumed is None or resumed.manifest.format_version != TRAINERS_FORMAT:
        return
    stage = 3 if resumed.files_like("*zero_pp_rank_*_model_states.pt") else 2
    ranks, is_fsdp = len(resumed.files_like("*_optim_states.pt")), bool(resumed.files_like("*.distcp"))
    was = _strategy("deepspeed" if ranks else "fsdp" if is_fsdp else "ddp", stage, ranks)
    if was != _strategy(spec.distributed.strategy, spec.zero_stage, spec.ranks):
        raise BadInput(
            f"An earlier release committed step {resumed.manifest.step}, in a form that loads only under {was}. "
            "Put that back. The job can move once it has committed another step"
        )


def _strategy(name: str, stage: int | None, ranks: int) -> str:
    return f"strategy: {name}" + (f" with zeroStage {stage} on {ranks} ranks" if name == "deepspeed" else "")
