"""Wrong jobs, each with the refusal that both the API server and `tuneguard run` must give."""

from support.jobs import manifest, merged, script_spec

_M = "in a size, m means thousandths of a byte"
_STRATEGY = "spec.distributed.{0}: Forbidden: {0} needs strategy: {1}"
_NOT_FOR_SCRIPTS = "spec.{}: Forbidden: this field does not apply to method: script, because"


def _script(**spec):
    return manifest(**script_spec(**spec))


INVALID = {
    "method": (manifest(method="ppo"), 'spec.method: Unsupported value: "ppo": supported values: "sft"'),
    "remedy": (manifest(recovery={"remedies": ["pray"]}), 'spec.recovery.remedies[0]: Unsupported value: "pray"'),
    "stage": (
        manifest(distributed={"strategy": "deepspeed", "zeroStage": 1}),
        'spec.distributed.zeroStage: Unsupported value: 1: supported values: "2", "3"',
    ),
    "required": (manifest(model={"name": None}), "spec.model.name: Required value"),
    "unknown": (manifest(training={"batch_size": 8}), 'unknown field "spec.training.batch_size"'),
    "type": (manifest(training={"learningRate": "3e-5"}), "spec.training.learningRate in body must be of type number"),
    "minimum": (manifest(training={"batchSize": 0}), "batchSize in body should be greater than or equal to 1"),
    "positive": (manifest(training={"learningRate": 0}), "learningRate in body should be greater than 0"),
    "quantity": (manifest(deviceMemoryLimit="24GB"), "spec.deviceMemoryLimit in body should match"),
    "millibytes": (manifest(resources={"limits": {"memory": "1300m"}}), f"spec.resources.limits: Forbidden: {_M}"),
    "millibyte-cap": (manifest(recovery={"maxMemory": "1.5m"}), f"spec.recovery.maxMemory: Forbidden: {_M}"),
    "escape": (manifest(storage={"outputPath": "../other"}), "spec.storage.outputPath in body should match"),
    "env-name": (manifest(env=[{"name": "A=B"}]), 'spec.env[0].name: Invalid value: "A=B": spec.env[0].name in body'),
    "env-value": (manifest(env=[{"name": "A", "value": "\0"}]), "spec.env[0].value in body should match"),
    "long-name": (manifest("n" * 51), "metadata.name: Forbidden: the name must be at most 50 characters"),
    "dotted-name": (manifest("llama-3.1"), "metadata.name: Forbidden: the name must be a host name"),
    "few-gpus": (
        manifest(distributed={"processesPerNode": 2}, resources={"limits": {"nvidia.com/gpu": 1}}),
        "each process needs a GPU of its own",
    ),
    "sharding": (manifest(distributed={"sharding": "full"}), _STRATEGY.format("sharding", "fsdp")),
    "zero": (manifest(distributed={"zeroStage": 2}), _STRATEGY.format("zeroStage", "deepspeed")),
    "overlay": (manifest(distributed={"config": {"a": 1}}), _STRATEGY.format("config", "deepspeed")),
    "offload": (manifest(distributed={"offload": True}), "offload needs strategy: fsdp or deepspeed"),
    "script-budget": (_script(training={"tokenBudget": 512}), _NOT_FOR_SCRIPTS.format("training.tokenBudget")),
    "hybrid": (manifest(distributed={"strategy": "fsdp", "sharding": "hybrid"}), "at least 2 processes per node"),
    "master": (manifest(model={"dtype": "float16", "masterWeights": False}), "always keep float32 master weights"),
    "min-length": (manifest(training={"maxLength": 8}, recovery={"minLength": 9}), "minLength cannot be above"),
    "access": (manifest(distributed={"nodes": 2}, storage={"accessModes": ["ReadWriteOnce"]}), "must be ReadWriteMany"),
    "qlora": (manifest(model={"quantization": "4bit"}), "quantization needs lora"),
    "sharded-qlora": (
        manifest(model={"quantization": "8bit"}, lora={}, distributed={"strategy": "fsdp"}),
        "quantization needs strategy: ddp",
    ),
    "qlora-zero": (
        manifest(model={"quantization": "4bit"}, lora={}, distributed={"strategy": "deepspeed"}),
        "quantization needs strategy: ddp, or fsdp for 4bit",
    ),
    "merge": (manifest(export={"merge": True}), "there is no adapter to merge without lora"),
    "kto": (manifest(method="kto", training={"batchSize": 1}), "kto needs at least 2 rows in a step"),
    "beta": (
        manifest(method="dpo", training={"args": {"beta": 0}}),
        "spec.training.args.beta: Forbidden: beta must be",
    ),
    "grpo-beta": (
        manifest(method="grpo", rewards=["a.py:b"], training={"args": {"beta": -1}}),
        "spec.training.args.beta: Forbidden: beta must be 0 or more",
    ),
    "no-rewards": (manifest(method="grpo"), "spec.rewards: Forbidden: method: grpo needs rewards"),
    "stray-rewards": (manifest(rewards=["a.py:b"]), "and no other method takes them"),
    "no-model": (manifest(model=None), "spec.model: Forbidden: model is required, except for method: script"),
    "no-dataset": (manifest(dataset=None), "spec.dataset: Forbidden: dataset is required"),
    "no-rows": (manifest(dataset={"train": None}), "dataset needs either train or mix"),
    "two-sources": (manifest(dataset={"mix": [{"train": "a"}]}), "dataset needs either train or mix, and not both"),
    "two-evaluations": (manifest(dataset={"eval": "a", "evalFraction": 0.1}), "only one of them can be set"),
    "best": (manifest(training={"keepBest": True}), "keepBest follows evaluations, so it needs dataset.eval"),
    "patience": (_script(training={"patience": 2}), "patience follows evaluations, so it needs dataset.eval"),
    "problem": (manifest(model={"problemType": "regression"}), "problemType needs method: classification"),
    "stray-script": (manifest(script="train.py"), "spec.script: Forbidden: script needs method: script"),
    "stray-command": (manifest(command=["train"]), "spec.command: Forbidden: command needs method: script"),
    "stray-args": (manifest(args=["--fast"]), "spec.args: Forbidden: args needs method: script"),
    "no-program": (_script(script=None), "needs either script or command"),
    "two-programs": (_script(script="train.py", command=["train"]), "needs either script or command, and not both"),
    "script-model": (_script(model={"name": "m"}), _NOT_FOR_SCRIPTS.format("model")),
    "script-dataset": (_script(dataset={"train": "t"}), _NOT_FOR_SCRIPTS.format("dataset")),
    "script-lora": (_script(lora={}), _NOT_FOR_SCRIPTS.format("lora")),
    "script-batch": (_script(training={"batchSize": 8}), _NOT_FOR_SCRIPTS.format("training.batchSize")),
    "script-epochs": (_script(training={"epochs": 2}), _NOT_FOR_SCRIPTS.format("training.epochs")),
    "script-options": (_script(training={"args": {"seed": 1}}), _NOT_FOR_SCRIPTS.format("training.args")),
    "script-length": (_script(recovery={"minLength": 8}), "because a script's rows are never truncated"),
    "owned": (
        manifest(training={"args": {"auto_find_batch_size": True}}),
        "spec.training.args.auto_find_batch_size: Forbidden: this option cannot be set: it would change which rows",
    ),
}

_FSDP, _SGD = {"distributed": {"strategy": "fsdp"}}, {"training": {"args": {"optim": "sgd"}}}
_TWO_NODES, _TWO_GPUS = {"distributed": {"nodes": 2}}, {"resources": {"limits": {"nvidia.com/gpu": 2}}}
# A spec, an edit, and whether that is allowed.
MOVES = {
    "strategy": ({"training": {"batchSize": 3, "args": {"optim": "adamw_torch"}}}, merged(_FSDP, _TWO_NODES), True),
    "gpus": (_FSDP, _TWO_GPUS, True),
    "whole": (_SGD, _TWO_NODES, True),
    "optimizer": (_SGD, _FSDP, False),
    "config": ({"distributed": {"strategy": "deepspeed", "config": {"a": 1}}}, _TWO_GPUS, False),
    "new-config": ({"distributed": {"strategy": "deepspeed"}}, {"distributed": {"config": {"a": 1}}}, False),
    "script": (script_spec(), _TWO_NODES, False),
}
