"""A checkpoint exists once it is committed: all ranks have written, and then its manifest is written.

Each attempt writes below a folder of its own, and a later attempt's checkpoint outranks every earlier one. So an
attempt that lives on after it was replaced can neither damage nor supersede its successor's work.
"""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tuneguard.api.base import BadInput, Record
from tuneguard.api.job import FineTuneJob
from tuneguard.storage.cleanup import MANIFEST, discard_unfinished_saves
from tuneguard.storage.manifests import Commit
from tuneguard.storage.output import COMMITTED, OutputFolder

log = logging.getLogger("tuneguard")

TRAINERS_FORMAT, PORTABLE_FORMAT, RANK_LOCAL_FORMAT = 1, 2, 3
"""docs/recovery.md describes each."""
DAMAGED = "damaged.txt"


class Replaced(Exception):
    """A later attempt has taken over the output folder."""


class Origin(Record):
    """What the weights came from. Resuming with anything else would not be the same job."""

    model: str
    model_commit: str | None = None
    data: str
    weights: str | None = None
    tokenizer: str | None = None
    rewards: dict[str, str] | None = None
    """A digest of each file or model. They alone may change, so that a function that has failed can be mended."""
    rules: int = 1
    """1 for a job that 0.2.0 or an earlier release began. It keeps that release's reading of its settings."""


class Manifest(Commit):
    format_version: int = TRAINERS_FORMAT
    tokens: int
    padded_tokens: int = 0
    step_seconds: float = 0
    owes_evaluation: bool = False
    """The evaluation after this step was broken off."""
    origin: Origin

    @property
    def is_portable(self) -> bool:
        return self.format_version == PORTABLE_FORMAT


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    def files_like(self, pattern: str) -> list[Path]:
        """Only those that were committed."""
        return [self.folder / file.path for file in self.manifest.files if fnmatchcase(file.path, pattern)]


class Shelf:
    """A job's checkpoints, as its current attempt may add to them and remove them."""

    def __init__(self, output: OutputFolder, job: FineTuneJob) -> None:
        self.folder = output.saves(job.status.attempt)
        self._output, self._job = output, job

    def place_of(self, step: int) -> Path:
        return self._output.checkpoint(self._job.status.attempt, step)

    def has_committed(self, step: int) -> bool:
        return (self.place_of(step) / MANIFEST).exists()

    def require_ownership(self) -> None:
        if not self._output.belongs_to(self._job):
            raise Replaced(f"a later attempt or another job has taken over {self._output.root}")

    def committed(self) -> list[Checkpoint]:
        """Newest first."""
        found = checkpoints_in(self._output)
        if any(each.manifest.job != self._job.metadata.uid for each in found):
            raise self._output.refusal()
        return found

    def seal(self, manifest: Manifest) -> None:
        self.require_ownership()
        folder = self.place_of(manifest.step)
        # No rename is needed: a manifest that is cut short does not parse, and so commits nothing.
        with (folder / MANIFEST).open("w", encoding="utf-8") as file:
            file.write(manifest.to_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        (folder / COMMITTED).touch()

    def keep_newest(self, pinned: Iterable[Path], writing_after: float = math.inf) -> None:
        """What was never committed goes too, unless it is of a step that ranks may be writing."""
        committed = [each.folder for each in self.committed()]
        damaged = [folder for folder in committed if (folder / DAMAGED).exists()]
        whole = [folder for folder in committed if folder not in damaged]
        marked = (mark.parent for mark in self._output.checkpoints.glob(f"attempt-*/checkpoint-*/{COMMITTED}"))
        damaged += [folder for folder in marked if folder not in committed]  # the next attempt sets them aside
        self.remove_all_but([*whole[: self._job.spec.training.keep_checkpoints], *pinned, *damaged], writing_after)

    def remove_all_but(self, kept: list[Path], writing_after: float = math.inf) -> None:
        """A later attempt's are left alone."""
        for attempt in self._output.checkpoints.glob("attempt-*"):
            number = attempt.name.removeprefix("attempt-")
            if not number.isdigit() or int(number) > self._job.status.attempt:
                continue
            for folder in set(attempt.glob("checkpoint-*")) - set(kept):
                step = folder.name.removeprefix("checkpoint-")
                if attempt == self.folder and step.isdigit() and int(step) > writing_after:
                    continue
                self.require_ownership()
                (folder / COMMITTED).unlink(missing_ok=True)
                (folder / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
            if attempt != self.folder:
                discard_unfinished_saves(attempt)
                if not any(attempt.iterdir()):
                    attempt.rmdir()


def checkpoints_in(output: OutputFolder) -> list[Checkpoint]:
    """The committed ones, newest first."""
    found = [Checkpoint(path.parent, manifest) for path in output.manifests() if (manifest := _read_manifest(path))]
    return sorted(found, key=lambda each: (each.manifest.attempt, each.manifest.step), reverse=True)


def _read_manifest(path: Path) -> Manifest | None:
    try:
        facts = json.loads(path.read_bytes())
        if facts["formatVersion"] > RANK_LOCAL_FORMAT:
            raise BadInput(f"{path} was written by a later version of Tuneguard. Resume it with that version's image")
        return Manifest.model_validate(facts)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        log.warning("Passing over %s: its manifest is not whole", path.parent)
        return None
