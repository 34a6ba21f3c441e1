"""The guard's Prometheus metrics. docs/monitoring.md lists them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tuneguard.api.records import Heartbeat, Progress
from tuneguard.guard.watch import Guard
from tuneguard.recovery.diagnosis import slice_tokens
from tuneguard.recovery.outlook import RankOutlook, Series

Value = float | None


def _limit(guard: Guard, heartbeat: Heartbeat) -> Value:
    if heartbeat.memory and heartbeat.memory.limit:
        return heartbeat.memory.limit
    return guard.container.limit if guard.container and heartbeat.device == "cpu" else None


def _memory(figure: str) -> Callable[[Guard, Heartbeat], Value]:
    return lambda _, heartbeat: getattr(heartbeat.memory, figure, None)


def _card(figure: str) -> Callable[[Guard, Heartbeat], Value]:
    return lambda _, heartbeat: getattr(heartbeat.card, figure, None)


def _answers(figure: str) -> Callable[[Progress], Value]:
    return lambda progress: getattr(progress.answers, figure, None)


_OF_RANK: dict[str, tuple[str, Callable[[Guard, Heartbeat], Value]]] = {
    "memory_allocated_bytes": ("Memory that the rank has in use.", _memory("allocated")),
    "memory_reserved_bytes": ("Memory that the rank's allocator holds, in use or not.", _memory("reserved")),
    "memory_peak_bytes": ("The most memory that the rank has had in use in this attempt.", _memory("peak")),
    "memory_limit_bytes": ("The most memory that the rank can get.", _limit),
    "allocator_retries_total": (
        "Times that the CUDA allocator freed its cache to retry.",
        _memory("allocator_retries"),
    ),
    "device_memory_used_bytes": ("Memory in use on the rank's GPU, by all processes.", _memory("device_used")),
    "device_memory_capacity_bytes": ("Memory of the rank's GPU.", _memory("device_total")),
    "device_utilization_ratio": ("The share of recent time in which the GPU ran a kernel.", _card("utilization")),
    "device_ecc_corrected_errors_total": ("Memory errors that the GPU has corrected.", _card("corrected_errors")),
    "device_ecc_uncorrected_errors_total": ("Memory errors that it could not correct.", _card("uncorrected_errors")),
    "device_xid_errors_total": ("Critical Xid errors of the GPU in this attempt.", _card("xid_errors")),
    "device_last_xid": ("The number of the last of those errors.", _card("last_xid")),
    "slice_tokens": ("Tokens in the rank's current slice, with any padding.", lambda _, beat: slice_tokens(beat)),
    "heartbeat_timestamp_seconds": ("When the rank was last heard.", lambda _, beat: beat.time),
}
_OF_NODE: dict[str, tuple[str, Callable[[Guard], Value]]] = {
    "container_memory_working_set_bytes": (
        "Memory that the trainer's container uses, less inactive page cache.",
        lambda guard: guard.container.working_set if guard.container else None,
    ),
    "container_memory_limit_bytes": (
        "The memory limit of the trainer's container.",
        lambda guard: guard.container.limit if guard.container else None,
    ),
    "container_memory_fragmented_bytes": (
        "Memory that malloc has gained in the ranks since the first step, and holds on to unused.",
        lambda guard: sum(it.last.retained for it in ranks.values()) if (ranks := guard.drift.outlook.ranks) else None,
    ),
    "container_oom_kills_total": ("Processes killed at the container's memory limit.", lambda guard: guard.oom_kills),
}
_OF_STEPS: dict[str, tuple[str, Callable[[RankOutlook], Value]]] = {
    "memory_step_peak_bytes": ("The most memory that the rank had in use in its last step.", lambda it: it.last.peak),
    "memory_fragmented_bytes": ("Reserved but not allocated, at the highest recent peak.", lambda it: it.fragmented),
    "memory_per_token_bytes": ("What one more token adds to a slice's peak.", lambda it: it.bytes_per_token),
}
_OF_SERIES: dict[str, tuple[str, Callable[[Series], Value]]] = {
    "floor_bytes": ("in use between steps.", lambda it: it.floor),
    "drift_bytes_per_second": (
        "that is lost to a steady rise of the floor, or 0.",
        lambda it: it.drift.bytes_per_second if it.drift else None if it.floor is None else 0,
    ),
    "exhaustion_seconds": (
        "will run out in this time. Absent unless that is before the job ends.",
        lambda it: it.drift.seconds_left if it.drift and it.runs_out else None,
    ),
}
_OF_JOB: dict[str, tuple[str, Callable[[Progress], Value]]] = {
    "step": ("The last finished step.", lambda progress: progress.step),
    "planned_steps": ("The number of steps in the job.", lambda progress: progress.total_steps),
    "committed_step": ("The step of the newest committed checkpoint.", lambda progress: progress.committed_step),
    "loss": ("The loss of the last finished step.", lambda progress: progress.loss),
    "eval_loss": ("The loss of the last evaluation.", lambda progress: progress.eval_loss),
    "reward": ("The mean reward in the last finished step.", _answers("reward")),
    "eval_reward": ("The mean reward in the last evaluation.", lambda progress: progress.eval_reward),
    "answer_length_tokens": ("The mean length of the answers in the last finished step.", _answers("length")),
    "answers_cut_off_ratio": (
        "The share of those answers that reached the limit on their length.",
        _answers("cut_off"),
    ),
    "tokens_total": ("Tokens trained on so far, over all ranks.", lambda progress: progress.tokens),
    "padded_tokens_total": ("The same, with padding and fillers.", lambda progress: progress.padded_tokens),
    "waiting_seconds_total": (
        "For how long in this attempt the mean rank has waited for the others.",
        lambda progress: progress.waiting_seconds,
    ),
    "truncated_tokens": ("Tokens cut from one pass over the data.", lambda progress: progress.truncated_tokens),
}
_ACTIVITY = "1 for what the rank is doing."
_IN_STEP = "Times that this attempt ran out of memory and went on without a relaunch."


def _family(name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], Value]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tuneguard_{name}", text, labels=["finetunejob", *labels])
    for values, value in samples:
        if value is not None:
            family.add_metric(values, value)
    return family


def _outlooks(guards: list[tuple[str, Guard]]) -> Iterator[Metric]:
    ranks = [([job, str(rank)], it) for job, guard in guards for rank, it in guard.drift.outlook.ranks.items()]
    hosts = [([job, str(guard.launch.node)], guard.drift.outlook.host) for job, guard in guards]
    for name, (text, of_steps) in _OF_STEPS.items():
        yield _family(name, text, ["rank"], [(labels, of_steps(it)) for labels, it in ranks])
    for name, (text, of_series) in _OF_SERIES.items():
        samples = [(labels, of_series(it.device)) for labels, it in ranks]
        yield _family(f"memory_{name}", f"The rank's memory {text}", ["rank"], samples)
        samples = [(labels, of_series(it)) for labels, it in hosts]
        yield _family(f"container_memory_{name}", f"The container's memory {text}", ["node_rank"], samples)


class GuardCollector(Collector):
    """A sidecar has one guard; a local run has one for each node."""

    def __init__(self, guards: Callable[[], Sequence[Guard]]) -> None:
        self._guards = guards

    def collect(self) -> Iterator[Metric]:
        guards = [(guard.launch.job.metadata.name, guard) for guard in self._guards()]
        ranks = [(job, guard, heartbeat) for job, guard in guards for heartbeat in guard.heartbeats]
        for name, (text, of_rank) in _OF_RANK.items():
            samples = [([job, str(beat.rank)], of_rank(guard, beat)) for job, guard, beat in ranks]
            yield _family(name, text, ["rank"], samples)
        samples = [([job, str(beat.rank), beat.activity], 1) for job, _, beat in ranks]
        yield _family("activity", _ACTIVITY, ["rank", "activity"], samples)
        for name, (text, of_node) in _OF_NODE.items():
            samples = [([job, str(guard.launch.node)], of_node(guard)) for job, guard in guards]
            yield _family(name, text, ["node_rank"], samples)
        yield from _outlooks(guards)
        counts = Counter((job, each.cause, each.remedy) for job, _, beat in ranks for each in beat.recoveries)
        samples = [(list(labels), count) for labels, count in counts.items()]
        yield _family("in_step_recoveries_total", _IN_STEP, ["cause", "remedy"], samples)
        for name, (text, of_job) in _OF_JOB.items():
            samples = [([job], of_job(beat.progress)) for job, _, beat in ranks if beat.rank == 0 and beat.progress]
            yield _family(name, text, [], samples)
