"""The files that a user's Python file is made of, found without running it."""

from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path


def imported_beside(path: Path) -> dict[str, Path]:
    """The modules that it imports from its own folder, directly or not, by name."""
    finder = ModuleFinder([str(path.parent)])
    with suppress(OSError, SyntaxError, ValueError, ImportError, AttributeError):  # running it says what is wrong
        finder.run_script(str(path))
    found = {name: vars(module)["__file__"] for name, module in finder.modules.items() if name != "__main__"}
    return {name: Path(file) for name, file in sorted(found.items()) if file}
