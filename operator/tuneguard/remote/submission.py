"""Applies a job, once the local files that it names are on its volume."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneguard.api.base import BadInput
from tuneguard.api.job import FineTuneJob
from tuneguard.api.quantity import readable
from tuneguard.api.status import Phase
from tuneguard.controller import manifests, names
from tuneguard.controller.pods import MODEL_CACHE, VOLUME
from tuneguard.local.job_file import JobFileContent
from tuneguard.remote.kubectl import Kubectl
from tuneguard.remote.on_volume import inputs_in
from tuneguard.remote.volume import Volume, opened_volume, seen_by_controller
from tuneguard.storage.manifests import checksum

_CLAIMS = "persistentvolumeclaims"
_NEEDED_BY_A_POD = ("PersistentVolumeClaim", "ServiceAccount")
_PROGRAM = ("script", "command", "args")


@dataclass(frozen=True)
class Submission:
    kubectl: Kubectl
    file: JobFileContent
    folder: Path
    """Where the spec's relative paths start on this machine."""
    tell: Callable[[str], None]
    included: Sequence[Path] = ()
    overwrite: bool = False
    start_over: bool = False

    def carry_out(self) -> None:
        kubectl, (job, body, others) = self.kubectl, self.file
        _require_portable_paths(job, self.folder)
        inputs = inputs_in(self.folder, job) | {"--include": sorted(_included(job, self.folder, self.included))}
        live = kubectl.find_job(job.metadata.name)
        highest = live.status.edition.start_over if live and live.status.edition else 0
        number = max(job.spec.start_over or 0, (highest + 1) * self.start_over)
        body = _with(body, startOver=number) if self.start_over else body
        if live and live.status.phase is Phase.FAILED:  # as `tuneguard run` does
            body = _with(body, retry=max(job.spec.retry or 0, (live.spec.retry or 0) + 1))
        is_trained = live is not None and live.status.phase is Phase.SUCCEEDED and number <= highest
        if (
            live
            and is_trained
            and (edited := [it for it in _PROGRAM if getattr(job.spec, it) != getattr(live.spec, it)])
        ):
            raise _trained_from_other([f"spec.{each}" for each in edited])
        kubectl.apply([*others, body], "--dry-run=server")
        if any(inputs.values()) or (self.start_over and live is None):
            with self._volume(body, is_new=live is None) as volume:
                there = self._copy(volume, inputs, is_trained)
            body = _with(body, startOver=max(number, there + 1)) if self.start_over else body
        kubectl.apply([*others, body])

    @contextmanager
    def _volume(self, body: dict[str, Any], is_new: bool) -> Iterator[Volume]:
        kubectl, job, claim = self.kubectl, self.file.job, names.claim_name(self.file.job)
        if needed := [each for each in self.file.others if each.get("kind") in _NEEDED_BY_A_POD]:
            kubectl.apply(needed)
        has_claim = kubectl.get(_CLAIMS, claim) is not None
        if job.spec.storage.claim_name and not has_claim:
            raise BadInput(f"storage.claimName: there is no PersistentVolumeClaim {claim} in this namespace.")
        if is_new:  # the controller then says which image and user can reach the volume
            kubectl.apply([_with(body, suspend=True)])
        try:
            known = seen_by_controller(kubectl, job.metadata.name).model_copy(update={"spec": job.spec})
            if not has_claim:
                kubectl.apply([{"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | manifests.claim(job)])
            self.tell(f"Opening the claim {claim}.")
            with opened_volume(kubectl, known) as volume:
                yield volume
        except BaseException:
            if is_new:
                kubectl.delete_job(job.metadata.name)
            raise

    def _copy(self, volume: Volume, inputs: dict[str, list[str]], is_trained: bool) -> int:
        """Returns the highest startOver that the output folder has seen."""
        try:
            local = {name: checksum(self.folder / name) for files in inputs.values() for name in files}
        except OSError as error:
            raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from None
        there = volume.survey(self.file.job, local)
        for field, files in there["inputs"].items():
            if inputs.get(field) and (extra := sorted(set(files) - local.keys())):
                raise BadInput(
                    f"{field}: on the volume it would also read {_listed(extra)}, which this machine does not have. "
                    "Give the folder another name."
                )
        due = [name for name in local if there["checksums"].get(name) != local[name]]
        if is_trained and (new := [name for name in due if name not in inputs["dataset.eval"]]):
            raise _trained_from_other(new)
        if not self.overwrite and (differing := [name for name in due if name in there["checksums"]]):
            raise BadInput(
                f"The volume has another version of {_listed(differing)}, which a job may depend on. Nothing was "
                "copied. Rename yours, or replace that with --overwrite."
            )
        if due:
            self.tell(f"Copying {_listed(due)} ({readable(sum((self.folder / name).stat().st_size for name in due))}).")
            volume.upload(self.folder, due)
            arrived = volume.survey(self.file.job, due)["checksums"]
            if damaged := [name for name in due if arrived.get(name) != local[name]]:
                raise BadInput(f"{_listed(damaged)} did not arrive whole. Submit again with --overwrite.")
        return int(there["highestStart"])


def _trained_from_other(inputs: list[str]) -> BadInput:
    return BadInput(
        f"The job has succeeded with another version of {_listed(inputs)}, and is left as it is. "
        "To train again in its place, add --start-over."
    )


def _with(body: dict[str, Any], **changes: object) -> dict[str, Any]:
    return body | {"spec": body["spec"] | changes}


def _require_portable_paths(job: FineTuneJob, folder: Path) -> None:
    spec = job.spec
    locations = {field: each.train for field, each in spec.dataset.ingredients.items()}
    locations |= {"dataset.eval": spec.dataset.eval or "", "script": spec.script or ""}
    locations |= {"model.name": spec.model.name, "model.chatTemplate": spec.model.chat_template or ""}
    locations |= {f"rewards[{index}]": each.location for index, each in enumerate(spec.named_rewards)}
    mounts = [VOLUME, MODEL_CACHE, *(Path(str(each.get("mountPath"))) for each in spec.volume_mounts)]
    for field, location in locations.items():
        path = Path(location)
        is_outside = (path.is_absolute() and not any(map(path.is_relative_to, mounts))) or ".." in path.parts
        if is_outside and "://" not in location and (".." in path.parts or not spec.image):
            raise BadInput(
                f"{field}: a pod cannot reach {location}. Move it, or a link to it, below {folder}, and name it by a "
                "relative path."
            )


def _included(job: FineTuneJob, folder: Path, included: Sequence[Path]) -> Iterator[str]:
    """Also the files that a script's arguments name."""
    for word in (each.rpartition("=")[2] for each in job.spec.args):
        if not word.startswith("/") and ".." not in Path(word).parts and os.path.isfile(folder / word):  # noqa: PTH113
            yield str(Path(word))
    for path in included:
        whole = path.absolute().parent.resolve() / path.name if path.name not in ("", "..") else path.resolve()
        if not whole.exists() or not whole.is_relative_to(folder):
            raise BadInput(f"--include: {path} must be a file or a folder below {folder}.")
        for file in filter(Path.is_file, (whole, *whole.rglob("*"))):
            if not any(part.startswith(".") or part == "__pycache__" for part in file.relative_to(whole).parts):
                yield str(file.relative_to(folder))


def _listed(files: list[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")
