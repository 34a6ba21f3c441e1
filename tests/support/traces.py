"""The timelines of real runs in tests/traces, and their replay through the guard's outlook."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

from tuneguard.api.timeline import ContainerSample, StepSample, parse_sample
from tuneguard.recovery.outlook import Outlook

FOLDER = Path(__file__).parents[1] / "traces"


@dataclass
class Trace:
    """The file's first line holds the facts of the run, and the rest is its first attempt's timeline."""

    facts: dict
    steps: list[StepSample]
    container: list[ContainerSample]

    @classmethod
    def read(cls, path):
        first, *lines = gzip.decompress(path.read_bytes()).splitlines()
        samples = list(filter(None, map(parse_sample, lines)))
        return cls(
            json.loads(first), *([each for each in samples if each.kind == kind] for kind in ("step", "container"))
        )

    @property
    def host_limit(self):
        return self.container[-1].limit

    @property
    def beside_ranks(self):
        """The launcher's memory, which is all that the container holds before the first heartbeat."""
        return max(each.floor for each in self.container if each.floor < 64 * 2**20)

    @property
    def ranks(self):
        return range(max(each.rank for each in self.steps) + 1)

    def replay(self, host_limit, beside_ranks=0):
        outlook = Outlook(self.ranks)
        for sample in self.steps:
            outlook.add_step(sample, beside_ranks, host_limit)
            yield sample, outlook


def recorded(kind):
    return sorted((FOLDER / kind).glob("*.jsonl.gz"))


def drifts(outlook):
    return [each.drift for each in (outlook.host, *(rank.device for rank in outlook.ranks.values())) if each.drift]
