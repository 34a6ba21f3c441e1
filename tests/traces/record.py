"""Records the traces in this folder anew, from real runs on this machine's CPU. It takes about 12 minutes.

PYTHONPATH=tests .venv/bin/python tests/traces/record.py [NAME ...]
"""

import contextlib
import gzip
import json
import random
import re
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from support import faulty, methods, tiny
from support.jobs import merged, oversized, script_spec
from support.local import LocalJob, free_port
from support.traces import FOLDER

ROWS = 400
LORA = {"lora": {"r": 8}}
CAPPED = {"deviceMemoryLimit": "400Mi"}
EAGER = {"model": {"attnImplementation": "eager"}}
LATE = {"recovery": {"rehearse": False}}
SAVES = {"training": {"saveSteps": 7}}
EVAL = {"dataset": {"eval": "eval.jsonl"}, "training": {"args": {"eval_strategy": "steps", "eval_steps": 9}}}
TWO = {"distributed": {"processesPerNode": 2}, "resources": {"limits": {"memory": "2Gi"}}}
SCRIPT = """
import sys, datasets, trl, tuneguard_trainer
rows = datasets.load_dataset("json", data_files="train.jsonl", split="train", cache_dir="cache")
config = trl.SFTConfig(
    "out", use_cpu=True, bf16=False, per_device_train_batch_size=4, num_train_epochs=1, report_to="none",
    dataloader_num_workers=int(sys.argv[2]), eval_strategy="steps", eval_steps=25, save_steps=20, max_length=2048,
)
tuneguard_trainer.train(trl.SFTTrainer(sys.argv[1], config, train_dataset=rows, eval_dataset=rows.select(range(16))))
"""


def lengths(kind, seed):
    rng = random.Random(seed)
    tail = [min(int(rng.lognormvariate(3.6, 1.0)) + 4, 900) for _ in range(ROWS)]
    return {
        "tail": tail,
        "equal": [128] * ROWS,
        "ascending": sorted(tail),
        "descending": sorted(tail, reverse=True),
        "ramp": [8 + index for index in range(ROWS)],
        "rare": [1200 if index % 90 == 89 else rng.randint(10, 40) for index in range(ROWS)],
    }[kind]


HEALTHY = {
    "sft-tail": ("tail",),
    "sft-tail-eval-saves": ("tail", EVAL, SAVES),
    "sft-tail-unrehearsed": ("tail", EAGER, LATE),
    "sft-tail-capped": ("tail", EAGER, CAPPED, EVAL),
    "sft-equal-saves": ("equal", SAVES),
    "sft-ascending": ("ascending", EAGER, LATE),
    "sft-ramp": ("ramp", EAGER, LATE),
    "sft-ramp-rehearsed": ("ramp", EAGER),
    "sft-descending": ("descending", LORA),
    "sft-rare-long-rows": ("rare", EAGER, LATE, SAVES),
    "sft-recovers": (
        "rare",
        EAGER,
        LATE,
        {"deviceMemoryLimit": "260Mi", "training": oversized(batchSize=2, maxSteps=200)},
    ),
    "sft-epochs": ("tail", LORA, EVAL, {"dataset": {"shuffle": True}, "training": {"epochs": 3}}),
    "sft-bfloat16": ("tail", {"model": {"dtype": "bfloat16"}}, LORA, SAVES),
    "sft-ddp": ("tail", TWO, EVAL),
    "sft-fsdp": ("tail", TWO, SAVES, {"distributed": {"strategy": "fsdp"}}),
    "sft-zero3": ("tail", TWO, EVAL, {"distributed": {"strategy": "deepspeed", "zeroStage": 3}}),
    "dpo": ("tail", {"method": "dpo"}, EVAL, SAVES),
    "dpo-lora-capped": ("rare", {"method": "dpo"}, LORA, CAPPED),
    "kto-lora": ("tail", {"method": "kto"}, LORA, SAVES),
    "classification": ("tail", {"method": "classification"}, EVAL),
    "script": ("tail", {"args": ["0"]}),
    "script-loader-workers": ("tail", {"args": ["2"], "resources": {"limits": {"memory": "3Gi"}}}),
}

# So that the memory really runs out, and shows how good the forecast was, these ranks do not hear the guard.
DEAF = """
from tuneguard.api.records import Advice
from tuneguard.guard.mailbox import Mailbox
Mailbox.advice = lambda *_: Advice()
from torch.optim.optimizer import register_optimizer_step_post_hook
import random
def leak(*_):
    KEPT.append(None)
    step = KEPT.count(None)
    if FIRST and ({when}):
        KEPT.append([torch.ones(int({mebibytes} * 2**18))])
register_optimizer_step_post_hook(leak)
"""
LONG_RUN = {"training": {"maxSteps": 600}, "recovery": {"remedies": [], "maxAttempts": 1}}
HOST = {"resources": {"limits": {"memory": "1Gi"}}}
LEAKING = {
    "device-fast": ("equal", "24", "True", CAPPED),
    "device-slow-tail": ("tail", "1", "True", CAPPED),
    "device-late": ("equal", "6", "step > 60", CAPPED, SAVES),
    "device-uneven": ("equal", "random.uniform(0, 8)", "True", CAPPED),
    "device-every-fifth-step": ("equal", "12", "step % 5 == 0", CAPPED),
    "host-fast": ("equal", "20", "True", HOST),
    "host-slow-tail": ("tail", "3", "True", HOST, EVAL),
    "host-two-ranks": ("equal", "8", "os.environ['RANK'] == '1'", TWO, {"resources": {"limits": {"memory": "1536Mi"}}}),
}


def run(job, name, kind, *changes):
    """Returns how many times the live guard was scraped while it trained, and how many of those showed drift."""
    spec = {"training": {"batchSize": 4}, "resources": {"limits": {"memory": "1536Mi"}}}
    for change in changes:
        spec = merged(spec, change)
    sizes = lengths(kind, seed=name)
    rows = methods.method_rows(spec["method"], sizes) if "method" in spec else tiny.token_rows(sizes)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    tiny.write_rows(job.folder / "eval.jsonl", rows[:12])
    if "args" in spec:
        (job.folder / "train.py").write_text(SCRIPT)
        spec |= script_spec(args=[str(job.model), *spec["args"]], training={"learningRate": None, "args": None})

    port, scrapes = free_port(), []
    process = job.start("--metrics-port", str(port), **spec)
    while process.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            if slopes := re.findall(r"^tuneguard_\w+_drift_bytes_per_second\S+ (.+)", page.read().decode(), re.M):
                scrapes.append(any(map(float, slopes)))
        time.sleep(0.2)
    return {"scrapes": len(scrapes), "alarms": sum(scrapes)}


def record(name, folder, model):
    job = LocalJob(folder, model)
    if name in HEALTHY:
        kind, facts = "healthy", run(job, name, *HEALTHY[name])
        assert job.status["phase"] == "Succeeded", job.logs[-3000:]
    else:
        rows, mebibytes, when, *changes = LEAKING[name]
        leaking = faulty.faulty_model(model, folder / "leaking", "pass", DEAF.format(mebibytes=mebibytes, when=when))
        kind, facts = "leaking", run(job, name, rows, {"model": faulty.remote(leaking)}, LONG_RUN, *changes)
        facts["beganAtStep"] = 60 if when == "step > 60" else 0
        facts["ranOutAtStep"] = job.status["attempts"][0]["failedAtStep"]
    timeline = (job.output / "facts/attempt-1-node-0.memory.jsonl").read_bytes()
    (FOLDER / kind / f"{name}.jsonl.gz").write_bytes(
        gzip.compress(f"{json.dumps(facts)}\n".encode() + timeline, mtime=0)
    )
    print(name, facts, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.make_model(Path(scratch, "model"))
        for name in sys.argv[1:] or [*HEALTHY, *LEAKING]:
            Path(scratch, name).mkdir()
            record(name, Path(scratch, name), model)
