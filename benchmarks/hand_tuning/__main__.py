"""python -m benchmarks.hand_tuning [--data FILE]"""

import json
import os
import signal
import sys
from dataclasses import dataclass, replace
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from benchmarks.hand_tuning import report
from benchmarks.hand_tuning.contenders import Rivals, race, skewed_and_mixed
from benchmarks.hand_tuning.model import SMOLLM2, fetch_model
from benchmarks.hand_tuning.processes import Broken
from benchmarks.hand_tuning.rows import a_quarter_long, like_alpaca, long_tail, made_up, sample_of
from benchmarks.hand_tuning.step_time import WARM_UP_STEPS, step_times
from benchmarks.hand_tuning.workload import Workload
from transformers import AutoConfig

from tuneguard.api.base import BadInput
from tuneguard.api.quantity import amount


class Part(StrEnum):
    LONG_TAIL = "long-tail"
    FILE = "file"
    EQUAL = "equal"
    TWO_RANKS = "two-ranks"


@dataclass(frozen=True)
class Size:
    steps: int
    batch_size: int
    length: int
    """The long tail's median row, the length at which the file's rows are cut, or the length of every row."""


CPU_LIMIT, GPU_LIMIT = "1Gi", "4Gi"
CPU_SIZES = {
    Part.LONG_TAIL: Size(46, 16, 20),
    Part.FILE: Size(28, 4, 768),
    Part.EQUAL: Size(24, 4, 24),
    Part.TWO_RANKS: Size(32, 16, 20),
}
# The target on a GPU is for the first, so a run that is cut short has it.
GPU_SIZES = {Part.FILE: Size(40, 128, 2048), Part.LONG_TAIL: Size(40, 64, 192), Part.EQUAL: Size(100, 16, 1024)}


def main(
    data: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="An sft data set. Default: rows like Alpaca's.")
    ] = None,
    model: Annotated[str, typer.Option(help="A Hub id, a folder, random-1b or random-tiny.")] = SMOLLM2,
    part: Annotated[list[Part] | None, typer.Option(help="Run only this comparison. May be repeated.")] = None,
    steps: Annotated[int | None, typer.Option(min=1)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1)] = None,
    length: Annotated[int | None, typer.Option(min=2, help="A made-up row's usual tokens, or a file's most.")] = None,
    memory_limit: Annotated[str | None, typer.Option(help="As deviceMemoryLimit.")] = None,
    resident_limit: Annotated[str | None, typer.Option(help="On a CPU: a container's limit, in its place.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="How often each contender runs. The median counts.")] = 3,
    rivals: Annotated[Rivals, typer.Option(help="Who runs beside (a) and (b).")] = Rivals.PACKING,
    tries: Annotated[int | None, typer.Option(min=1, help="Time only so many of a contender's settings.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the figures here.")] = None,
) -> None:
    """Run Tuneguard beside hand-tuned TRL, and print Markdown tables. docs/benchmarks.md gives the method."""
    on_gpu = torch.cuda.is_available()
    if resident_limit and (on_gpu or memory_limit):
        raise typer.BadParameter("it is for a CPU, and replaces --memory-limit", param_hint="--resident-limit")
    limit = resident_limit or memory_limit or (GPU_LIMIT if on_gpu else CPU_LIMIT)
    try:
        amount(limit)
    except ValueError as error:
        raise typer.BadParameter(
            str(error), param_hint="--resident-limit" if resident_limit else "--memory-limit"
        ) from None
    dtype = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    chosen = {"steps": steps, "batch_size": batch_size, "length": length}
    usual = GPU_SIZES if on_gpu else CPU_SIZES
    if part and (absent := set(part) - usual.keys()):
        raise typer.BadParameter(f"{min(absent)} runs only on a CPU", param_hint="--part")
    sizes = {
        each: replace(usual[each], **{name: value for name, value in chosen.items() if value}) for each in part or usual
    }
    with TemporaryDirectory(prefix="hand-tuning-") as folder:
        scratch = Path(folder)
        weights, model_name = fetch_model(model, data, scratch)
        workloads = {each: _workload(each, size, data, weights, dtype, limit, scratch) for each, size in sizes.items()}
        for each in workloads.keys() & {Part.LONG_TAIL, Part.FILE}:
            workloads[each] = replace(workloads[each], is_resident=bool(resident_limit))
        device = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores"
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
        setting = f"{model_name}, with LoRA, in {dtype} on {device}; {libraries}."
        print(f"{setting}\n", flush=True)
        record: dict[str, Any] = {"setting": setting}
        for each, workload in workloads.items():
            print(f"{workload.name}...", file=sys.stderr)
            if each is Part.EQUAL:
                times = step_times(workload, scratch, on_gpu)
                text, record[each] = report.step_times_markdown(times), report.step_times_record(times)
            else:
                if each is Part.TWO_RANKS:
                    result = skewed_and_mixed(workload, scratch, runs)
                else:
                    result = race(workload, scratch, on_gpu, runs, rivals, tries)
                text, record[each] = report.race_markdown(result), report.race_record(result)
            print(text, flush=True)
            if json_file:
                json_file.write_text(json.dumps(record, indent=2) + "\n")


def _workload(
    part: Part, size: Size, data: Path | None, model: Path, dtype: str, limit: str, scratch: Path
) -> Workload:
    count, vocabulary = size.steps * size.batch_size, AutoConfig.from_pretrained(model).get_text_config().vocab_size
    if part is Part.EQUAL:
        rows = made_up([size.length] * (count + WARM_UP_STEPS * size.batch_size), vocabulary, prompt_share=0)
        alike = {"activation_checkpointing": False}  # as Tuneguard would choose, so that only its overhead shows
        return Workload("Equal rows", rows, size.batch_size, model, dtype, memory_limit=None, args=dict(alike))
    if part is Part.TWO_RANKS:
        rows = a_quarter_long(count, size.length, vocabulary)
        return Workload("Two ranks", rows, size.batch_size, model, dtype, memory_limit=None, ranks=2)
    if part is Part.FILE:
        if data is None:
            rows = like_alpaca(count, size.length, vocabulary)
            return Workload("Generated rows like Alpaca's", rows, size.batch_size, model, dtype, limit)
        rows = sample_of(data, count, size.length, model, scratch)
        return Workload(data.name, rows, size.batch_size, model, dtype, limit)
    rows = long_tail(count, size.length, vocabulary)
    return Workload("Short rows with a few long ones", rows, size.batch_size, model, dtype, limit)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no contender is left behind, suspended
    try:
        typer.run(main)
    except (BadInput, Broken, OSError) as error:
        sys.exit(str(error))
