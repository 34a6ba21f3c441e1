"""What has become of a job. It is the only state that the controller and a local run keep."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from tuneguard.api.base import Record
from tuneguard.api.pod_options import KubernetesObject
from tuneguard.api.quantity import Quantity
from tuneguard.api.spec import Remedy

Limit = Annotated[int, Field(exclude_if=lambda limit: limit == 0)]
"""0 stands for a limit that does not apply to the job, and is not written out."""


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Cause(StrEnum):
    """Why an attempt failed. When ranks disagree the first in this order wins: the last ones are often echoes."""

    USER_ERROR = "user_error"
    DISK_FULL = "disk_full"
    HARDWARE = "hardware"
    NODE_FAILURE = "node_failure"
    GPU_OOM_FOREIGN = "gpu_oom_foreign"
    MEMORY_LEAK = "memory_leak"
    GPU_OOM_FRAGMENTATION = "gpu_oom_fragmentation"
    GPU_OOM_CAPACITY = "gpu_oom_capacity"
    GPU_OOM_EVAL = "gpu_oom_eval"
    GPU_OOM_LOAD = "gpu_oom_load"
    GPU_OOM_OPTIMIZER = "gpu_oom_optimizer"
    GPU_OOM_SAVE = "gpu_oom_save"
    HOST_OOM = "host_oom"
    SHM_EXHAUSTED = "shm_exhausted"
    DIVERGED = "diverged"
    SERVICE_UNAVAILABLE = "service_unavailable"
    PREEMPTED = "preempted"
    UNKNOWN = "unknown"
    COLLECTIVE_TIMEOUT = "collective_timeout"


GPU_OOM = (
    Cause.GPU_OOM_FRAGMENTATION,
    Cause.GPU_OOM_CAPACITY,
    Cause.GPU_OOM_EVAL,
    Cause.GPU_OOM_LOAD,
    Cause.GPU_OOM_OPTIMIZER,
    Cause.GPU_OOM_SAVE,
)
OUT_OF_MEMORY = (*GPU_OOM, Cause.HOST_OOM)
OF_THE_NODE = (Cause.HARDWARE, Cause.NODE_FAILURE, Cause.GPU_OOM_FOREIGN)


class Settings(Record):
    micro_batch_size: Limit = 0
    """The most rows in one slice. A script has none until reduceBatch sets one."""
    eval_micro_batch_size: int | None = None
    """For a script: the most rows in one slice of an evaluation, once that has run out of memory."""
    token_budget: Limit = 0
    """The most tokens in one slice, with any padding. A longer row runs alone. It follows the memory that the trainer
    finds, unless the spec sets it."""
    eval_token_budget: int | None = None
    """A lower budget for evaluation, once that has run out of memory."""
    generation_budget: int | None = None
    """For grpo: the most tokens that are generated on at once, prompts included, once that has run out of memory."""
    scoring_budget: int | None = None
    """For grpo: the most tokens that are scored at once, once that has run out of memory."""
    max_length: Limit = 0
    """The most tokens in one row."""
    expandable_segments: bool = False
    """Whether the CUDA allocator uses expandable segments."""
    activation_checkpointing: bool | None = None
    """Whether activations may be recomputed in the backward pass. Absent: as the script has it."""
    recompute_above: int | None = None
    """Only a slice of more tokens than this recomputes its activations. Absent: all slices do, or none."""
    memory_limit: Quantity | None = None
    """The trainer's memory limit, once raiseMemory has raised it."""
    shard: bool | None = None
    """Set by shard: the ranks share more of the model than the spec asks. False once it was taken back."""
    sharded_from: str | None = None
    """The strategy that shard was applied to. It does not apply to another that the spec asks for later."""
    tile_layers: bool | None = None
    """Set by tileLayers: the MLPs and the loss run over pieces of a slice. False once it was taken back."""
    offload_activations: bool | None = None
    """Set by offloadActivations: each layer's input waits in host memory, or on a CPU in a temporary file. False once
    it was taken back."""
    offload: bool | None = None
    """Set by offload: the optimizer's state, and sharded weights, are kept in host memory."""
    bf16: bool | None = None
    """Set by bf16: the job computes in bfloat16 in place of float16."""
    gather_on_cpu: bool | None = None
    """Set by gatherOnCpu: the GPU's cache is freed before a save, and shards are joined in host memory."""
    loader_workers: int | None = None
    """A script's loader workers for each rank, once fewerLoaderWorkers has cut them."""
    shm_size: Quantity | None = None
    """The size of /dev/shm, once largerShm has raised it."""
    snapshots: bool | None = None
    """False once they were given up, because the trainer was killed at its memory limit while they took a part."""
    avoid_nodes: list[str] | None = None
    """Nodes that failed, or whose GPU failed or was held by others. The pods prefer any other."""


class Topology(Record):
    nodes: int
    """The number of pods."""
    processes_per_node: int
    """Ranks in each pod."""
    strategy: Literal["ddp", "fsdp", "deepspeed"]
    """The spec's, or the one that the remedy shard has chosen."""
    sharding: Literal["hybrid"] | None = None
    """Absent for full sharding."""
    zero_stage: Literal[2, 3] | None = None
    """For deepspeed."""
    offload: bool | None = None
    """Whether the spec asked for it."""


class InStepRecovery(Record):
    number: Annotated[int, Field(ge=0, le=10**6)]
    """They count from 1 in each attempt."""
    failed_at_step: Annotated[int, Field(ge=0, le=2**62)] | None = None
    """The step that was run again. Absent for a rehearsal and for the reference pass."""
    cause: Cause
    """Why the slice failed."""
    remedy: Remedy
    """What was changed."""
    message: Annotated[str, Field(max_length=512)]
    """What happened, and what was done about it."""


class Attempt(Record):
    number: int
    """Attempts count from 1."""
    settings: Settings
    """What the attempt runs with. They follow its recoveries, and the size that it gives its slices."""
    topology: Topology | None = None
    """The ranks that it was launched with. Absent until then, and for a script."""
    recoveries: list[InStepRecovery] = Field(default=[], exclude_if=lambda it: not it)
    """The times that it ran out of memory and went on, with no relaunch and no step lost."""
    in_pods_of: int | None = None
    """The earlier attempt in whose pods it restarted the ranks. Absent if it got new pods."""
    not_before: datetime | None = None
    """After a failure with no remedy, the attempt waits until this time."""
    started_at: datetime | None = None
    """When all of its pods existed."""
    pods: str | None = None
    """A digest of their uids. No other pod is let through to the scheduler."""
    ended_at: datetime | None = None
    """When it succeeded or failed."""
    resumed_from_step: int | None = None
    """The step of the checkpoint that it started from, or 0."""
    reached_step: int | None = None
    """The last step that it finished."""
    committed_step: int | None = None
    """The step of the newest complete checkpoint."""
    snapshot_every_steps: int | None = None
    """How often its ranks copy their state to memory. A kill loses at most so many steps."""
    no_snapshots_because: str | None = None
    """Why they do not. A kill then loses the steps since the last checkpoint."""
    parameter_share: float | None = None
    """The share of the model's parameters that one rank holds: 1 unless they are sharded."""
    failed_at_step: int | None = None
    """The step in which it failed."""
    cause: Cause | None = None
    """Why it failed."""
    remedy: Remedy | None = None
    """What was changed for the next attempt."""
    moves: int | None = None
    """How many faults of a node have come in a row with no new step, up to this attempt."""
    waited_seconds: int | None = None
    """How long the job has waited for a service with no new step, with the pause after this attempt."""
    message: str | None = None
    """What happened, and what was done about it."""

    @property
    def remedies(self) -> list[Remedy]:
        """Those applied within the attempt, and then the one that followed it."""
        return [each.remedy for each in self.recoveries] + ([self.remedy] if self.remedy else [])


ConditionType = Literal[
    "Running",
    "Blocked",
    "Suspended",
    "Succeeded",
    "Failed",
    "ResultChanged",
    "LossAtZero",
    "MemoryDrift",
    "EditPending",
]


class Condition(Record):
    type: ConditionType
    """Blocked: the pods cannot start, or the job waits for a service. ResultChanged: a remedy changed what the model
    learns. LossAtZero: the loss has stayed at 0, or no reward has favoured an answer, so the model learns nothing.
    MemoryDrift: memory is leaking. EditPending: an edit of the spec waits for the next pods."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: datetime
    """When the condition last changed."""


class Allowance(Record):
    limits: dict[str, int] = {}
    """The deadline and the recovery limits that it failed under. An edit that raises one of these numbers resumes the
    job. minLength is stored as a negative number, since it is a lower minLength that leaves more room."""
    resources: dict[str, int] = {}
    """Its pods' resources, with CPUs in thousandths."""
    surroundings: str = ""
    """A digest of its pods' image, environment, volumes and placement."""


class Edition(Record):
    locked: bool = False
    """Whether the job has a checkpoint, so that the fields which that depends on can no longer change."""
    start_over: int = 0
    """The highest spec.startOver so far. Only a higher one starts the job over."""
    fixed: str | None = None
    """A digest of the fields that a checkpoint depends on."""
    length: str = ""
    """A digest of epochs, maxSteps and patience."""
    slices: str = ""
    """A digest of microBatchSize and tokenBudget."""
    slices_since: int = 0
    """The first attempt that ran with those."""
    routine: str = ""
    """A digest of the other fields whose edit relaunches the job."""


class Extension(Record):
    attempt: int
    """The first attempt after the job had succeeded."""
    step: int
    """The step at which it had ended."""


class Tenure(Record):
    holder: str
    """The name under which the job holds its output folder: its uid, and the attempt since which it does."""
    began_at: datetime | None = None
    """When an edit before the first checkpoint made it start again."""
    unlocked_since: int = 0
    """The attempt since which it has had no checkpoint. Such an edit deletes nothing from before that."""
    run: str | None = None
    """The id in the checkpoints that it has adopted."""
    follows: str | None = None
    """The holder from which it has adopted them."""


class Helper(Record):
    image: str
    """The operator's image."""
    image_pull_policy: str
    """As in a container."""
    image_pull_secrets: list[KubernetesObject] = []
    """As in a pod."""
    security_context: KubernetesObject = {}
    """That of the job's own pods, so that files get the same owner."""


class Goodput(Record):
    step_seconds: float = 0
    """The time that the steps which were kept have taken."""
    wall_seconds: float = 0
    """The time since the job's start, less any for which it was suspended or had ended."""
    as_of: datetime | None = None
    """Up to when that is counted."""

    @property
    def share(self) -> float | None:
        return min(self.step_seconds / self.wall_seconds, 1) if self.step_seconds and self.wall_seconds else None


class Status(Record):
    phase: Phase = Phase.PENDING
    """Where the job stands."""
    message: str = ""
    """Where the job stands, in a sentence."""
    observed_generation: int | None = None
    """The metadata.generation that this status answers."""
    summary: str | None = None
    """What the job trains: the method, LoRA or all weights, the trainable parameters, steps and learning rate."""
    warnings: list[str] = Field(default=[], exclude_if=lambda it: not it)
    """What the trainer found odd in the data, the settings or the checkpoints, though it could go on."""
    inexact_because: str | None = None
    """For a script whose micro-batches were cut into slices: why those may not add up to the same gradient."""
    reason: str | None = None
    """DeadlineExceeded, for a job that has failed for its age and not for a cause."""
    start_time: datetime | None = None
    """When the job was started, or last resumed."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    allowance: Allowance | None = None
    """What the last attempt was given. A failed job goes on once its spec gives more."""
    edition: Edition | None = None
    """The settings that the last attempt was launched with."""
    extension: Extension | None = None
    """Set once a job that had succeeded was made longer."""
    tenure: Tenure | None = None
    """Set once the job has started over, or has adopted checkpoints."""
    conditions: list[Condition] = []
    """Conditions for `kubectl wait`."""
    batch_size: int | None = None
    """Rows in one step, as at the first launch. Absent for a script."""
    step: int = 0
    """The last finished step."""
    total_steps: int | None = None
    """The number of steps in the job."""
    loss: float | None = None
    """The loss of the last finished step."""
    eval_loss: float | None = None
    """The loss for each trained token in the last evaluation."""
    reward: float | None = None
    """For grpo: the mean reward in the last finished step."""
    eval_reward: float | None = None
    """For grpo: the mean reward in the last evaluation."""
    exported_step: int | None = None
    """The step whose weights are in model/: the best one with training.keepBest, else the last."""
    tokens: int = 0
    """The tokens trained on so far, over all ranks and without padding."""
    padded_tokens: int = 0
    """The same, with the padding that ran beside them."""
    steps_lost: int = 0
    """Finished steps that had to be run again."""
    goodput: Goodput | None = None
    """Goodput is stepSeconds divided by wallSeconds."""
    truncated_tokens: int = 0
    """Tokens that the current maxLength cuts from one pass over the training data."""
    attempt: int = 0
    """The number of the current attempt."""
    last_cause: Cause | None = None
    """The cause of the last failure."""
    retries: int = 0
    """Failures in a row that applied no new remedy."""
    attempts: list[Attempt] = []
    """The first attempt, the last ten, and before those up to twenty that led to a remedy."""
    claim_name: str | None = None
    """The claim that holds the output."""
    output_path: str | None = None
    """The output folder: within the claim, or on the machine of a local run."""
    default_queue: str | None = None
    """The queue that Kueue gives the pods of a job on several nodes that names none."""
    helper: Helper | None = None
    """What `tuneguard submit` and `tuneguard fetch` need for a pod that reaches the claim."""

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def pods_attempt(self) -> int:
        """The attempt for which the current one's pods were created."""
        return (self.attempts[-1].in_pods_of if self.attempts else None) or self.attempt

    def condition(self, kind: ConditionType) -> Condition | None:
        """The condition of this kind, if it holds."""
        return next((each for each in self.conditions if each.type == kind and each.status == "True"), None)
