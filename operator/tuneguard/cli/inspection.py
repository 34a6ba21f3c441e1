"""What the commands share that look at a job with the trainer's libraries, and train nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import typer
from rich.console import Console

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec
from tuneguard.cli.display import say
from tuneguard.cli.run import BAD_INPUT
from tuneguard.local.config_maps import with_local_config_maps


@contextmanager
def exiting_on_bad_input() -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # what a library prints must not get into the JSON
            yield
    except BadInput as error:
        say(Console(stderr=True), str(error), "red")
        raise typer.Exit(BAD_INPUT) from None


@contextmanager
def local_spec(spec: Spec, other_objects: list[dict[str, Any]], work: str) -> Iterator[tuple[Spec, Path]]:
    """The spec as it reads on this machine, and a scratch folder. Import the trainer within the block."""
    if find_spec("trl") is None:
        raise BadInput(f"{work} needs the extra `trainer`: install this package as tuneguard[trainer].")
    os.environ.update(spec.plain_env)  # before the libraries read HF_TOKEN and the like
    with TemporaryDirectory(prefix="tuneguard-") as scratch:
        yield with_local_config_maps(spec, other_objects, Path(scratch, "inputs")), Path(scratch)
