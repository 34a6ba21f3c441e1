"""Which edits a job refuses once it has a checkpoint. Each rule is written in CEL and in Python, as in `rules`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from tuneguard.api.base import Section
from tuneguard.api.cel import DISTRIBUTED, MILLIBYTES, PER_NODE, SCRIPT, SIZES, earlier, is_a_size
from tuneguard.api.dataset import Dataset
from tuneguard.api.spec import GPU, PORTABLE_OPTIMIZERS, Lora, Model, Spec, Storage, Training
from tuneguard.api.status import Phase, Status

LENGTH = ("training.epochs", "training.maxSteps", "training.patience")
SLICES = ("training.microBatchSize", "training.tokenBudget")
ROUTINE = ("training.saveSteps", "training.keepCheckpoints", "model.attnImplementation", "dataset.eval")
_SECTIONS: dict[str, type[Section]] = {
    "model": Model,
    "lora": Lora,
    "dataset": Dataset,
    "training": Training,
    "storage": Storage,
}
FIXED_FIELDS = ("method", "rewards", *_SECTIONS)
FREE_PATHS = (*LENGTH, *SLICES, *ROUTINE, "storage.adopt")
"""No checkpoint depends on these. Any other field of those sections is fixed, a new one too."""
FIXED_PATHS = [
    path
    for section, kind in _SECTIONS.items()
    for name in kind.model_fields
    if (path := f"{section}.{to_camel(name)}") not in FREE_PATHS
]
REPORTING_ARGS = (
    *("report_to", "run_name", "disable_tqdm", "log_level"),
    *("logging_steps", "logging_strategy", "logging_first_step"),
)
"""Free as well, but the API server can compare training.args only as a whole."""

_WAY_OUT = "undo the edit, or raise spec.startOver above status.edition.startOver to train from step 0"
_DEPENDS = f"this field cannot change, because the job's checkpoints depend on it; {_WAY_OUT}"
_TIED = (
    "the checkpoints of a script, of a job with distributed.config, and of an optim other than adamw_torch(_fused)"
    f" are tied to how they were sharded; {_WAY_OUT}"
)

# Every rule also runs at each write of the status, which cannot edit the spec. Most of those report a step, and this
# halves what they cost the API server. A job without a status is unlocked, so the error that it raises here is dropped.
_IS_PROGRESS = "self.status.step != oldSelf.status.step"
_START_OVER = "(has(self.spec.startOver) ? self.spec.startOver : 0)"
_NOT_BEGUN = "!has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt == 0"
_HAS_EDITION = "has(oldSelf.status.edition)"
_UNLOCKED = (
    f"{_NOT_BEGUN} || ({_HAS_EDITION} && !oldSelf.status.edition.locked)"
    f" || {_START_OVER} > ({_HAS_EDITION} ? oldSelf.status.edition.startOver : 0)"
)
_PORTABLE = (
    f"!({SCRIPT}) && !has({DISTRIBUTED}.config)"
    f" && (!has(self.spec.training.args.optim) || self.spec.training.args.optim in {list(PORTABLE_OPTIMIZERS)})"
)
_WHOLE = f"!({SCRIPT}) && {DISTRIBUTED}.strategy == 'ddp'"
_CAN_MOVE = f"({_PORTABLE} && {earlier(_PORTABLE)}) || ({_WHOLE} && {earlier(_WHOLE)})"
_SAME_DISTRIBUTED, _SAME_PER_NODE = f"{DISTRIBUTED} == {earlier(DISTRIBUTED)}", f"{PER_NODE} == {earlier(PER_NODE)}"


@dataclass(frozen=True)
class EditRule:
    field: str
    message: str
    condition: str
    holds: Callable[[Spec, Spec], bool]

    @property
    def cel(self) -> str:
        return f"{_IS_PROGRESS} || {_UNLOCKED} || ({self.condition})"


def value_at(spec: Spec, path: str) -> Any:
    section, _, name = path.partition(".")
    part = getattr(spec, section)
    return part and part.to_dict().get(name)


def _both_have(section: str) -> str:
    return f"has(self.spec.{section}) && has(oldSelf.spec.{section})"


def _same(path: str) -> str:
    new, old = f"self.spec.{path}", f"oldSelf.spec.{path}"
    return f"(has({new}) == has({old}) && (!has({new}) || {new} == {old}))"


def _fixed(path: str) -> EditRule:
    section = path.partition(".")[0]
    same = _same(path)
    if path == "lora.targetModules":  # it has no type, so CEL sees it only as a part of the whole
        others = (_same(each) for each in FIXED_PATHS if each.startswith("lora.") and each != path)
        same = f"self.spec.lora == oldSelf.spec.lora || !({' && '.join(others)})"

    def holds(before: Spec, after: Spec) -> bool:
        is_gone = section == "lora" and None in (before.lora, after.lora)
        is_same = value_at(before, path) == value_at(after, path)
        return is_gone or is_same or (path == "training.args" and not _changed_args(before, after))

    return EditRule(f"spec.{path}", _DEPENDS, f"!({_both_have(section)}) || {same}", holds)


def _changed_args(before: Spec, after: Spec) -> list[str]:
    old, new = before.training.args, after.training.args
    return [name for name in old | new if old.get(name) != new.get(name) and name not in REPORTING_ARGS]


def _present_or_absent(path: str, has: Callable[[Spec], object]) -> EditRule:
    return EditRule(
        f"spec.{path}",
        f"this field cannot be added or removed, because the job's checkpoints depend on it; {_WAY_OUT}",
        f"has(self.spec.{path}) == has(oldSelf.spec.{path})",
        lambda before, after: (has(before) is None) == (has(after) is None),
    )


def follows_evaluations(spec: Spec) -> bool:
    return bool(spec.training.keep_best or spec.training.patience)


def _can_move(before: Spec, after: Spec) -> bool:
    """Under DDP every rank reads the whole checkpoint, in any format. A script's steps depend on its ranks."""
    stays_whole = before.distributed.strategy == after.distributed.strategy == "ddp" and not after.is_script
    return (before.is_portable and after.is_portable) or stays_whole


def is_tied_to_its_ranks(spec: Spec) -> bool:
    return not _can_move(spec, spec)


EDIT_RULES = [
    EditRule("spec.method", _DEPENDS, _same("method"), lambda before, after: before.method == after.method),
    EditRule("spec.rewards", _DEPENDS, _same("rewards"), lambda before, after: before.rewards == after.rewards),
    _present_or_absent("lora", lambda spec: spec.lora),
    _present_or_absent("training.patience", lambda spec: spec.training.patience),
    *map(_fixed, FIXED_PATHS),
    EditRule(
        "spec.dataset.eval",
        f"this field cannot change, because the best step was chosen by it; {_WAY_OUT}",
        f"!({_both_have('dataset')}) || {_same('dataset.eval')} || !(has(self.spec.training.patience)"
        " || (has(self.spec.training.keepBest) && self.spec.training.keepBest))",
        lambda before, after: before.dataset.eval == after.dataset.eval or not follows_evaluations(after),
    ),
    EditRule(
        "spec.distributed",
        f"this field cannot change, because {_TIED}",
        f"{_SAME_DISTRIBUTED} || {_CAN_MOVE}",
        lambda before, after: before.distributed == after.distributed or _can_move(before, after),
    ),
    EditRule(
        "spec.resources.limits",
        f"the {GPU} limit sets the number of ranks, which cannot change, because {_TIED}",
        f"!({_SAME_DISTRIBUTED}) || {_SAME_PER_NODE} || {_CAN_MOVE}",
        lambda before, after: (
            before.distributed != after.distributed or before.ranks == after.ranks or _can_move(before, after)
        ),
    ),
]

_SUCCEEDED = "has(oldSelf.status.phase) && oldSelf.status.phase == 'Succeeded' && has(oldSelf.status.step)"
_SHORTER = f"a job that has succeeded can only be made longer; {_WAY_OUT}"
FEWER_STEPS = EditRule(
    "spec.training.maxSteps",
    _SHORTER,
    f"!({_SUCCEEDED}) || !has(self.spec.training.maxSteps) || self.spec.training.maxSteps >= oldSelf.status.step",
    lambda before, after: True,  # it takes the status: see `refused_edits`
)
FEWER_EPOCHS = EditRule(
    "spec.training.epochs",
    _SHORTER,
    f"!({_SUCCEEDED}) || has(self.spec.training.maxSteps) || has(oldSelf.spec.training.maxSteps)"
    " || double(self.spec.training.epochs) >= double(oldSelf.spec.training.epochs)",
    lambda before, after: (
        bool(before.training.max_steps or after.training.max_steps) or after.training.epochs >= before.training.epochs
    ),
)


@dataclass(frozen=True)
class ServerRule:
    """A rule on edits that a local run does not need: it is never behind, and checks its whole file each time."""

    field: str
    message: str
    cel: str


UPGRADE_RULE = ServerRule(
    "spec.distributed",
    "the ranks cannot change until a controller of version 0.3.0 or later has recorded status.batchSize",
    f"{SCRIPT} || {_NOT_BEGUN} || has(oldSelf.status.batchSize) || ({_SAME_DISTRIBUTED} && {_SAME_PER_NODE})",
)
"""Only the spec from before an edit tells a default batch size."""
UNSEEN_START_RULE = ServerRule(
    "spec.startOver",
    "this field cannot be lowered until the controller has started the job over",
    f"{_START_OVER} >= {earlier(_START_OVER)} || {_NOT_BEGUN}"
    f" || ({_HAS_EDITION} && oldSelf.status.edition.startOver >= {earlier(_START_OVER)})",
)
"""The job would otherwise go on from checkpoints that were trained with other settings."""
QUANTITY_EDIT_RULE = ServerRule(
    "spec",
    MILLIBYTES,
    f"{_IS_PROGRESS} || ({' && '.join(f'({is_a_size(each)})' for each in SIZES)}) || self.spec == oldSelf.spec",
)
ALL_EDIT_RULES: list[EditRule | ServerRule] = [
    *EDIT_RULES,
    *(FEWER_STEPS, FEWER_EPOCHS, UPGRADE_RULE, UNSEEN_START_RULE, QUANTITY_EDIT_RULE),
]


def refused_edits(before: Spec, after: Spec, status: Status | None = None) -> list[str]:
    """For a job that has a checkpoint, and does not start over."""
    broken = [rule for rule in EDIT_RULES if not rule.holds(before, after)]
    if status and status.phase is Phase.SUCCEEDED:
        broken += [FEWER_STEPS] * ((after.training.max_steps or status.step) < status.step)
        broken += [FEWER_EPOCHS] * (not FEWER_EPOCHS.holds(before, after))
    options = [f"spec.training.args.{name}" for name in _changed_args(before, after)]
    return [
        f"{field}: Forbidden: {rule.message}"
        for rule in broken
        for field in (options if rule.field == "spec.training.args" else [rule.field])
    ]
