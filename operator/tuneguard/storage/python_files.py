"""The files that a user's Python file is made of, found without running it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path


def imported_beside(path: Path) -> dict[str, Path]:
    """The modules that it imports from its own folder, directly or not, by name.

    Python's modulefinder would stop at the first folder that has no __init__.py.
    """
    found, waiting = dict[str, Path](), [path]
    while waiting:
        file = waiting.pop()
        for parts in _imports(file, file.parent.relative_to(path.parent).parts):
            for name in accumulate(parts, lambda package, part: f"{package}.{part}"):
                stem = name.replace(".", "/")
                places = filter(Path.is_file, (path.parent / stem / "__init__.py", path.parent / f"{stem}.py"))
                if name not in found and (place := next(places, None)):
                    found[name] = place
                    waiting.append(place)
    return dict(sorted(found.items()))


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    with suppress(OSError, SyntaxError, ValueError):  # running it says what is wrong
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name.split(".") for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                yield from ([*start, *(node.module.split(".") if node.module else ()), it.name] for it in node.names)
