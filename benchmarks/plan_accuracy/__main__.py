"""python -m benchmarks.plan_accuracy [WORD ...]

Prints the table of docs/plan.md, or its rows that have one of the words. Needs Linux with glibc, and a C compiler.
"""

import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import active_children, get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MEDIAN_TARGET, WORST_TARGET = 0.05, 0.15
LIMITS = [percent / 100 for percent in range(50, 151)]
"""As shares of the measured peak."""
JOB_SECONDS = 300


def _logged(work: Callable[[], Any], log: Path) -> Any:
    with log.open("a") as sink:
        for stream in (1, 2):
            os.dup2(sink.fileno(), stream)
    return work()


def _in_forks(works: list[Callable[[], Any]], log: Path) -> list[Any]:
    """Each in a process of its own, which has the libraries imported already. Unlike a Pool's, it may fork again."""
    with ProcessPoolExecutor(len(works), get_context("fork")) as pool:
        try:
            results = [pool.submit(_logged, work, log) for work in works]
            return [each.result(JOB_SECONDS) for each in results]
        except BaseException:
            for child in active_children():  # a rank would wait for the one that failed
                child.kill()
            raise


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def compare(words: list[str], scratch: Path) -> bool:
    import deepspeed  # noqa: F401
    from benchmarks.plan_accuracy import jobs, measure

    from tuneguard.api.validation import parse_job
    from tuneguard_trainer.plan.planner import make_plan
    from tuneguard_trainer.plan.room import ALLOCATOR_SHARE

    pairs, log = [], scratch / "log"
    print(
        "| model, method, job | worst slice | measured, MiB | planned, MiB | error |\n| --- | --- | --- | --- | --- |"
    )
    for number, case in enumerate(each for each in jobs.CASES if not words or any(w in str(each) for w in words)):
        model, folder, port = scratch / case.family, scratch / str(number), _free_port()
        folder.mkdir()
        if not model.exists():
            _in_forks([partial(jobs.write_model, case.family, model)], log)
        job = parse_job(jobs.write_job(case, model, folder))
        (plan,) = _in_forks([partial(make_plan, job.spec, folder, folder / "plan")], log)
        ranks = [partial(measure.peak_of_rank, job, folder, port, rank) for rank in range(job.spec.ranks)]
        measured, planned = max(_in_forks(ranks, log)), plan.peak_bytes
        pairs.append((measured, planned))
        figures = f"{measured / 2**20:.1f} | {planned / 2**20:.1f} | {planned / measured - 1:+.1%}"
        print(f"| {case} | {plan.worst_slice.rows} x {plan.worst_slice.length} | {figures} |", flush=True)

    errors = [abs(planned / measured - 1) for measured, planned in pairs]
    print(f"\nMedian error {statistics.median(errors):.1%}, worst {max(errors):.1%}, over {len(errors)} jobs.")
    for name, usable in (("With the margin", 1 - ALLOCATOR_SHARE), ("With none", 1)):
        answers = [
            (planned <= share * measured * usable, share >= 1) for measured, planned in pairs for share in LIMITS
        ]
        wrong = f'{answers.count((True, False))} wrong "fits" and {answers.count((False, True))} wrong "does not fit"'
        print(f"{name}: {wrong}, of {len(answers):,} answers.")
    return statistics.median(errors) <= MEDIAN_TARGET and max(errors) <= WORST_TARGET


def main() -> int:
    with TemporaryDirectory(prefix="tuneguard-") as scratch:
        if "meter.so" in os.environ.get("LD_PRELOAD", ""):
            return 0 if compare(sys.argv[1:], Path(scratch)) else 1
        meter = f"{scratch}/meter.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", meter, Path(__file__).with_name("meter.c")], check=True)
        variables = {"LD_PRELOAD": meter, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        command = [sys.executable, "-m", "benchmarks.plan_accuracy", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(main())
