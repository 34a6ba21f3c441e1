"""What all contenders share. It is written once, as a FineTuneJob, and plain TRL takes its settings from that too."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from tuneguard.api.job import FineTuneJob
from tuneguard.api.records import Launch
from tuneguard.api.script_environment import rank_variables
from tuneguard.api.status import Attempt
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.data.tokens import Tokens
from tuneguard_trainer.launcher.environment import rank_environment


@dataclass(frozen=True)
class Workload:
    name: str
    rows: list[Tokens]
    batch_size: int
    model: Path
    dtype: str
    memory_limit: str | None
    is_resident: bool = False
    """The limit is on all of a process's resident memory, as a container's is. Otherwise it is deviceMemoryLimit."""
    ranks: int = 1
    args: dict[str, object] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def longest(self) -> int:
        return max(map(len, self.rows))

    def micro_batches(self, width: int) -> list[list[Tokens]]:
        return [self.rows[start : start + width] for start in range(0, len(self.rows), width)]

    def write(self, folder: Path) -> Path:
        """Returns the job file."""
        (folder / "train.jsonl").write_text("".join(json.dumps(asdict(row)) + "\n" for row in self.rows))
        (folder / "job.yaml").write_text(json.dumps(self._manifest()))
        return folder / "job.yaml"

    def rank_environment(self) -> dict[str, str]:
        """The threads and malloc settings that Tuneguard gives its own trainer."""
        job = FineTuneJob.model_validate(self._manifest())
        job.status.attempts = [Attempt(number=1, settings=first_settings(job.spec))]
        unused = Path()
        launch = Launch(
            job=job, node=0, leader_host="127.0.0.1", leader_port=1, inputs=unused, output=unused, mailbox=unused
        )
        distributed = rank_variables(launch, 0)
        return {name: value for name, value in rank_environment(launch, 0).items() if name not in distributed}

    def _manifest(self) -> dict[str, Any]:
        spec = {
            "model": {"name": str(self.model), "dtype": self.dtype},
            "lora": {"r": 16, "alpha": 32, "dropout": 0},
            "dataset": {"train": "train.jsonl", "shuffle": False},
            "training": {
                "batchSize": self.batch_size,
                "maxLength": self.longest,
                "learningRate": 2e-4,
                "args": {"seed": 42, "logging_steps": 1} | self.args,
            },
            "distributed": {"processesPerNode": self.ranks},
        }
        if torch.cuda.is_available():
            spec["resources"] = {"limits": {"nvidia.com/gpu": self.ranks}}
        limit: dict[str, Any] = {"deviceMemoryLimit": self.memory_limit} if self.memory_limit else {}
        if self.memory_limit and self.is_resident:
            limit = {"resources": {"limits": {"memory": self.memory_limit}}}
        return {
            "apiVersion": "tuneguard.dev/v1alpha1",
            "kind": "FineTuneJob",
            "metadata": {"name": "benchmark"},
            "spec": spec | limit,
        }
