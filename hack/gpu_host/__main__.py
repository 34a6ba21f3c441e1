"""Installs from the bundle, and runs one part within its time. Only the standard library is at hand here."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from xml.etree import ElementTree

from .install import ROOT, installed_python

GRACE_SECONDS = 15
"""A part that is out of time is interrupted this long before its end, so that it can write what it has."""
TIMED_OUT = 124
MOST_WORKERS = 6
_DESCRIBE = """
import json, platform, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu, "python": platform.python_version(), "torch": torch.__version__}))
"""


@dataclass(frozen=True)
class Part:
    summary: str
    seconds: int
    tests: tuple[str, ...] = ()
    benchmark: str = "benchmarks.hand_tuning"
    """What runs if there are no tests."""
    options: tuple[str, ...] = ("--runs=1",)
    steps_on_gpu: int = 20


PARTS = {
    "smoke": Part("an SFT job that runs out of memory and recovers", 120, ("tests/gpu/test_smoke.py", "-n0")),
    "tests": Part("tests/gpu", 480, ("tests/gpu",)),
    "methods": Part(
        "every method under every strategy, on the CPU over gloo",
        480,
        ("tests/training/test_equals_trl.py", "tests/training/test_methods.py", "-m", "not hub"),
    ),
    "benchmark": Part("Tuneguard beside hand-tuned TRL", 480),
    "grpo": Part("a GRPO step beside plain TRL's", 580, benchmark="benchmarks.grpo", options=(), steps_on_gpu=6),
}


def command(part: Part, on_gpu: bool, figures: Path) -> list[str]:
    if not part.tests:
        sizes = ["--model=random-1b", f"--steps={part.steps_on_gpu}", "--memory-limit=8Gi"]
        if not on_gpu:
            sizes = ["--model=random-tiny", "--steps=4"]
        return ["-m", part.benchmark, *sizes, "--tries=1", *part.options, f"--json={figures}"]
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    junit = [f"--junitxml={figures}", "-ojunit_family=legacy", "-ojunit_logging=system-out"]
    options = ["-v", "-rA", "-pno:cacheprovider", f"-n{workers}", "--dist=worksteal", "--timeout=240"]
    return ["-m", "pytest", *options, *junit, *part.tests]


def run_until(deadline: float, words: list[str], environment: dict[str, str], log: IO[str]) -> int:
    process = subprocess.Popen(
        words,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    try:
        return process.wait(deadline - GRACE_SECONDS - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - 1 - time.monotonic())
        return TIMED_OUT
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def results_of_tests(junit: Path) -> list[dict[str, Any]]:
    results = []
    for case in (each for each in ElementTree.parse(junit).iter("testcase") if each.get("name")):
        ending = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        results.append(
            {
                "test": f"{case.get('classname')}.{case.get('name')}",
                "outcome": "passed" if ending is None else ending.tag,
                "message": None if ending is None else ending.get("message"),
                "seconds": float(case.get("time", 0)),
                "figures": {each.get("name"): each.get("value") for each in case.iter("property")},
                "printed": case.findtext("system-out"),
            }
        )
    return results


def run_part(part: Part, more: list[str], data: Path | None, deadline: float, log: IO[str]) -> dict[str, Any]:
    python = installed_python(log, deadline - time.monotonic())
    patience = deadline - time.monotonic()
    host = json.loads(subprocess.check_output([python, "-c", _DESCRIBE], stderr=log, timeout=patience))
    if host["gpu"] is None and shutil.which("nvidia-smi"):
        raise OSError(f"This host has NVIDIA's driver, but torch {host['torch']} finds no GPU.")
    device = host["gpu"] or "the CPU, as a rehearsal"
    for stream in (log, sys.stdout):
        print(f"Running on {device}, with Python {host['python']} and torch {host['torch']}.", file=stream, flush=True)

    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    environment.pop("PYTHONPATH", None)  # it would go before the bundle
    if part.tests:
        environment["OMP_NUM_THREADS"] = "1" if host["gpu"] is None else "2"
        environment |= {"TUNEGUARD_TEST_REHEARSAL": "1"} if host["gpu"] is None else {}
        environment |= {"TUNEGUARD_TEST_DATA": str(data)} if data else {}
    elif data:
        more = [f"--data={data}", *more]
    with TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures")
        words = [str(python), *command(part, host["gpu"] is not None, figures), *more]
        code = run_until(deadline, words, environment | {"TMPDIR": scratch}, log)
        results = None
        if figures.exists():
            results = results_of_tests(figures) if part.tests else json.loads(figures.read_text())
    return host | {"exitCode": code, "results": results}


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python3 -m hack.gpu_host", epilog="Other options go to pytest, or to the benchmark.", allow_abbrev=False
    )
    parser.add_argument("part", choices=PARTS, help="; ".join(f"{name}: {it.summary}" for name, it in PARTS.items()))
    parser.add_argument("folder", type=Path, help="where PART.log and PART.json are written")
    parser.add_argument("--data", type=Path, help="an sft data set for smoke or benchmark, in place of generated rows")
    options, more = parser.parse_known_args()
    if options.data and (not options.data.is_file() or options.part in ("methods", "grpo")):
        parser.error(
            f"--data: {options.part + ' makes its own rows' if options.data.is_file() else 'there is no such file'}"
        )
    part, log_file = PARTS[options.part], options.folder / f"{options.part}.log"
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        log_file.write_text("")
    except OSError as error:
        parser.error(f"cannot write to {options.folder}: {error.strerror}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that nothing is left running
    with log_file.open("a") as log:
        try:
            record = run_part(part, more, options.data and options.data.resolve(), began + part.seconds, log)
        except (OSError, subprocess.SubprocessError) as error:
            print(error, file=log)
            record = {"exitCode": 2, "results": None}
    record = {"part": options.part, "seconds": round(time.monotonic() - began, 1)} | record
    log_file.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
    print(*log_file.read_text(errors="replace").splitlines()[-40:], sep="\n")
    ending = {0: "passed", TIMED_OUT: "ran out of time"}.get(record["exitCode"], "failed")
    print(f"{options.part} {ending} after {record['seconds']:.0f} s. Its log and figures are in {options.folder}.")
    return int(record["exitCode"])


if __name__ == "__main__":
    sys.exit(main())
