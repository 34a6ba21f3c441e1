"""Shows a local run: a bar on a terminal and plain lines elsewhere, with evaluations and a script's own output."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from tuneguard.api.spec import Spec
from tuneguard.api.status import Status
from tuneguard.cli.display import say
from tuneguard.recovery.decision import Decision
from tuneguard.storage.metrics import Figures, figures_in, is_evaluation
from tuneguard.storage.output import OutputFolder

LINE_SECONDS, RECENT_STEPS = 10, 50
_SHOWN = {
    "loss": "loss {:.4f}",
    "learning_rate": "lr {:.2e}",
    "reward": "reward {:.3f}",
    "completions/mean_length": "answers of {:,.0f} tokens",
    "completions/clipped_ratio": "{:.0%} cut off",
    "rewards/accuracies": "reward accuracy {:.0%}",
    "rewards/margins": "margin {:.3f}",
    "accuracy": "accuracy {:.0%}",
    "margin": "margin {:.3f}",
    "mae": "mae {:.4f}",
}


class _Tail:
    """A file's whole lines, as it grows. If another takes its place, that is read from its start."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self._last = b""

    def new_lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._read - len(self._last))
                if file.read(len(self._last)) != self._last:
                    self._read, self._last = file.seek(0), b""
                lines = [line for line in file if line.endswith(b"\n")]
        except OSError:
            return []
        self._read += sum(map(len, lines))
        self._last = lines[-1] if lines else self._last
        return lines


def _worded(figures: Figures, prefix: str = "") -> list[str]:
    return [form.format(figures[prefix + name]) for name, form in _SHOWN.items() if prefix + name in figures]


class _Course:
    """What metrics.jsonl has said so far."""

    def __init__(self, path: Path) -> None:
        self._tail, self._recent, self._evaluated = _Tail(path), deque[Figures](maxlen=RECENT_STEPS), set[bytes]()
        self.new_evaluations()  # those of an earlier run are no news

    def new_evaluations(self) -> list[str]:
        told = []
        for line in self._tail.new_lines():
            if not is_evaluation(figures := figures_in(line)):
                self._recent.extend([figures] if figures else [])
            elif line not in self._evaluated:
                self._evaluated.add(line)
                told.append("  ".join([f"Evaluation at step {figures['step']:,}", *_worded(figures, "eval_")]))
        return told

    def now(self, status: Status) -> str:
        if not self._recent or not status.step:
            return "" if status.loss is None else _SHOWN["loss"].format(status.loss)
        parts = _worded(self._recent[-1])
        tokens, seconds = (sum(each.get(name, 0) for each in self._recent) for name in ("tokens", "seconds"))
        if tokens and seconds:
            parts.append(f"{tokens / seconds:,.0f} tokens/s")
        if seconds and status.total_steps:
            left = max(status.total_steps - status.step, 0) * seconds / len(self._recent)
            parts.append(f"{timedelta(seconds=round(min(left, 1e12)))} left")
        return "  ".join(parts)


class _ScriptOutput:
    def __init__(self, output: OutputFolder, nodes: int) -> None:
        self._output, self._nodes, self._tails = output, nodes, dict[Path, _Tail]()

    def new_lines(self, status: Status) -> Iterator[str]:
        """The attempt before the current one may have written its last words since."""
        for attempt in status.attempts[-2:]:
            if attempt.ended_at is None:
                for node in range(self._nodes):
                    path = self._output.log(attempt.number, node)
                    self._tails.setdefault(path, _Tail(path))
        current = {self._output.log(each.number, node) for each in status.attempts[-2:] for node in range(self._nodes)}
        for path in (each for each in self._tails if each in current):
            for line in self._tails[path].new_lines():
                # Of a bar that has redrawn itself, only the last state counts.
                text = Text.from_ansi(line.decode(errors="replace").rstrip().rpartition("\r")[2]).plain
                if text and not text.startswith("Tuneguard: attempt "):
                    yield text


@contextmanager
def progress_display(console: Console, spec: Spec, output: OutputFolder) -> Iterator[Callable[[Decision], None]]:
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}"),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
    task, course = bar.add_task("Starting", total=None, figures=""), _Course(output.metrics)
    script = _ScriptOutput(output, spec.distributed.nodes if spec.is_script else 0)
    last_step, last_line = 0, -float("inf")

    def show(decision: Decision) -> None:
        nonlocal last_step, last_line
        status = decision.status
        for line in script.new_lines(status):
            say(console, line)
        evaluations, figures = course.new_evaluations(), course.now(status)
        for notice in decision.notices[: -1 if status.finished else None]:
            say(console, notice.message, "yellow" if notice.warning else "green")
        label = f"Attempt {status.attempt}" if status.step and status.phase == "Running" else str(status.phase)
        bar.update(task, description=label, completed=status.step, total=status.total_steps, figures=figures)
        is_due = status.finished or time.monotonic() - last_line >= LINE_SECONDS
        if bar.disable and status.total_steps and status.step != last_step and is_due:
            last_step, last_line = status.step, time.monotonic()
            say(console, f"Step {status.step:,} of {status.total_steps:,}  {figures}".rstrip())
        for line in evaluations:
            say(console, line)
        for notice in decision.notices[-1:] if status.finished else ():  # how it ended comes last
            say(console, notice.message, "yellow" if notice.warning else "green")

    with bar:
        yield show
