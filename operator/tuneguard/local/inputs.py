"""Remembers the files that a local job was trained from, to tell later whether they are still the same."""

import glob
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tuneguard.api.base import Record
from tuneguard.api.job import FineTuneJob
from tuneguard.api.rewards import Reward
from tuneguard.storage.output import OutputFolder, read_record, replace_file
from tuneguard.storage.python_files import imported_beside

_NOT_TRAINED_FROM = (".md", ".yaml", ".yml", ".log", ".html")
_PROGRAMS = (".py", ".sh")


class Stamp(Record):
    size: int
    modified: int
    sha256: str | None = None
    """Taken only once the job has succeeded, since a model is slow to read."""


class Stamps(Record):
    job: str
    files: dict[str, dict[str, Stamp]]
    """By the spec's field, and by a name that stays when the project is moved."""
    written: list[str] = []
    """Files that `command` names, and that it wrote itself."""


class Inputs:
    def __init__(self, job: FineTuneJob, folder: Path, output: OutputFolder) -> None:
        """`folder` is where the spec's relative paths start."""
        self._job, self._folder, self._output = job, folder, output
        self._record = output.work / "inputs.json"

    def note(self) -> None:
        """Before an attempt reads them."""
        files = {field: _stamps(paths) for field, paths in self.files().items()}
        replace_file(self._record, Stamps(job=self._job.metadata.uid, files=files).to_json())

    def seal(self) -> None:
        """Without the hashes, a file that was merely copied or touched counts as changed."""
        with suppress(OSError):
            if noted := self._noted():
                for field, paths in self.files().items():
                    for name, stamp in noted.files.get(field, {}).items():
                        if name in paths and stamp == _stamp(paths[name]):
                            stamp.sha256 = _digest(paths[name])
                for name, path in self.files()["command"].items():
                    before = noted.files["command"].get(name)
                    if path.suffix not in _PROGRAMS and (before is None or before.sha256 is None):
                        noted.written.append(name)
                        noted.files["command"].pop(name, None)
                replace_file(self._record, noted.to_json())

    def differences(self) -> list[str]:
        if (noted := self._noted()) is None:
            return self._modified_since_the_export()
        found, before = [], noted.to_json()
        for field, paths in self.files().items():
            stamps = noted.files.get(field, {})
            for name in noted.written if field == "command" else ():
                paths.pop(name, None)
            changes = [f"{name} is gone" for name in stamps if name not in paths]
            changes += [f"{name} is new" for name in paths if name not in stamps]
            changes += [f"{n} has changed" for n, path in paths.items() if n in stamps and _differs(path, stamps[n])]
            if changes:
                more = f", and {len(changes) - 3:,} more files differ" if len(changes) > 3 else ""
                found.append(f"{field}: {', '.join(changes[:3])}{more}")
        if noted.to_json() != before:
            with suppress(OSError):
                replace_file(self._record, noted.to_json())
        return found

    def _noted(self) -> Stamps | None:
        noted = read_record(Stamps, self._record)
        return noted if noted and noted.job == self._job.metadata.uid else None

    def _modified_since_the_export(self) -> list[str]:
        """A folder of an earlier release has no record, so only the files' times can tell."""
        history, ended = self._output.history, self._job.status.completion_time
        if history.exists():
            exported = history.stat().st_mtime
        elif ended:
            exported = ended.timestamp() + 1  # it is rounded down
        else:
            return []
        return [
            f"{field}: {name} was modified later (if its content is the same, run `touch {history}`)"
            for field, paths in self.files().items()
            for name, path in paths.items()
            if path.stat().st_mtime > exported and not path.is_relative_to(self._output.work)
        ][:3]

    def files(self) -> dict[str, dict[str, Path]]:
        """By field, and by a name that is relative to the folder where the file lies within it."""
        spec, template = self._job.spec, self._job.spec.model.chat_template or ""
        found: dict[str, Iterable[Path]] = {
            "model.name": self._of_model(spec.model.name),
            "model.chatTemplate": [*self._existing(template), *self._of_model(template)],
            **{field: self._of_data(each.train) for field, each in spec.dataset.ingredients.items()},
            "dataset.eval": self._of_data(spec.dataset.eval),
            "rewards": [path for each in spec.named_rewards for path in self._of_reward(each)],
            "script": self._existing(spec.script or ""),
            # The program itself, if its path is absolute, is an interpreter that may be upgraded.
            "command": self._existing(*(word for word in spec.command or [] if not word.startswith("/"))),
        }
        return {field: {self._name(path): path for path in sorted(paths)} for field, paths in found.items()}

    def _name(self, path: Path) -> str:
        root = next((each for each in (self._output.work, self._folder) if path.is_relative_to(each)), None)
        return str(path.relative_to(root) if root else path).encode(errors="backslashreplace").decode()

    def _existing(self, *names: str) -> Iterator[Path]:
        for name in names:
            with suppress(OSError):  # a word may be too long for a name
                if (self._folder / name).is_file():
                    yield self._folder / name

    def _of_model(self, name: str) -> Iterator[Path]:
        folders = [name] if name else []
        with suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((self._folder / name / "adapter_config.json").read_bytes())
            folders += [str(config["base_model_name_or_path"])] if name else []
        for folder in folders:
            yield from self._within(folder, "*")

    def _of_reward(self, reward: Reward) -> Iterator[Path]:
        yield from () if reward.function else self._of_model(reward.location)
        for path in self._existing(reward.location):
            yield from (path, *imported_beside(path).values())

    def _of_data(self, location: str | None) -> Iterator[Path]:
        if location and "://" not in location:
            yield from self._within(location, "**")
            yield from list(self._existing(location)) or self._existing(*_matches(location, self._folder))

    def _within(self, folder: str, pattern: str) -> Iterator[Path]:
        """The output folder may lie within it."""
        root, written = self._folder / folder, self._output.written
        for path in self._existing(*(str(root / name) for name in _matches(pattern, root))):
            real = path.resolve()
            if path.suffix not in _NOT_TRAINED_FROM and written.isdisjoint((real, *real.parents)):
                yield path


def _matches(pattern: str, root: Path) -> list[str]:
    with suppress(ValueError):  # the trainer says what is wrong with the name
        return glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 - it may be absolute
    return []


def _stamp(path: Path) -> Stamp:
    facts = path.stat()
    return Stamp(size=facts.st_size, modified=facts.st_mtime_ns)


def _stamps(paths: dict[str, Path]) -> dict[str, Stamp]:
    return {name: _stamp(path) for name, path in paths.items()}


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
    return None


def _differs(path: Path, stamp: Stamp) -> bool:
    """A file that only has another time gives it to the stamp, and so is read only once."""
    now = _stamp(path)
    if now.size == stamp.size and now.modified != stamp.modified and stamp.sha256 and _digest(path) == stamp.sha256:
        stamp.modified = now.modified
    return (now.size, now.modified) != (stamp.size, stamp.modified)
