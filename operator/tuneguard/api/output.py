"""The layout of a job's output folder."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from tuneguard.api.base import BadInput
from tuneguard.api.job import FineTuneJob
from tuneguard.api.status import Status


def replace_file(path: Path, text: str) -> None:
    """Readers see the old text or the new. A volume that cannot rename gets a copy."""
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        shutil.move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _numbered(folder: Path, pattern: str) -> list[tuple[list[int], Path]]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return sorted(([int(number) for number in match.groups()], path) for match, path in matches if match)


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def adapter(self) -> Path:
        """Used when `model` holds the merged model."""
        return self.root / "adapter"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def status(self) -> Path:
        return self.root / "status.json"

    @property
    def history(self) -> Path:
        return self.root / "trainer_state.json"

    @property
    def work(self) -> Path:
        """Files that only Tuneguard reads."""
        return self.root / ".tuneguard"

    @property
    def stored_job(self) -> Path:
        """Only a local run has it."""
        return self.work / "job.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def log(self, attempt: int, node: int) -> Path:
        return self.root / "logs" / f"attempt-{attempt}-node-{node}.log"

    def timeline(self, attempt: int, node: int) -> Path:
        return self.root / "facts" / f"attempt-{attempt}-node-{node}.memory.jsonl"

    def facts(self, attempt: int) -> Path:
        return self.root / "facts" / f"attempt-{attempt}.json"

    def all_facts(self) -> dict[int, Path]:
        """By attempt."""
        return {numbers[0]: path for numbers, path in _numbered(self.root / "facts", r"attempt-(\d+)\.json")}

    def all_timelines(self) -> dict[int, list[tuple[int, Path]]]:
        """By attempt, each node's number and file."""
        found: dict[int, list[tuple[int, Path]]] = {}
        for (attempt, node), path in _numbered(self.root / "facts", r"attempt-(\d+)-node-(\d+)\.memory\.jsonl"):
            found.setdefault(attempt, []).append((node, path))
        return found

    def stacks(self, attempt: int) -> Path:
        return self.root / "logs" / f"attempt-{attempt}-stacks"

    def holds_results(self) -> bool:
        return any(self.model.glob("*")) or any(self.checkpoints.glob("*/*/manifest.json"))

    def write_status(self, status: Status) -> None:
        replace_file(self.status, status.to_json(indent=2) + "\n")

    def marker(self, job: FineTuneJob) -> Path:
        """An empty file that says that the job's current attempt has begun to use this folder."""
        return self.work / "attempts" / job.metadata.uid / str(job.status.attempt)

    @property
    def _owner(self) -> Path:
        """Names the last job that began here. A folder of an earlier release has none."""
        return self.work / "owner"

    def _was_taken_from(self, job: FineTuneJob) -> bool:
        try:
            return self._owner.read_text(encoding="utf-8") != job.metadata.uid
        except FileNotFoundError:
            return False

    def _holds_files_of_a_script(self) -> bool:
        """Only the script knows which of them are its checkpoints."""
        ours = {self.work, self.status, self.report, self.log(1, 0).parent, self.facts(1).parent, self.checkpoints}
        return (self.work / "script").exists() and any(
            path not in ours and not path.name.startswith(".") for path in self.root.iterdir()
        )

    def is_open_to(self, job: FineTuneJob) -> bool:
        """False if the folder holds the results of another job."""
        if self.marker(job).parent.exists() and not self._was_taken_from(job):
            return True
        return not self.holds_results() and not self._holds_files_of_a_script()

    def require_open_to(self, job: FineTuneJob) -> None:
        if not self.is_open_to(job):
            raise self.refusal()

    def refusal(self) -> BadInput:
        return BadInput(
            f"{self.root} holds the checkpoints or the model of another job. "
            "Choose another output folder (storage.outputPath), or empty this one"
        )

    def claim(self, job: FineTuneJob) -> None:
        """From now on no earlier attempt commits here, and no other job that has yet to commit."""
        self.require_open_to(job)
        marker = self.marker(job)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        replace_file(self._owner, job.metadata.uid)
        if job.spec.is_script:
            (self.work / "script").touch()

    def disown(self) -> None:
        """For a local run, whose user has named this folder for a job that starts over."""
        (self.work / "script").unlink(missing_ok=True)

    def belongs_to(self, job: FineTuneJob) -> bool:
        """Whether the job's current attempt is the last that began here. If not, it may write nothing shared."""
        own = self.marker(job)
        begun = [int(marker.name) for marker in own.parent.glob("*") if marker.name.isdigit()]
        return max(begun, default=None) == job.status.attempt and not self._was_taken_from(job)
