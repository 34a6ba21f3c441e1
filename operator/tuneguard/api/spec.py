"""What a user asks for. Each field's docstring is its text in `kubectl explain` and in docs/spec.md."""

from enum import StrEnum
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from tuneguard.api.base import Count, Section, Text
from tuneguard.api.dataset import Dataset
from tuneguard.api.devices import is_gpu, may_be_gpu
from tuneguard.api.model import Lora as Lora
from tuneguard.api.model import Model as Model
from tuneguard.api.pod_options import KubernetesObject as KubernetesObject
from tuneguard.api.pod_options import Name, PodOptions
from tuneguard.api.quantity import Quantity, amount
from tuneguard.api.rewards import Reward

GPU = "nvidia.com/gpu"
DEFAULT_MAX_LENGTH = 2048
DEFAULT_ROWS_PER_RANK = 8
GRPO_DEFAULTS = {"num_generations": 8, "max_completion_length": 512}
"""TRL's."""
PORTABLE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch")
# Only a new job is held to these, by the schema and by `rules`. One that is stored without them must still open.
ENV_NAME, ENV_VALUE = r"^[^=\x00]*$", r"^[^\x00]*$"

Length = Annotated[int, Field(ge=2, le=100_000_000)]
Method = Literal["sft", "dpo", "kto", "grpo", "reward", "seq2seq", "classification", "script"]


class Remedy(StrEnum):
    EXPANDABLE_SEGMENTS = "expandableSegments"
    REDUCE_BATCH = "reduceBatch"
    ACTIVATION_CHECKPOINTING = "activationCheckpointing"
    SHARD = "shard"
    TILE_LAYERS = "tileLayers"
    OFFLOAD_ACTIVATIONS = "offloadActivations"
    OFFLOAD = "offload"
    RAISE_MEMORY = "raiseMemory"
    TRUNCATE = "truncate"
    BF16 = "bf16"
    GATHER_ON_CPU = "gatherOnCpu"
    FEWER_LOADER_WORKERS = "fewerLoaderWorkers"
    LARGER_SHM = "largerShm"


OptionalRemedy = Literal[
    Remedy.EXPANDABLE_SEGMENTS,
    Remedy.REDUCE_BATCH,
    Remedy.ACTIVATION_CHECKPOINTING,
    Remedy.SHARD,
    Remedy.TILE_LAYERS,
    Remedy.OFFLOAD_ACTIVATIONS,
    Remedy.OFFLOAD,
    Remedy.RAISE_MEMORY,
    Remedy.TRUNCATE,
    Remedy.BF16,
]
"""Those that a job can forbid. The others change neither its result nor what it asks of the cluster."""


class Training(Section):
    batch_size: Count | None = None
    """Rows in one optimizer step, over all ranks; for grpo, prompts. No remedy changes it, and it need not divide by
    the ranks. Default: 8 for each rank of the first attempt."""
    micro_batch_size: Count | None = None
    """The most rows in one slice, which is a micro-batch of a step. Default: no limit but tokenBudget."""
    token_budget: Count | None = None
    """The most tokens in one slice, padding included. A longer row runs alone. Default: as many as fit in
    memory, which `tuneguard plan` shows."""
    max_length: Length | None = None
    """The most tokens in one row; for grpo, in a prompt with its answer. Default: 2048, for grpo with
    args.max_completion_length on top, or the model's context if that is shorter."""
    epochs: float = Field(default=1, gt=0)
    """Passes over the data."""
    max_steps: Count | None = None
    """Train for this many steps, in place of epochs."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The peak learning rate. Default: that of the method's config, such as 2e-5 for sft and 1e-6 for dpo."""
    save_steps: Count | None = None
    """Save a checkpoint every so many steps. Default: by the clock, at least every 10 minutes."""
    keep_checkpoints: Count = 2
    """How many checkpoints to keep."""
    keep_best: bool | None = None
    """Export the step with the lowest evaluation loss (for grpo, the highest reward), or the best
    args.metric_for_best_model, in place of the last."""
    patience: Count | None = None
    """Stop early, after this many evaluations in a row that are no better than the best one."""
    args: dict[str, Any] = {}
    """Any other option of the method's TRL or transformers config. Those that Tuneguard owns are refused."""


class Distributed(Section):
    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """How ranks share the work: ddp copies the model, fsdp (FSDP2) and deepspeed (ZeRO) shard it."""
    nodes: int = Field(default=1, ge=1, le=1024)
    """The number of pods."""
    processes_per_node: Annotated[int, Field(ge=1, le=128)] | None = None
    """Ranks in each pod. Default: the pod's nvidia.com/gpu limit, or 1."""
    sharding: Literal["full", "hybrid"] | None = None
    """For fsdp: full shards over all ranks; hybrid shards within a node and copies across nodes. Default: full."""
    zero_stage: Literal[2, 3] | None = None
    """For deepspeed: 2 shards gradients and optimizer state, 3 the weights too. Default: 3."""
    config: dict[str, Any] | None = None
    """For deepspeed: settings laid over the generated DeepSpeed config."""
    offload: bool | None = None
    """For fsdp and deepspeed: keep the optimizer's state in host memory from the start, and sharded weights too.
    Without it, the remedy offload does so once the GPU has run out."""


class Resources(Section):
    limits: dict[str, Quantity] = Field(default={}, max_length=32)
    """The most that each pod's trainer may use, such as memory and nvidia.com/gpu."""
    requests: dict[str, Quantity] = Field(default={}, max_length=32)
    """What is set aside for each pod's trainer. Default: the limits."""


class ResourceClaim(Section):
    name: Name
    """The claim's name within the pod."""
    resource_claim_name: Name | None = None
    """An existing ResourceClaim."""
    resource_claim_template_name: Name | None = None
    """A ResourceClaimTemplate, from which each pod gets a claim of its own."""


class Storage(Section):
    claim_name: Name | None = None
    """An existing PersistentVolumeClaim. Default: a new one, JOB-storage, that outlives the job."""
    size: Quantity = "50Gi"
    """The size of the new claim."""
    storage_class_name: Annotated[str, Field(max_length=253)] | None = None
    """The storage class of the new claim. Default: the cluster's."""
    access_modes: list[Literal["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany"]] | None = Field(
        default=None, max_length=3
    )
    """The access modes of the new claim. Default: ReadWriteMany for several nodes, else ReadWriteOnce."""
    output_path: Annotated[str, Field(max_length=255, pattern=r"^[-\w][-.\w]*(/[-\w][-.\w]*)*$")] | None = None
    """The output folder, within the volume. Default: the job's name."""
    adopt: bool | None = None
    """Go on from the checkpoints that another job has left in the output folder, if its model, data and settings are
    the same. Without it, such a folder is refused."""


class Recovery(Section):
    remedies: list[OptionalRemedy] = Field(default=list(get_args(OptionalRemedy)), max_length=16)
    """The remedies that are allowed. truncate and bf16 change the result, and reduceBatch may change a script's."""
    min_length: Length | None = None
    """truncate never cuts rows shorter than this. Default: a quarter of maxLength."""
    max_memory: Quantity | None = None
    """raiseMemory may raise the memory limit up to this. Default: memory is never raised."""
    max_attempts: Count = 5
    """The job fails after this many failures in a row that apply no new remedy."""
    rehearse: bool = True
    """Try the training and evaluation slices that need the most memory before the first step and after each remedy."""
    hang_seconds: Count | None = None
    """The shortest silence that counts as a hang. A job with slow steps gets longer by itself. Default: 60, or 600 for
    a script."""

    service_wait_seconds: Annotated[int, Field(ge=0, le=1_000_000_000)] | None = None
    """How long the job waits for the Hub, an object store or a registry that is unavailable. Default: 3600."""

    @property
    def service_patience(self) -> int:
        return 3600 if self.service_wait_seconds is None else self.service_wait_seconds

    def allows(self, remedy: Remedy) -> bool:
        return remedy in self.remedies or remedy not in get_args(OptionalRemedy)


class Export(Section):
    merge: bool = False
    """Merge the adapter into the base model, in model/. The adapter itself is then in adapter/. Needs lora."""
    push: Annotated[str, Field(max_length=1024, pattern=r"^[a-z][a-z0-9+]*://.+$")] | None = None
    """Upload model/ to the Hub, as hf://ORG/NAME (private if new), or to an fsspec URL such as s3://BUCKET/PATH."""
    drop_checkpoints: bool | None = None
    """Delete the checkpoints once the model is exported. The job can then no longer be extended or export again."""
    secret_name: Text | None = None
    """A Secret whose keys become variables of the trainer, such as HF_TOKEN or AWS_ACCESS_KEY_ID."""


class EnvVar(Section):
    name: Text = Field(json_schema_extra={"pattern": ENV_NAME})
    """The name of the variable, which cannot hold `=`."""
    value: str | None = Field(default=None, json_schema_extra={"pattern": ENV_VALUE})
    """Its value."""
    value_from: KubernetesObject | None = None
    """Where its value comes from, as in a container: a Secret, for example."""


class Workload(Section):
    """The part of the spec that a pod is told. An older trainer image refuses a field that it does not know, so one
    that is added here must be left out unless it is set."""

    method: Method = "sft"
    """What the model learns from: examples (sft), pairs (dpo), good and bad answers (kto), rewards for its own
    answers (grpo), inputs and outputs (seq2seq), or classes (classification). reward trains a reward model on pairs.
    With script, your own code does the training."""
    rewards: list[Text] | None = Field(default=None, min_length=1, max_length=32)
    """For method: grpo, what scores the answers: Python functions, as FILE.py:NAME or MODULE:NAME, and reward models,
    by folder or Hub id. Paths start where other relative paths do."""
    script: Text | None = None
    """For method: script, the Python file that each rank runs. Its path starts where other relative paths do."""
    command: list[str] | None = Field(default=None, min_length=1, max_length=256)
    """For method: script, in place of script: the program that each pod runs once, with no shell. The image need not
    have Tuneguard."""
    args: list[str] = Field(default=[], max_length=1024)
    """The arguments of the script or the command, as written."""
    # A script has no model and no dataset. It gets blank ones, which are never written out.
    model: Model = Field(default_factory=lambda: Model.model_construct(name=""), exclude_if=lambda it: not it.name)
    """The model to start from. Required, except for method: script."""
    lora: Lora | None = None
    """Train a LoRA adapter. Absent: a full fine-tune."""
    dataset: Dataset = Field(
        default_factory=lambda: Dataset.model_construct(train=""), exclude_if=lambda it: it.train == ""
    )
    """The data. Required, except for method: script. Relative paths start at the storage volume, or at the job file's
    folder in a local run."""
    training: Training = Training()
    """Steps, lengths and the optimizer."""
    distributed: Distributed = Distributed()
    """How many ranks train, and how they share the model. After an edit, the job saves its last step and goes on."""
    resources: Resources = Resources()
    """The resources of each pod's trainer."""
    resource_claims: list[ResourceClaim] = Field(default=[], max_length=32, exclude_if=lambda it: not it)
    """Claims for Dynamic Resource Allocation, as in a pod. The trainer gets all of them, and must find a GPU."""
    device_memory_limit: Quantity | None = None
    """A cap on each rank's allocator: a fraction of the GPU, or on a CPU this much above the loaded model."""
    storage: Storage = Storage()
    """The volume for checkpoints, logs and the exported model."""
    start_over: Annotated[int, Field(ge=0, le=2**53)] | None = None
    """Raise this number to train from step 0 in the same output folder. That deletes the checkpoints, the model and the
    logs that a job of this name left there under a lower number. Any other field can change in the same edit."""
    export: Export = Export()
    """What is done with the trained model, besides saving it in the output folder."""
    recovery: Recovery = Recovery()
    """What Tuneguard may do when an attempt fails."""
    image: Text | None = None
    """The trainer image. Default: the one that the chart names."""
    image_pull_secrets: list[KubernetesObject] = []
    """Secrets for pulling the images, as in a pod."""
    env: list[EnvVar] = []
    """Environment variables of the trainer, as in a container."""
    volumes: list[KubernetesObject] = []
    """More volumes, as in a pod."""
    volume_mounts: list[KubernetesObject] = []
    """Where the trainer mounts those volumes, as in a container."""
    node_selector: dict[str, str] = {}
    """Labels that a node must have, as in a pod."""
    tolerations: list[KubernetesObject] = []
    """Taints that the pods tolerate, as in a pod."""
    termination_grace_period_seconds: int = Field(default=120, ge=0, le=86_400)
    """How long a trainer that is told to stop has to save its last step, as in a pod."""


class Spec(PodOptions, Workload):
    @property
    def is_script(self) -> bool:
        return self.method == "script"

    @property
    def gpus(self) -> int:
        return amount(self.resources.limits.get(GPU, 0))

    @property
    def devices(self) -> dict[str, int]:
        """Each pod's resources that are GPUs or may be."""
        asked = self.resources.requests | self.resources.limits
        return {name: amount(count) for name, count in asked.items() if may_be_gpu(name) and amount(count)}

    @property
    def gpu_request(self) -> str | None:
        """What says that the job is for a GPU, in words."""
        claims = (f"the resource claim {claim.name}" for claim in self.resource_claims)
        return next(filter(is_gpu, self.devices), None) or next(claims, None)

    @property
    def ranks_per_node(self) -> int:
        return self.distributed.processes_per_node or max(self.gpus, 1)

    @property
    def ranks(self) -> int:
        return self.distributed.nodes * self.ranks_per_node

    @property
    def batch_size(self) -> int:
        return self.training.batch_size or DEFAULT_ROWS_PER_RANK * self.ranks

    def _grpo_count(self, option: str) -> int:
        """The trainer refuses a value that is no count."""
        given = self.training.args.get(option)
        return given if isinstance(given, int) and 0 < given <= 10**8 else GRPO_DEFAULTS[option]

    @property
    def group_size(self) -> int:
        """How many rows a step trains on for each row of the data."""
        return self._grpo_count("num_generations") if self.method == "grpo" else 1

    @property
    def longest_answer(self) -> int:
        """The most tokens that the model itself adds to a row."""
        return self._grpo_count("max_completion_length") if self.method == "grpo" else 0

    @property
    def max_length(self) -> int:
        return self.training.max_length or DEFAULT_MAX_LENGTH + self.longest_answer

    @property
    def named_rewards(self) -> list[Reward]:
        return list(map(Reward.named, self.rewards or ()))

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.group_size

    @property
    def rows_per_rank(self) -> int:
        """Of a step, rounded up."""
        return -(-self.rows_per_step // self.ranks)

    @property
    def shards_weights(self) -> bool:
        return self.distributed.strategy == "fsdp" or self.zero_stage == 3

    @property
    def zero_stage(self) -> Literal[2, 3] | None:
        return (self.distributed.zero_stage or 3) if self.distributed.strategy == "deepspeed" else None

    @property
    def shards_quantized(self) -> bool:
        return self.model.quantization is not None and self.distributed.strategy == "fsdp"

    @property
    def trains_single_embeddings(self) -> bool:
        """Of a layer that is otherwise frozen. peft can do that only where a rank holds the layer, so not in ZeRO-3."""
        if self.lora is None or not self.model.add_tokens:
            return False
        return not any(
            word in str((self.lora.args or {}).get("modules_to_save")) for word in ("embed", "wte", "shared")
        )

    @property
    def is_portable(self) -> bool:
        """Whether any ranks can read its checkpoints, under any strategy. Other jobs save as their libraries do."""
        optimizer = self.training.args.get("optim")
        return not self.is_script and self.distributed.config is None and optimizer in (None, *PORTABLE_OPTIMIZERS)

    @property
    def shm_volume(self) -> KubernetesObject | None:
        """The spec's own volume for /dev/shm."""
        names = [mount.get("name") for mount in self.volume_mounts if mount.get("mountPath") == "/dev/shm"]
        return next((volume for volume in self.volumes if volume.get("name") in names), None)

    @property
    def plain_env(self) -> dict[str, str]:
        """The variables whose values stand in the spec."""
        return {variable.name: variable.value or "" for variable in self.env if variable.value_from is None}


def with_changes(spec: Spec, section: str, **changes: Any) -> Spec:
    """A copy in which some fields of one section differ."""
    return spec.model_copy(update={section: getattr(spec, section).model_copy(update=changes)})
