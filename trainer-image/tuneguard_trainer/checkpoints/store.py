"""A checkpoint exists once it is committed: all ranks have written, and then its manifest is written.

Each attempt writes below a folder of its own, and a later attempt's checkpoint outranks every earlier one. So an
attempt that lives on after it was replaced can neither damage nor supersede its successor's work.
"""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from uuid import uuid4

from tuneguard.api.base import BadInput, Record
from tuneguard.api.job import FineTuneJob
from tuneguard.recovery.lifecycle import has_exported
from tuneguard.storage.manifests import Commit, File, describe, last_step_is_gone, matches
from tuneguard.storage.output import COMMITTED, OutputFolder
from tuneguard_trainer.checkpoints.cleanup import MANIFEST, discard_drafts, discard_unfinished_saves
from tuneguard_trainer.runtime.errors import Replaced
from tuneguard_trainer.runtime.ranks import Ranks
from tuneguard_trainer.runtime.user_warnings import warn

log = logging.getLogger("tuneguard")

TRAINERS_FORMAT, PORTABLE_FORMAT = 1, 2
"""The files that transformers' Trainer writes under the job's strategy, and those of `engine/portable.py`."""
RULES = 2
DAMAGED = "damaged.txt"
SAVE_SECONDS = 600
"""Between checkpoints, unless the spec has saveSteps."""


class Origin(Record):
    """What the weights came from. Resuming with anything else would not be the same job."""

    model: str
    model_commit: str | None = None
    data: str
    weights: str | None = None
    tokenizer: str | None = None
    rules: int = 1
    """1 for a job that 0.2.0 or an earlier release began. It keeps that release's reading of its settings."""


class Manifest(Commit):
    format_version: int = TRAINERS_FORMAT
    tokens: int
    padded_tokens: int = 0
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


class CheckpointStore:
    def __init__(self, output: OutputFolder, job: FineTuneJob, ranks: Ranks) -> None:
        self.folder = output.saves(job.status.attempt)
        self._output, self._job, self._ranks = output, job, ranks
        self.pinned: list[Path] = []
        """Checkpoints that are kept however old they are."""

    def take_over(self) -> Checkpoint | None:
        """Makes the output folder this attempt's, and finds the newest checkpoint that verifies."""
        found, damaged = None, {}
        for checkpoint in self._ranks.on_leader(self._claim):
            mine = checkpoint.manifest.files[self._ranks.rank :: self._ranks.size]
            faults = self._ranks.gather([file.path for file in mine if not matches(checkpoint.folder, file)])
            if not any(faults):
                found = checkpoint
                break
            damaged[checkpoint.folder] = next(filter(None, faults))[0]
        if damaged and has_exported(self._job.status):
            raise last_step_is_gone(self._job, "The model is trained")
        self._ranks.on_leader(lambda: self._pass_over(damaged, found))
        return found

    def _pass_over(self, damaged: dict[Path, str], found: Checkpoint | None) -> None:
        """Nothing is deleted. If they are all that the job has, they stay in place, where they can be repaired."""
        for folder, file in damaged.items():
            told = f"Passing over {folder}: {file} is missing or damaged."
            if found:
                place, step = self._set_aside(folder), found.manifest.step
                warn(f"{told} It is moved to {place}, and the job goes on from step {step:,}.")
            else:
                (folder / DAMAGED).write_text(f"{told}\n", encoding="utf-8")
                warn(f"{told} It is kept. No other is whole, so the job starts again from step 0.")
        if found:
            (found.folder / DAMAGED).unlink(missing_ok=True)

    def _set_aside(self, folder: Path) -> Path:
        place = self._output.root / "damaged" / f"{folder.parent.name}-{folder.name}-{uuid4().hex[:6]}"
        place.parent.mkdir(exist_ok=True)
        return Path(shutil.move(folder, place))

    def has_committed(self, step: int) -> bool:
        return (self.folder / f"checkpoint-{step}" / MANIFEST).exists()

    def commit(
        self,
        step: int,
        tokens: int,
        origin: Origin,
        padded_tokens: int = 0,
        owes_evaluation: bool = False,
        hashed: Sequence[File] = (),
    ) -> None:
        """Every rank calls this, once it has written its part. It has flushed the files in `hashed` already."""
        folder, ranks, spec = self.folder / f"checkpoint-{step}", self._ranks, self._job.spec
        known = {file.path: file for files in ranks.gather(hashed) for file in files}
        # On a network file system, one node's listing can lag behind another's writes.
        listings = ranks.gather([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()])
        paths = sorted({path for listing in listings for path in listing} - known.keys())
        described = ranks.gather([describe(folder, path, flush=True) for path in paths[ranks.rank :: ranks.size]])
        manifest = Manifest(
            format_version=PORTABLE_FORMAT if spec.is_portable else TRAINERS_FORMAT,
            job=self._job.metadata.uid,
            attempt=self._job.status.attempt,
            step=step,
            tokens=tokens,
            padded_tokens=padded_tokens,
            owes_evaluation=owes_evaluation,
            origin=origin,
            files=sorted(chain(known.values(), *described), key=lambda file: file.path),
        )
        ranks.on_leader(lambda: self._seal(folder, manifest))

    def prune(self) -> None:
        """Keeps the newest checkpoints. What was never committed goes too, and a later attempt's is left alone."""
        if not self._ranks.is_leader:
            return
        committed = [each.folder for each in self._committed()]
        damaged = [folder for folder in committed if (folder / DAMAGED).exists()]
        whole = [folder for folder in committed if folder not in damaged]
        self._remove_all_but(whole[: self._job.spec.training.keep_checkpoints] + self.pinned + damaged)

    def require_ownership(self) -> None:
        if not self._output.belongs_to(self._job):
            raise Replaced(f"a later attempt or another job has taken over {self._output.root}")

    def _claim(self) -> list[Checkpoint]:
        self._output.claim(self._job)
        self.require_ownership()
        committed = self._committed()  # only now: until the marker, an earlier attempt could still commit
        for folder in self._without_their_manifests([each.folder for each in committed]):
            place = self._set_aside(folder)
            warn(f"Passing over {folder}: {MANIFEST} is missing or damaged. It is moved to {place}.")
        self._remove_all_but([each.folder for each in committed])
        discard_drafts(self._output)
        return committed

    def _without_their_manifests(self, committed: list[Path]) -> list[Path]:
        """Those that had one. Otherwise it is a save that was cut short, of which an attempt leaves at most one."""
        recorded = self._output.recorded_checkpoints(self._job.status)
        bare = sorted(set(self._output.checkpoints.glob("attempt-*/checkpoint-*")) - set(committed))
        several = {parent for parent, count in Counter(each.parent for each in bare).items() if count > 1}
        return [each for each in bare if (each / COMMITTED).exists() or each in recorded or each.parent in several]

    def _committed(self) -> list[Checkpoint]:
        """Newest first."""
        found = []
        for path in self._output.checkpoints.glob(f"attempt-*/checkpoint-*/{MANIFEST}"):
            if manifest := _read_manifest(path):
                if manifest.job != self._job.metadata.uid:
                    raise self._output.refusal()
                found.append(Checkpoint(path.parent, manifest))
        return sorted(found, key=lambda each: (each.manifest.attempt, each.manifest.step), reverse=True)

    def _seal(self, folder: Path, manifest: Manifest) -> None:
        self.require_ownership()
        # No rename is needed: a manifest that is cut short does not parse, and so commits nothing.
        with (folder / MANIFEST).open("w", encoding="utf-8") as file:
            file.write(manifest.to_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        (folder / COMMITTED).touch()

    def _remove_all_but(self, kept: list[Path]) -> None:
        for attempt in self._output.checkpoints.glob("attempt-*"):
            number = attempt.name.removeprefix("attempt-")
            if not number.isdigit() or int(number) > self._job.status.attempt:
                continue
            for folder in set(attempt.glob("checkpoint-*")) - set(kept):
                self.require_ownership()
                (folder / COMMITTED).unlink(missing_ok=True)
                (folder / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
            if attempt != self.folder:
                discard_unfinished_saves(attempt)
                if not any(attempt.iterdir()):
                    attempt.rmdir()


def _read_manifest(path: Path) -> Manifest | None:
    try:
        facts = json.loads(path.read_bytes())
        if facts["formatVersion"] > PORTABLE_FORMAT:
            raise BadInput(f"{path} was written by a later version of Tuneguard. Resume it with that version's image")
        return Manifest.model_validate(facts)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        log.warning("Passing over %s: its manifest is not whole", path.parent)
        return None
