"""What the trainer and the guard tell each other, and the controller, about an attempt."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field
from pydantic_core import from_json, to_json

from tuneguard.api.base import Count, Record
from tuneguard.api.launch import LAUNCH_VARIABLE as LAUNCH_VARIABLE  # for those who import these two from here
from tuneguard.api.launch import Launch as Launch
from tuneguard.api.quantity import readable
from tuneguard.api.spec import Remedy
from tuneguard.api.status import Cause, InStepRecovery, Settings

MAX_RECOVERIES, MAX_WARNINGS = 128, 16
TERMINATION_MESSAGE_BYTES = 4096
_LEAST_NEEDED = ("settings", "recoveries", "summary", "warnings", "error")

# A pod runs its user's code, so what it reports is bounded. The API server refuses a figure beyond 64 bits.
Steps = Annotated[int, Field(ge=0, le=2**62)]
Size = Annotated[int, Field(ge=0, lt=2**63)]


class Activity(StrEnum):
    LOAD = "load"
    REFERENCE = "reference"
    TRAIN = "train"
    OPTIMIZER = "optimizer"
    EVAL = "eval"
    SAVE = "save"
    SCRIPT = "script"
    """A user's own code, outside `tuneguard_trainer.train`."""
    DONE = "done"


class Stage(StrEnum):
    """A part of a step, or of an evaluation, that comes before the loss and has slices of its own."""

    GENERATION = "generation"
    SCORING = "scoring"


class SliceShape(Record):
    rows: int = Field(ge=1, le=10**9)
    length: int = Field(ge=1, le=10**9)
    """Of the longest row."""
    flat_tokens: int | None = Field(default=None, ge=1, le=10**18)
    """Set when rows of different lengths lie end to end."""
    recomputes: bool | None = None
    """Whether it checkpoints its activations. Absent unless the job chooses that for each slice."""
    stage: Stage | None = None
    """In generation, `length` counts the longest answer that is allowed."""

    @property
    def tokens(self) -> int:
        return self.flat_tokens or self.rows * self.length

    def __str__(self) -> str:
        if self.flat_tokens and self.rows > 1:
            return f"{self.flat_tokens:,} tokens in {self.rows:,} rows"
        return f"{self.rows:,} x {self.length:,} tokens"


class Memory(Record):
    """One rank's memory, in bytes. docs/monitoring.md says what each figure is on a GPU and on a CPU."""

    allocated: Size
    reserved: Size
    peak: Size
    limit: Size | None = None
    allocator_retries: int | None = None
    device_used: int | None = None
    device_total: int | None = None


class Card(Record):
    """What NVML says of a rank's GPU. A figure is absent where the card does not keep it."""

    utilization: float | None = None
    corrected_errors: Size | None = None
    uncorrected_errors: Size | None = None
    xid_errors: Size | None = None
    last_xid: Size | None = None


class Answers(Record):
    """What the model generated in one step."""

    reward: float | None = None
    """The mean. Absent if no reward applied to any answer."""
    length: float = Field(ge=0, le=10**9)
    """The mean, in tokens."""
    cut_off: float = Field(ge=0, le=1)
    """The share that reached the limit before they ended."""
    first_length: float = Field(ge=0, le=10**9)
    """The mean in the attempt's first step."""


class Progress(Record):
    step: Steps
    total_steps: Steps
    resumed_from_step: Steps
    committed_step: Steps
    committed_seconds: float = 0
    """How much of this attempt's training time its checkpoints hold."""
    portable: bool = False
    """Other ranks could go on from `committed_step`, under any strategy."""
    tokens: Size = 0
    """Tokens trained on up to `step`, over all ranks and without padding."""
    padded_tokens: Size = 0
    """The same, with the padding and the fillers that ran beside them."""
    step_seconds: float = Field(default=0, ge=0, le=10**10)
    """The time that the steps up to `step` took, each counted once."""
    waiting_seconds: float | None = None
    """For how long in this attempt the mean rank has waited for the others. Absent for a script."""
    loss: float | None = None
    zero_loss_steps: Steps = 0
    """Steps in a row, up to `step`, whose loss was 0, or whose rewards favoured no answer."""
    eval_loss: float | None = None
    answers: Answers | None = None
    eval_reward: float | None = None
    exported_step: Steps | None = None
    max_length: Size = 0
    truncated_tokens: Size = 0
    parameter_share: float | None = None


class Snapshots(Record):
    every_steps: Steps | None = None
    """How often the rank can afford one. Absent while it takes none."""
    none_because: str | None = None
    held: Size = 0
    """The bytes that this rank's take."""
    held_by_all: Size = 0


class Committed(Record):
    """A checkpoint that was made of snapshots."""

    step: Steps
    portable: bool
    trained_seconds: float
    """As `Progress.committed_seconds`."""
    seconds: float
    """How long the commit took."""


class SaveFailure(Record):
    text: str
    errno: int | None = None
    replaced: bool = False


class Error(Record):
    text: str
    cause: Cause | None = None
    """Set when the trainer raised the error itself, and so knows."""
    needed: Size | None = None
    """As in a verdict."""


class HostRoom(Record):
    """The host memory of one pod, in bytes."""

    available: Size
    with_offload: Size
    """What the job would need, were it offloaded."""


class ScriptFacts(Record):
    """Which remedies a script's trainer can take."""

    uncut_because: str | None = None
    """Why its micro-batches cannot be cut into slices."""
    inexact_because: str | None = None
    """Set once a micro-batch has been cut although its loss is not known to add up over slices: why it is not."""
    can_checkpoint_activations: bool = False
    """Its model supports activation checkpointing, and has it off."""
    keeps_state: bool = False
    """A slice may change more than the gradients, so a step that was broken off cannot be taken back."""
    can_offload: bool = False
    """It leaves the sharding to the job."""
    loader_workers: Steps = 0
    """The workers of its loader, if fewer would yield the same rows."""


class Leak(Record):
    """A floor between steps that keeps rising."""

    on_host: bool
    """In host memory beside a GPU. Otherwise in the memory that holds the tensors."""
    bytes_per_step: Size
    steps: Steps
    by_the_clock: bool | None = None
    """For a script that reports no steps, seconds stand in for them."""

    def __str__(self) -> str:
        memory = "host memory" if self.on_host else "memory"
        if self.by_the_clock:
            return f"{memory} in use grew by {readable(self.bytes_per_step)} a second for {self.steps:,} s"
        return f"{memory} in use between steps grew by {readable(self.bytes_per_step)} a step for {self.steps:,} steps"


class Advice(Record):
    """What the guard tells a rank."""

    leak: Leak | None = None
    restart: bool = False
    """Commit the last step and stop, because of that leak."""
    commits: int = 0
    """Each time that this rises, commit a checkpoint and go on."""


class Inheritance(Record):
    """What another job has left in the output folder, for one that may adopt it."""

    run: Annotated[str, Field(pattern=r"^[-\w][-.\w]{0,99}$")]
    holder: Annotated[str, Field(max_length=100)] | None = None
    attempt: Annotated[int, Field(ge=0, le=10**6)]
    step: Steps
    start_over: Annotated[int, Field(ge=0, le=2**53)] = 0
    batch_size: Count | None = None
    asked_length: Annotated[int, Field(ge=0, le=10**8)] = 0
    max_length: Annotated[int, Field(ge=0, le=10**8)] = 0
    """This and the next two are the remedies that have changed its result."""
    bf16: bool | None = None
    inexact_because: Annotated[str, Field(max_length=512)] | None = None


class Heartbeat(Record):
    rank: Steps
    pid: int
    attempt: int | None = None
    """A guard adds it to what it serves, since one pod may run several attempts."""
    time: float
    device: Literal["cpu", "cuda"] = "cpu"
    has_bf16: bool = True
    activity: Activity = Activity.LOAD
    rehearsing: bool = False
    rehearsed_step: Steps | None = None
    """The step that holds the slice that is being rehearsed."""
    patience: float | None = None
    """In how many seconds the next heartbeat is overdue. Absent for work of a kind that has not been timed."""
    slice: SliceShape | None = None
    """Published before the slice runs, so that even SIGKILL leaves evidence."""
    largest_slice: SliceShape | None = None
    """The largest training slice that has run to its end."""
    memory: Memory | None = None
    card: Card | None = None
    progress: Progress | None = None
    recoveries: list[InStepRecovery] = Field(default=[], max_length=MAX_RECOVERIES, exclude_if=lambda it: not it)
    settings: Settings | None = None
    """The attempt's settings, as the trainer has sized its slices and as those recoveries have left them."""
    snapshots: Snapshots | None = None
    summary: str | None = None
    """What the job trains, in a sentence."""
    warnings: list[str] = Field(default=[], max_length=MAX_WARNINGS, exclude_if=lambda it: not it)
    leak: Leak | None = None
    node_leak: Leak | None = None
    """A guard adds it to what it serves: the worst on its node."""
    can_shard_further: bool = True
    model_takes: list[Remedy] = Field(default=[], max_length=16, exclude_if=lambda it: not it)
    """Which of the remedies that change how its layers run can be applied to the model."""
    script: ScriptFacts | None = None
    host: HostRoom | None = None
    inheritance: Inheritance | None = None
    error: Error | None = None


class Exit(Record):
    """How a node's ranks ended, as seen by the process that launched them."""

    codes: dict[int, int]
    """By rank, for those that ended by themselves. A negative code is a signal."""
    clean: bool = False
    """Every process of the node exited with 0."""
    oom_killed: bool = False
    stopped: bool = False
    """The launcher was told to stop."""
    called_off: bool = False
    """The launcher ended the ranks, because another node had failed."""
    output: str = ""
    """The last lines of output: the only trace of a rank that aborted."""


class OomFigures(Record):
    """The figures of an allocator's out-of-memory message, in bytes."""

    requested: int | None = None
    total: int | None = None
    allowed: int | None = None
    free: int | None = None
    allocated: int | None = None
    unallocated: int | None = None


class Verdict(Record):
    """How one node's part of an attempt ended."""

    cause: Cause | None = None
    """Absent when the trainer reached the last step and exported the model, or a script exited with 0."""
    detail: str = ""
    heartbeat: Heartbeat | None = None
    figures: OomFigures | None = None
    killed: bool = False
    """The memory limit killed it, as opposed to an allocator that refused."""
    needed: Size | None = None
    """Nothing has run out yet: the trainer stopped because it will need so many bytes of disk or host memory."""
    signal: int | None = None
    """That which ended a rank before it could say why."""
    hung: bool = False
    """The guard ended it, because its ranks had gone silent."""
    attempt: int | None = None
    """Which attempt it is of. Absent: the one that the pod was created for."""

    def termination_message(self) -> str:
        """The kubelet keeps the end of a longer one. What a poll has most likely seen is given up first."""
        verdict = self.model_copy(deep=True)
        for told in (verdict.heartbeat.warnings, verdict.heartbeat.recoveries) if verdict.heartbeat else ():
            while told and len(verdict.to_json().encode()) > TERMINATION_MESSAGE_BYTES:
                del told[0]
        body = verdict.to_dict()
        if heartbeat := body.pop("heartbeat", None):
            last = {name: heartbeat.pop(name) for name in _LEAST_NEEDED if name in heartbeat}
            body["heartbeat"] = heartbeat | last
        return to_json(body).decode()

    @classmethod
    def from_termination_message(cls, text: str) -> Self:
        """A pod's containers share 12 KiB of these, so with injected ones the kubelet keeps only the start of each."""
        try:
            return cls.model_validate_json(text)
        except ValueError:
            body = from_json(text, allow_partial=True)
            if not isinstance(body, dict) or not isinstance(heartbeat := body.pop("heartbeat", None), dict):
                raise
        whole = dict(list(heartbeat.items())[:-1])
        return cls.model_validate(body | ({"heartbeat": whole} if "activity" in whole else {}))
