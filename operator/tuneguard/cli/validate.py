"""`tuneguard validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from tuneguard.api.spec import Spec
from tuneguard.cli.display import printable, say
from tuneguard.cli.inspection import exiting_on_bad_input, importing_for, local_spec
from tuneguard.cli.options import JobFile, Overrides
from tuneguard.local.job_file import read_job_file

if TYPE_CHECKING:
    from tuneguard_trainer.checks.validation import Survey

_SHOWN_CHARACTERS = 600


def validate(
    job_file: JobFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    overrides: Overrides = None,
) -> None:
    """Check a job and its data without training or loading weights. Exits with 0 (valid) or 2 (bad input)."""
    with exiting_on_bad_input():
        job, other_objects = read_job_file(job_file, overrides or ())
        dataset, found = job.spec.dataset, _survey(job.spec, other_objects, job_file.resolve().parent)
    if found is None:
        typer.echo("{}" if as_json else "The job is valid. A script loads its own data, so that is not checked.")
        return
    if as_json:
        typer.echo(found.model_dump_json(exclude_none=True, indent=2, ensure_ascii=True))
        return
    console = Console()
    say(console, f"{found.summary}\n")
    _show_figures(console, "dataset.mix" if dataset.mix else "dataset.train", found)
    if found.eval:
        _show_figures(console, "dataset.eval" if dataset.eval else "dataset.evalFraction", found.eval)
    _show_example(console, found, bool(job.spec.rewards))
    count = len(found.warnings or ())
    see = f" See the {count} warning{'s' * (count > 1)} above." if count else ""
    say(console, f"\nThe job is valid.{see}", "green")


def _survey(asked: Spec, other_objects: list[dict[str, Any]], inputs: Path) -> "Survey | None":
    if asked.is_script:
        return None
    with local_spec(asked, other_objects, "Checking data") as (spec, scratch):
        with importing_for(spec):
            from tuneguard_trainer.checks.validation import survey

        return survey(spec, inputs, scratch / "tokens")


def _show_figures(console: Console, field: str, found: "Survey") -> None:
    cut = f"{found.truncated_tokens:,} tokens from {found.truncated_rows:,} of the rows"
    facts = {
        "shape": ", ".join(found.shapes),
        "lengths": ", ".join(f"{name} {length:,}" for name, length in found.lengths.items()),
        "maxLength": f"{found.max_length:,} cuts {cut if found.truncated_rows else 'nothing'}",
        "classes": _shown(", ".join(found.classes or []), console),
    }
    say(console, f"{field}: {found.rows:,} rows, {found.tokens:,} tokens", "bold")
    for name, fact in facts.items():
        if fact:
            say(console, f"  {name:<10} {fact}")


def _show_example(console: Console, found: "Survey", is_prompt: bool) -> None:
    say(console, "\nThe first prompt:" if is_prompt else "\nThe first row, with the trained tokens in [[ ]]:", "bold")
    for name, stretches in found.example.sequences.items():
        text = Text(f"{name}: " if len(found.example.sequences) > 1 else "")
        for stretch in stretches:
            shown = _shown(stretch.text, console)
            text.append(f"[[{shown}]]" if stretch.trained else shown, "green" if stretch.trained else "dim")
        console.print(text, soft_wrap=True)
    if found.example.label is not None:
        say(console, f"{'for the rewards' if is_prompt else 'label'}: {_shown(found.example.label, console)}")


def _shown(text: str, console: Console) -> str:
    """Short, and with nothing that the terminal would obey or could not print."""
    if (hidden := len(text) - _SHOWN_CHARACTERS) > 0:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} ... ({hidden:,} more characters) ... {text[-half:]}"
    return printable(text, console)
