"""Which faults are thrown, at what, and in which order. All of it follows from the seed."""

import random
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

SAVE_STEPS = 2


class Kind(StrEnum):
    KILL_CONTROLLER = "kill the controller"
    STALL_CONTROLLER = "stall the controller"
    TWO_CONTROLLERS = "run two controllers"
    RESTART_API = "restart the API server"
    KILL_GUARD = "kill a guard"
    KILL_RANK = "kill a rank"
    KILL_IN_CHECKPOINT = "kill a rank in a checkpoint"
    CORRUPT = "corrupt the newest checkpoint"
    DELETE_POD = "delete a pod"
    EVICT = "evict a pod"
    FILL_VOLUME = "fill the volume"


# Each of these ends an attempt, and costs a relaunch.
ENDING = (Kind.KILL_RANK, Kind.KILL_IN_CHECKPOINT, Kind.CORRUPT, Kind.DELETE_POD, Kind.EVICT)
# Of 49 faults. The volume is filled once in every run.
SHARES = {
    Kind.KILL_GUARD: 17,
    Kind.KILL_CONTROLLER: 11,
    Kind.TWO_CONTROLLERS: 3,
    Kind.RESTART_API: 2,
    Kind.STALL_CONTROLLER: 1,
    **dict.fromkeys(ENDING, 3),
}
WAYS = {
    Kind.DELETE_POD: ("as it trains", "by force", "as it starts"),
    Kind.CORRUPT: ("a flipped byte", "half a file", "a missing file", "half a manifest"),
}


@dataclass(frozen=True)
class Job:
    name: str
    strategy: str = "ddp"
    nodes: int = 1
    ranks_per_node: int = 1

    @property
    def ranks(self):
        return self.nodes * self.ranks_per_node

    def pod(self, attempt, rank):
        return f"{self.name}-{attempt}-{rank // self.ranks_per_node}"


SINGLE = Job("chaos-single")
TO_FINISH = (SINGLE, Job("chaos-fsdp", "fsdp", nodes=2), Job("chaos-ddp", ranks_per_node=2))
CRAMPED = Job("chaos-cramped")
"""Its volume is the one that is filled."""


@dataclass(frozen=True)
class Gate:
    """Where an attempt waits for its fault: after `step`, or with one rank in the middle of that step's checkpoint."""

    step: int
    saving_rank: int | None = None

    @property
    def checkpoint(self):
        """The step of the newest that has been begun."""
        return self.step - self.step % SAVE_STEPS


@dataclass(frozen=True)
class Fault:
    kind: Kind
    job: Job | None = None
    attempt: int = 0
    rank: int = 0
    way: str = ""

    @property
    def pod(self):
        return self.job.pod(self.attempt, self.rank)

    def __str__(self):
        return ", ".join(filter(None, [self.kind, self.job and self.pod, self.way]))


class Plan:
    def __init__(self, seed, jobs):
        self.seed, self.random, self.faults = seed, random.Random(seed), []
        self.gates = {job: [Gate(self._stride())] for job in jobs}
        """One for each attempt. The last attempt waits at its gate until every fault is thrown."""

    def _stride(self):
        """Long enough for every attempt to commit a new step, and to have two checkpoints."""
        return 2 * SAVE_STEPS + self.random.randrange(SAVE_STEPS)

    def add(self, kind, job=None, rank=0, way=""):
        gates = self.gates.get(job, [])
        self.faults.append(Fault(kind, job, len(gates), rank, way))
        if kind is Kind.KILL_IN_CHECKPOINT:
            gates[-1] = Gate(gates[-1].step + gates[-1].step % SAVE_STEPS, saving_rank=rank)
        if kind in ENDING:
            gates.append(Gate(gates[-1].step + self._stride()))

    def gate(self, fault):
        return self.gates[fault.job][fault.attempt - 1]

    def total_steps(self, job):
        return self.gates[job][-1].step + SAVE_STEPS + 1


def _deck(rng, cards):
    """Deals them all before it deals one again, so that even a short run is varied."""
    while True:
        yield from rng.sample(cards, len(cards))


def _kinds(rng, count, shares):
    kinds = [Kind.FILL_VOLUME, *shares]
    if count < len(kinds):
        raise ValueError(f"a run has at least {len(kinds)} faults, one of each kind")
    rest = Counter(shares) - Counter(kinds)
    more = _deck(rng, list(rest.elements()))
    kinds += [next(more) for _ in range(count - len(kinds))]
    doubled = kinds.count(Kind.TWO_CONTROLLERS)
    kinds = [kind for kind in rng.sample(kinds, count) if kind is not Kind.TWO_CONTROLLERS]
    # Two controllers come just before a failure, so that both answer it.
    failures = [index for index, kind in enumerate(kinds) if kind in ENDING]
    for index in sorted(rng.sample(failures, doubled), reverse=True):
        kinds.insert(index, Kind.TWO_CONTROLLERS)
    return kinds


def random_plan(seed, count, without=()):
    plan = Plan(seed, [*TO_FINISH, CRAMPED])
    rng = plan.random
    victims = {kind: _deck(rng, TO_FINISH) for kind in ENDING}
    ways = {kind: _deck(rng, each) for kind, each in WAYS.items()}
    for kind in _kinds(rng, count, {kind: share for kind, share in SHARES.items() if kind not in without}):
        if kind in ENDING:
            job = next(victims[kind])
            plan.add(kind, job, rng.randrange(job.ranks), next(ways[kind]) if kind in ways else "")
        elif kind is Kind.KILL_GUARD:
            # The kubelet waits twice as long for each restart in one pod, so the guards take turns.
            hits = Counter(fault.pod for fault in plan.faults if fault.kind is kind)
            ranks = [(job, rank) for job in TO_FINISH for rank in range(0, job.ranks, job.ranks_per_node)]
            rng.shuffle(ranks)
            plan.add(kind, *min(ranks, key=lambda each: hits[each[0].pod(len(plan.gates[each[0]]), each[1])]))
        else:
            plan.add(kind, CRAMPED if kind is Kind.FILL_VOLUME else None)
    return plan
