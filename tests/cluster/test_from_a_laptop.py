"""From local files to a fetched model, with no torch in the command and only the rights of a namespace's editor."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from support import faulty, tiny
from support.cluster import CLAIM, JOBS, OPERATOR_IMAGE
from support.grpo import grpo_spec, prompts
from support.jobs import manifest, merged
from support.local import COMPARABLE, LocalJob
from support.reference import assert_same_training, distance, plain_trl, read_result, read_weights

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from tuneguard.cli.main import app; app()"
GREEDY_ONCE = "if FIRST and torch.is_grad_enabled(): torch.ones(2**29)"


@dataclass
class Laptop:
    folder: Path
    kubeconfig: Path

    def write(self, job):
        (self.folder / "job.yaml").write_text(yaml.safe_dump(job))

    def __call__(self, *words, expect=0):
        done = subprocess.run(
            [sys.executable, "-c", WITHOUT_TORCH, *words],
            cwd=self.folder,
            env=os.environ | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.folder / ".cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=400,
        )
        assert done.returncode == expect, done.stdout
        return done.stdout


@pytest.fixture
def laptop(cluster, tmp_path):
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["users"][0]["user"]["as"], config["contexts"][0]["context"]["namespace"] = "editor", JOBS
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    cluster.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor", check=False)
    (tmp_path / "work").mkdir()
    return Laptop(tmp_path / "work", tmp_path / "kubeconfig")


def test_a_days_work(cluster, laptop, tiny_model, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from transformers import pipeline

    cluster.add_volume("day-storage", "ReadWriteOnce", create_claim=False)
    faulty.faulty_model(tiny_model, laptop.folder / "base", GREEDY_ONCE)
    (laptop.folder / "my data").mkdir()
    tiny.write_rows(laptop.folder / "my data/short.jsonl", tiny.token_rows([16] * 12))
    tiny.write_rows(laptop.folder / "long $(x).jsonl", tiny.token_rows([faulty.TRIGGER_LENGTH] * 4, seed=1))
    mix = [{"train": "my data"}, {"train": "long $(x).jsonl", "weight": 2}]
    args = {"report_to": "tensorboard", "eval_strategy": "steps", "eval_steps": 2, "lr_scheduler_type": "constant"}
    spec = merged(
        COMPARABLE,
        {
            "model": faulty.remote("base"),
            "lora": {"r": 4, "dropout": 0},
            "dataset": {"train": None, "mix": mix, "evalFraction": 0.25},
            "training": {"batchSize": 3, "epochs": 3, "learningRate": 0.01, "keepBest": True, "args": args},
            "export": {"merge": True},
            "recovery": {"rehearse": False},
            "resources": {"limits": {"memory": "1200Mi"}},
            "storage": {"storageClassName": ""},
        },
    )
    laptop.write(manifest("day", **spec))

    # A mistake that only the trainer can see is corrected by submitting again.
    printed = laptop("submit", "job.yaml", "--follow", "--set", "training.args.weight_decy=0.1", expect=2)
    assert "Did you mean weight_decay?" in printed
    assert "has no finished model" in laptop("fetch", "day", "model", expect=2)
    (laptop.folder / "base/faulty.py").write_text(
        (laptop.folder / "base/faulty.py").read_text().replace("== 1\n", "== 2\n")
    )
    assert "another version of base/faulty.py" in laptop("submit", "job.yaml", expect=2)
    printed = laptop("submit", "job.yaml", "--overwrite", "--follow")
    assert "Copying base/faulty.py (" in printed
    assert re.search(r"Tuneguard: attempt 2 on node 0 .*host_oom", printed), printed  # the trainer's own last line
    assert printed.count("killed at the limit of 1.17 GiB") == 1, printed  # and what the controller makes of it
    assert [printed.count(f"Attempt {number} goes on from step") for number in (2, 3)] == [1, 1]
    status = cluster.status("day")
    assert [each.get("cause") for each in status["attempts"]] == ["host_oom", None]

    # With checkpoints, the rate is fixed and the length is not.
    refusal = laptop("submit", "job.yaml", "--set", "training.learningRate=0.02", expect=2)
    assert "spec.training.learningRate: Forbidden" in refusal
    laptop("submit", "job.yaml", "--set", "training.epochs=4")
    assert "exported" in laptop("logs", "day")

    laptop("fetch", "day", "model")
    laptop("fetch", "day", "run", "--report", "--logs")
    assert "is not empty" in laptop("fetch", "day", "model", expect=2)
    lines = [json.loads(line) for line in (laptop.folder / "run/metrics.jsonl").read_text().splitlines()]
    best = min((each for each in lines if "eval_loss" in each), key=lambda each: each["eval_loss"])["step"]
    status = cluster.status("day")
    assert (status["step"], status["exportedStep"], best < 20) == (20, best, True)
    events = EventAccumulator(str(laptop.folder / "run/trackers/tensorboard")).Reload()
    assert [each.step for each in events.Tensors("train/loss")] == [*range(1, 21)]
    assert "Out of memory" in (laptop.folder / "run/report.html").read_text()

    config = json.loads((laptop.folder / "model/config.json").read_text())
    plain = {key: config[key] for key in config.keys() - {"auto_map"}} | {"architectures": ["LlamaForCausalLM"]}
    (laptop.folder / "model/config.json").write_text(json.dumps(plain))  # its own code runs only within a job
    (answer,) = pipeline("text-generation", str(laptop.folder / "model"))("the cat", min_new_tokens=4, max_new_tokens=4)
    assert len(answer["generated_text"]) > len("the cat")

    local = LocalJob(shutil.copytree(laptop.folder, tmp_path / "local"), tiny_model)
    plain_spec = {name: spec[name] for name in ("lora", "dataset", "export")}
    local.run(**plain_spec, training=merged(spec["training"], {"epochs": 4, "args": {"report_to": None}}))
    fetched, expected = read_weights(laptop.folder / "model"), read_weights(local.output / "model")
    assert distance(fetched, expected, read_weights(tiny_model)) < 1e-3
    assert not [
        pod
        for pod in cluster.get("pods")["items"]
        if "-copy-" in pod["metadata"]["name"] and "deletionTimestamp" not in pod["metadata"]
    ]


def test_a_job_that_was_deleted_and_applied_again_adopts_its_folder_or_starts_over_in_it(cluster, tiny_model):
    rows = tiny.token_rows([faulty.TRIGGER_LENGTH] * 8)
    cluster.upload(faulty.short_winded_model(tiny_model, cluster.scratch / "winded"), f"{CLAIM}/winded")
    spec = {"model": faulty.remote("winded"), "training": {"batchSize": 2, "saveSteps": 1}}
    spec |= {"recovery": {"rehearse": False}}
    cluster.submit("pruned", rows, **spec)
    assert cluster.finished("pruned", "Failed")["step"] == 2
    cluster.kubectl("delete", "ftj", "pruned", "--cascade=foreground")

    cluster.submit("pruned", **spec)
    assert "storage.adopt" in cluster.finished("pruned", "Failed")["message"]
    cluster.edit("pruned", storage={"adopt": True})
    status = cluster.answered("pruned")
    assert (status["phase"], status["attempts"][-1]["resumedFromStep"], status["step"]) == ("Succeeded", 2, 4)
    before, expected = plain_trl(tiny_model, rows, 2)
    assert_same_training(read_result(cluster.output("pruned")), expected, before)

    cluster.edit("pruned", startOver=1, training={"maxSteps": 1, "batchSize": 4}, distributed={"nodes": 2})
    status = cluster.answered("pruned")
    assert (status["phase"], status["attempts"][-1]["resumedFromStep"], status["step"]) == ("Succeeded", 0, 1)
    assert cluster.shell(f"ls -d {CLAIM}/pruned/checkpoints/*/*").decode().count("checkpoint-") == 1


def test_a_script_brings_its_files_and_a_job_that_cannot_is_not_left_behind(cluster, laptop):
    (laptop.folder / "lib").mkdir()
    (laptop.folder / "lib/words.py").write_text("HELLO = 'hello \\x1b[2J'")
    (laptop.folder / "main.py").write_text(
        "import sys; from lib.words import HELLO; print(HELLO, open(sys.argv[1]).read())"
    )
    (laptop.folder / "name.txt").write_text("laptop")
    spec = {"method": "script", "image": OPERATOR_IMAGE, "command": ["python", "main.py"], "args": ["name.txt"]}
    laptop.write(manifest("greeting") | {"spec": spec | {"storage": {"claimName": CLAIM}}})
    assert "no PersistentVolumeClaim none" in laptop("submit", "job.yaml", "--set", "storage.claimName=none", expect=2)
    cluster.shell(f"echo other >{CLAIM}/name.txt")
    assert "another version of name.txt" in laptop("submit", "job.yaml", expect=2)
    assert "no FineTuneJob greeting" in laptop("logs", "greeting", expect=2)
    printed = laptop("submit", "job.yaml", "--include", "lib", "--overwrite", "-f")
    assert ("[2J laptop" in printed, "\x1b" in printed) == (True, False)

    (laptop.folder / "name.txt").write_text("desk")
    assert "add --start-over" in laptop("submit", "job.yaml", "--overwrite", expect=2)
    assert "[2J desk" in laptop("submit", "job.yaml", "--overwrite", "--start-over", "-f")

    laptop.write(manifest("far", dataset={"train": "../train.jsonl"}))
    assert "dataset.train: a pod cannot reach ../train.jsonl" in laptop("submit", "job.yaml", expect=2)


def test_grpo_on_two_pods_brings_its_rewards_and_ends_as_a_local_run(cluster, laptop, tiny_model):
    spec = grpo_spec(laptop.folder, prompts(6), {"beta": 0}, rewards=["scoring.py:near"], lora={"r": 4})
    (laptop.folder / "scoring.py").write_text("from rewards import near")
    local = LocalJob(laptop.folder, shutil.copytree(tiny_model, laptop.folder / "grpo-base")).run(**spec)
    cluster.add_volume("grpo-storage", "ReadWriteMany", create_claim=False)
    on_cluster = {"model": {"name": "grpo-base"}, "distributed": {"nodes": 2}, "storage": {"storageClassName": ""}}
    laptop.write(manifest("grpo", **merged(merged(COMPARABLE, spec), on_cluster)))
    laptop("submit", "job.yaml", "--follow")
    laptop("fetch", "grpo", "fetched")

    assert cluster.status("grpo")["reward"] == local.status["reward"]
    for name, weight in read_weights(local.output / "model").items():
        assert read_weights(laptop.folder / "fetched")[name].allclose(weight, atol=1e-5), name


@pytest.mark.exhaustive
def test_the_tutorials_commands(cluster, laptop, tiny_model):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "examples/tutorial", laptop.folder, dirs_exist_ok=True)
    job = yaml.safe_load((laptop.folder / "shop.yaml").read_text())
    shutil.copytree(tiny_model, laptop.folder / job["spec"]["model"]["name"])  # a folder wins over the Hub
    cluster.add_volume("shop-storage", "ReadWriteOnce", create_claim=False)
    for program, *words in map(shlex.split, re.findall(r"^\$ (.*)", (root / "docs/tutorial.md").read_text(), re.M)):
        if program == "tuneguard":
            laptop(*words)
        else:
            subprocess.run([sys.executable, *words], cwd=laptop.folder, check=True)
    assert cluster.status("shop")["summary"].endswith("learning rate 0.001.")
    assert any(laptop.folder.glob("shop-run/trackers/tensorboard/events*"))
