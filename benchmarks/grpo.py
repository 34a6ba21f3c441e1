"""python -m benchmarks.grpo: the time of a GRPO step beside plain TRL's, with memory to spare and under a limit."""

import json
import os
import random
import signal
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from benchmarks.hand_tuning.model import SMOLLM2, fetch_model
from benchmarks.hand_tuning.processes import FINISHED, Broken, PlainRun
from benchmarks.hand_tuning.step_time import WARM_UP_STEPS, step_times
from benchmarks.hand_tuning.workload import Workload
from transformers import AutoTokenizer

from tuneguard_trainer.data.tokens import Tokens

PROBED_STEPS = 2
_WORDS = ("the", "a", "cat", "dog", "runs", "sleeps", "under", "over", "red", "green", "tree", "house", "and", "why")
_REWARD = "def spread(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


@dataclass(frozen=True)
class Size:
    steps: int
    batch_size: int
    group: int
    prompt: int
    answer: int
    limit: str


ON_A_CPU, ON_A_GPU = Size(12, 4, 4, 24, 40, "768Mi"), Size(6, 8, 8, 128, 128, "8Gi")


@dataclass(frozen=True)
class Prompts(Workload):
    """Every answer has the greatest length, so both do the same work although they draw other tokens."""

    group: int = 0
    answer: int = 0

    def write(self, folder: Path) -> Path:
        job_file, tokenizer = super().write(folder), AutoTokenizer.from_pretrained(self.model)
        lines = (json.dumps({"prompt": tokenizer.decode(row.input_ids)}) + "\n" for row in self.rows)
        (folder / "train.jsonl").write_text("".join(lines))
        (folder / "rewards.py").write_text(_REWARD)
        return job_file

    def _manifest(self) -> dict[str, Any]:
        manifest = super()._manifest()
        manifest["spec"] |= {"method": "grpo", "rewards": ["rewards.py:spread"]}
        training = manifest["spec"]["training"]
        del training["maxLength"]
        training["args"] |= {"num_generations": self.group, "max_completion_length": self.answer}
        training["args"]["generation_kwargs"] = {"min_new_tokens": self.answer}
        return manifest


@dataclass(frozen=True)
class Trial:
    """In answers."""

    step: int
    generated: int
    width: int
    recomputes: bool

    @property
    def options(self) -> dict[str, object]:
        return {
            "per_device_train_batch_size": self.width,
            "gradient_accumulation_steps": self.step // self.width,
            "generation_batch_size": self.generated,
            "activation_checkpointing": self.recomputes,
        }

    def __str__(self) -> str:
        update = f"{self.width} x {self.step // self.width}{', no checkpointing' * (not self.recomputes)}"
        return f"generates {self.generated} at once, {update}"


def _divisors(number: int) -> list[int]:
    return [each for each in range(number, 0, -1) if number % each == 0]


def fitting_trials(workload: Prompts, scratch: Path, tries: int) -> Iterator[tuple[float, Trial]]:
    """With checkpointing and without: the widest micro-batches that fit, beside the largest generation that does."""
    step, probe = (
        workload.batch_size * workload.group,
        replace(workload, rows=workload.rows[: PROBED_STEPS * workload.batch_size]),
    )
    for generated in (workload.group * each for each in _divisors(workload.batch_size)):
        fits = False
        for recomputes in (False, True):
            timed = 0
            for trial in (Trial(step, generated, width, recomputes) for width in _divisors(generated)):
                outcome = PlainRun(probe, scratch, **trial.options).outcome()
                print(f"  TRL {trial}: {outcome.ending}, {outcome.loop_seconds or 0:.1f} s", file=sys.stderr)
                if outcome.ending == FINISHED:
                    fits, timed = True, timed + 1
                    yield outcome.loop_seconds or 0, trial
                if timed == tries:
                    break
        if fits:
            return
    raise Broken(f"Plain TRL does not fit {workload.memory_limit} with any settings. Raise the limit.")


def main(
    model: Annotated[str, typer.Option(help="A Hub id, a folder, random-1b or random-tiny.")] = SMOLLM2,
    steps: Annotated[int | None, typer.Option(min=2, help="Those that are timed.")] = None,
    memory_limit: Annotated[str | None, typer.Option(help="As deviceMemoryLimit.")] = None,
    tries: Annotated[int, typer.Option(min=1, help="How many of TRL's fitting micro-batch sizes are timed.")] = 2,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the figures here.")] = None,
) -> None:
    """Print a Markdown table. docs/grpo.md gives the method."""
    on_gpu = torch.cuda.is_available()
    size, dtype = (ON_A_GPU, "bfloat16") if on_gpu else (ON_A_CPU, "float32")
    with TemporaryDirectory(prefix="grpo-") as folder:
        scratch, rng = Path(folder), random.Random(0)
        weights, name = fetch_model(model, None, scratch)
        count = ((steps or size.steps) + WARM_UP_STEPS) * size.batch_size
        texts = [" ".join(rng.choices(_WORDS, k=size.prompt)) for _ in range(count)]
        rows = [Tokens(ids[: size.prompt], []) for ids in AutoTokenizer.from_pretrained(weights)(texts)["input_ids"]]
        device = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores"
        libraries = ", ".join(f"{each} {version(each)}" for each in ("torch", "transformers", "trl"))
        setting = (
            f"{name}, with LoRA, in {dtype} on {device}; {libraries}. A step has {size.batch_size} prompts of "
            f"{size.prompt} tokens, each with {size.group} answers of {size.answer}."
        )
        print(f"{setting}\n\n| memory limit | TRL's best settings | TRL | Tuneguard | ratio | 95% interval |")
        print("| --- " * 6 + "|", flush=True)
        record: dict[str, Any] = {"setting": setting}
        for limit in (None, memory_limit or size.limit):
            workload = Prompts(
                "GRPO", rows, size.batch_size, weights, dtype, limit, group=size.group, answer=size.answer
            )
            _, best = min(fitting_trials(workload, scratch, tries), key=lambda each: each[0])
            times = step_times(workload, scratch, on_gpu, best.options)
            plain, ours, ratio = map(statistics.median, (times.plain, times.tuneguard, times.ratios))
            low, high = times.interval
            figures = f"{plain:.2f} s | {ours:.2f} s | {ratio:.3f} | {low:.3f} to {high:.3f}"
            print(f"| {limit or 'none'} | {best} | {figures} |", flush=True)
            record[limit or "none"] = {
                "trl": best.options,
                "trlSeconds": times.plain,
                "tuneguardSeconds": times.tuneguard,
            }
            if json_file:
                json_file.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no contender is left behind, suspended
    try:
        typer.run(main)
    except (Broken, OSError) as error:
        sys.exit(str(error))
