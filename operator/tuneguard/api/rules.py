"""What a schema cannot say. Each rule is written twice, in CEL for the API server and in Python for a local run.

tests/cluster/test_validation.py gives both the same jobs, and expects the same messages.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import ge, gt
from typing import Any

from tuneguard.api.cel import DISTRIBUTED as _D
from tuneguard.api.cel import GPUS, LONGEST_SLIP, MILLIBYTES, PER_NODE, SCRIPT, SIZES, is_a_size
from tuneguard.api.edits import refused_edits as refused_edits  # for those who import it from here
from tuneguard.api.job import FineTuneJob
from tuneguard.api.owned_args import OWNED_ARGS
from tuneguard.api.spec import ENV_NAME, ENV_VALUE, GPU, Spec

# A pod is named JOB-ATTEMPT-NODE, and that name is its host name: 63 characters at most.
MAX_NAME = 50
_NAME = "^[a-z]([-a-z0-9]*[a-z0-9])?$"

_NO_MODEL, _NO_DATA = "!has(self.spec.model)", "!has(self.spec.dataset)"
_GRPO = "self.spec.method == 'grpo'"
_NO_BETA, _BETA = "!has(self.spec.training.args.beta)", "double(self.spec.training.args.beta)"
_OWN_ARGUMENTS = "the script's own TrainingArguments set it"
_STRATEGIES_FOR = {None: ("ddp", "fsdp", "deepspeed"), "4bit": ("ddp", "fsdp"), "8bit": ("ddp",)}


@dataclass(frozen=True)
class Rule:
    field: str
    message: str
    cel: str
    holds: Callable[[FineTuneJob], bool]


def _only_for(strategy: str, field: str) -> Rule:
    return Rule(
        f"spec.distributed.{field}",
        f"{field} needs strategy: {strategy}",
        f"!has({_D}.{field}) || {_D}.strategy == '{strategy}'",
        lambda job: field not in job.spec.distributed.to_dict() or job.spec.distributed.strategy == strategy,
    )


def _owned(option: str, reason: str) -> Rule:
    return Rule(
        f"spec.training.args.{option}",
        f"this option cannot be set: {reason}",
        f"!has(self.spec.training.args.{option})",
        lambda job: job.spec.training.args.get(option) is None,
    )


def _value(job: FineTuneJob, field: str) -> object:
    """Of a field of the spec, given by its dotted path. None if it has its default."""
    value: Any = job.spec.model_dump(mode="json", exclude_defaults=True)
    for name in field.split("."):
        value = value.get(name) if value else None
    return value


def _given(job: FineTuneJob, field: str) -> bool:
    return _value(job, field) is not None


def _needed_by_methods(field: str) -> Rule:
    return Rule(
        f"spec.{field}",
        f"{field} is required, except for method: script",
        f"{SCRIPT} || has(self.spec.{field})",
        lambda job: job.spec.is_script or _given(job, field),
    )


def _only_for_scripts(field: str, absent: str = "") -> Rule:
    return Rule(
        f"spec.{field}",
        f"{field} needs method: script",
        f"{SCRIPT} || {absent or f'!has(self.spec.{field})'}",
        lambda job: job.spec.is_script or not _given(job, field),
    )


def _not_for_scripts(field: str, reason: str, absent: str = "") -> Rule:
    return Rule(
        f"spec.{field}",
        f"this field does not apply to method: script, because {reason}",
        f"!({SCRIPT}) || {absent or f'!has(self.spec.{field})'}",
        lambda job: not job.spec.is_script or not _given(job, field),
    )


def _needs_evaluations(field: str, is_off: str = "") -> Rule:
    return Rule(
        f"spec.training.{field}",
        f"{field} follows evaluations, so it needs dataset.eval or dataset.evalFraction",
        f"!has(self.spec.training.{field}){is_off}"
        " || (has(self.spec.dataset) && (has(self.spec.dataset.eval) || has(self.spec.dataset.evalFraction)))",
        lambda job: not job.spec.training.to_dict().get(field) or job.spec.dataset.has_held_out,
    )


def _in_bytes(field: str) -> Rule:
    """A job that is stored already must still take a status. `QUANTITY_EDIT_RULE` covers its edits."""
    return Rule(
        f"spec.{field.removesuffix('.memory')}",
        MILLIBYTES,
        f"has(self.status) || {is_a_size(field)}",
        lambda job: not (text := str(_value(job, field))).endswith("m") or len(text) > LONGEST_SLIP,
    )


def _beta_is(job: FineTuneJob, beside_zero: Callable[[float, float], bool]) -> bool:
    beta = job.spec.training.args.get("beta")
    return beta is None or (isinstance(beta, int | float) and beside_zero(beta, 0))


def _min_length_fits(job: FineTuneJob) -> bool:
    least, most = job.spec.recovery.min_length, job.spec.training.max_length
    return least is None or most is None or least <= most


def _claim_can_be_shared(job: FineTuneJob) -> bool:
    modes = job.spec.storage.access_modes
    return job.spec.distributed.nodes == 1 or modes is None or "ReadWriteMany" in modes


RULES = [
    Rule(
        "metadata.name",
        f"the name must be at most {MAX_NAME} characters, to leave room in the names of its pods",
        f"size(self.metadata.name) <= {MAX_NAME}",
        lambda job: len(job.metadata.name) <= MAX_NAME,
    ),
    Rule(
        "metadata.name",
        "the name must be a host name: a lower-case letter, then lower-case letters, digits and hyphens",
        f"self.metadata.name.matches('{_NAME}')",
        lambda job: re.fullmatch(_NAME, job.metadata.name) is not None,
    ),
    Rule(
        "spec.distributed.processesPerNode",
        f"each process needs a GPU of its own: processesPerNode is above the {GPU} limit",
        f"{GPUS} == 0 || {PER_NODE} <= {GPUS}",
        lambda job: job.spec.gpus == 0 or job.spec.ranks_per_node <= job.spec.gpus,
    ),
    _only_for("fsdp", "sharding"),
    _only_for("deepspeed", "zeroStage"),
    _only_for("deepspeed", "config"),
    Rule(
        "spec.distributed.offload",
        "offload needs strategy: fsdp or deepspeed, which one GPU can run too",
        f"!has({_D}.offload) || !{_D}.offload || {_D}.strategy != 'ddp'",
        lambda job: not job.spec.distributed.offload or job.spec.distributed.strategy != "ddp",
    ),
    Rule(
        "spec.distributed.sharding",
        "hybrid shards within a node, so it needs at least 2 processes per node",
        f"!has({_D}.sharding) || {_D}.sharding != 'hybrid' || {PER_NODE} > 1",
        lambda job: job.spec.distributed.sharding != "hybrid" or job.spec.ranks_per_node > 1,
    ),
    Rule(
        "spec.model.masterWeights",
        "float16 and deepspeed always keep float32 master weights",
        f"{_NO_MODEL} || self.spec.model.masterWeights"
        f" || (self.spec.model.dtype != 'float16' && {_D}.strategy != 'deepspeed')",
        lambda job: job.spec.model.master_weights or (job.spec.model.dtype != "float16" and not job.spec.zero_stage),
    ),
    Rule(
        "spec.recovery.minLength",
        "minLength cannot be above training.maxLength",
        "!has(self.spec.recovery.minLength) || !has(self.spec.training.maxLength)"
        " || self.spec.recovery.minLength <= self.spec.training.maxLength",
        _min_length_fits,
    ),
    Rule(
        "spec.storage.accessModes",
        "several nodes share one volume, so it must be ReadWriteMany",
        f"{_D}.nodes == 1 || !has(self.spec.storage.accessModes) || 'ReadWriteMany' in self.spec.storage.accessModes",
        _claim_can_be_shared,
    ),
    Rule(
        "spec.model.quantization",
        "quantized weights cannot be trained, so quantization needs lora",
        f"{_NO_MODEL} || !has(self.spec.model.quantization) || has(self.spec.lora)",
        lambda job: job.spec.model.quantization is None or job.spec.lora is not None,
    ),
    Rule(
        "spec.model.quantization",
        "quantization needs strategy: ddp, or fsdp for 4bit",
        f"{_NO_MODEL} || !has(self.spec.model.quantization) || {_D}.strategy == 'ddp'"
        f" || ({_D}.strategy == 'fsdp' && self.spec.model.quantization == '4bit')",
        lambda job: job.spec.distributed.strategy in _STRATEGIES_FOR[job.spec.model.quantization],
    ),
    Rule(
        "spec.export.merge",
        "there is no adapter to merge without lora",
        "!self.spec.export.merge || has(self.spec.lora)",
        lambda job: not job.spec.export.merge or job.spec.lora is not None,
    ),
    Rule(
        "spec.training.batchSize",
        "kto needs at least 2 rows in a step, because its KL term pairs them",
        "self.spec.method != 'kto' || !has(self.spec.training.batchSize) || self.spec.training.batchSize > 1",
        lambda job: job.spec.method != "kto" or job.spec.batch_size > 1,
    ),
    Rule(
        "spec.training.args.beta",
        "beta must be above 0: at 0 the loss has no gradient, and nothing is learned",
        f"{_GRPO} || {_NO_BETA} || {_BETA} > 0.0",
        lambda job: job.spec.method == "grpo" or _beta_is(job, gt),
    ),
    Rule(
        "spec.training.args.beta",
        "beta must be 0 or more",
        f"!({_GRPO}) || {_NO_BETA} || {_BETA} >= 0.0",
        lambda job: job.spec.method != "grpo" or _beta_is(job, ge),
    ),
    Rule(
        "spec.rewards",
        "method: grpo needs rewards, and no other method takes them",
        f"({_GRPO}) == has(self.spec.rewards)",
        lambda job: (job.spec.method == "grpo") == (job.spec.rewards is not None),
    ),
    Rule(
        "spec.dataset.train",
        "dataset needs either train or mix, and not both",
        f"{_NO_DATA} || has(self.spec.dataset.train) != has(self.spec.dataset.mix)",
        lambda job: (job.spec.dataset.train is None) != (job.spec.dataset.mix is None),
    ),
    Rule(
        "spec.dataset.evalFraction",
        "evalFraction stands in place of eval, so only one of them can be set",
        f"{_NO_DATA} || !has(self.spec.dataset.eval) || !has(self.spec.dataset.evalFraction)",
        lambda job: not (job.spec.dataset.eval and job.spec.dataset.eval_fraction),
    ),
    _needs_evaluations("keepBest", " || !self.spec.training.keepBest"),
    _needs_evaluations("patience"),
    Rule(
        "spec.model.problemType",
        "problemType needs method: classification",
        f"{_NO_MODEL} || !has(self.spec.model.problemType) || self.spec.method == 'classification'",
        lambda job: job.spec.model.problem_type is None or job.spec.method == "classification",
    ),
    *map(_in_bytes, SIZES),
    _needed_by_methods("model"),
    _needed_by_methods("dataset"),
    _only_for_scripts("script"),
    _only_for_scripts("command"),
    _only_for_scripts("args", "size(self.spec.args) == 0"),
    Rule(
        "spec.script",
        "method: script needs either script or command, and not both",
        f"!({SCRIPT}) || has(self.spec.script) != has(self.spec.command)",
        lambda job: not job.spec.is_script or (job.spec.script is None) != (job.spec.command is None),
    ),
    _not_for_scripts("model", "the script loads its own model"),
    _not_for_scripts("lora", "the script adds its own adapter"),
    _not_for_scripts("dataset", "the script loads its own data"),
    *(
        _not_for_scripts(f"training.{field}", _OWN_ARGUMENTS)
        for field in ("batchSize", "microBatchSize", "maxSteps", "learningRate")
    ),
    _not_for_scripts("training.epochs", _OWN_ARGUMENTS, "double(self.spec.training.epochs) == 1.0"),
    _not_for_scripts("training.args", _OWN_ARGUMENTS, "size(dyn(self.spec.training.args)) == 0"),
    _not_for_scripts("training.maxLength", "the script tokenizes its own rows"),
    _not_for_scripts("training.tokenBudget", "a script's slices are bounded in rows"),
    _not_for_scripts("export.dropCheckpoints", "a script may still fail after its model is exported"),
    _not_for_scripts("recovery.minLength", "a script's rows are never truncated"),
    *(_owned(option, reason) for option, (_, reason) in OWNED_ARGS.items()),
]


def _refusal(rule: Rule) -> str:
    return f"{rule.field}: Forbidden: {rule.message}"


def _broken_patterns(spec: Spec) -> Iterator[str]:
    for index, variable in enumerate(spec.env):
        if not re.fullmatch(ENV_NAME, variable.name):
            field = f"spec.env[{index}].name"
            yield f"{field}: Invalid value: {json.dumps(variable.name)}: {field} in body should match '{ENV_NAME}'"
        if not re.fullmatch(ENV_VALUE, variable.value or ""):  # not quoted, since it may be a secret
            yield f"spec.env[{index}].value in body should match '{ENV_VALUE}'"


def broken_rules(job: FineTuneJob) -> list[str]:
    return [*_broken_patterns(job.spec), *(_refusal(rule) for rule in RULES if not rule.holds(job))]
