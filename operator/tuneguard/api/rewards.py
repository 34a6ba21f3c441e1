"""What an entry of `spec.rewards` names."""

from pathlib import PurePosixPath
from typing import NamedTuple, Self


class Reward(NamedTuple):
    location: str
    """A Python file or module, or a reward model's folder or Hub id."""
    function: str | None = None

    @classmethod
    def named(cls, entry: str) -> Self:
        location, colon, function = entry.rpartition(":")
        return cls(location, function) if colon and function.isidentifier() else cls(entry)

    @property
    def is_module(self) -> bool:
        return self.function is not None and all(map(str.isidentifier, self.location.split("."))) and not self.is_file

    @property
    def is_file(self) -> bool:
        return self.location.endswith(".py")

    @property
    def name(self) -> str:
        """In the metrics. Every job exports to a folder named model, so the folder above says more."""
        path = PurePosixPath(self.location)
        return self.function or (path.name == "model" and path.parent.name) or path.name

    def __str__(self) -> str:
        return f"{self.location}:{self.function}" if self.function else self.location
