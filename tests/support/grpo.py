"""A tiny GRPO job whose reward function records the answers, and plain TRL on those same answers."""

import json
import random
import runpy
import tempfile

from support import faulty, tiny
from support.jobs import merged
from support.methods import LORA
from support.reference import PLAIN_ARGS, before_and_after

GROUP, LONGEST = 4, 12
PEFT = {"r": LORA["r"], "lora_alpha": LORA["alpha"], "lora_dropout": 0}
# A random model would hardly ever end an answer.
ARGS = {
    "num_generations": GROUP,
    "max_completion_length": LONGEST,
    "generation_kwargs": {"sequence_bias": [[[1], 2.8]]},
}
REWARDS = """
import json
import os
from pathlib import Path


def near(completion_ids, target, **_):
    return [-abs(sum(ids) / len(ids) - each) / 100 for ids, each in zip(completion_ids, target)]


def recorded(number, completion_ids, trainer_state, **more):
    with Path(__file__).with_name(f"answers-{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps([trainer_state.global_step, number, completion_ids]), file=file)
    return near(completion_ids, **more)


async def brief(completions, number, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [None if row % 3 == 0 else -len(text) / 10 for text, row in zip(texts, number)]
"""
# `length` counts the cache too.
_WATCHING = """
def watch(module, args, given):
    mailbox = json.loads(os.environ["TUNEGUARD_LAUNCH"])["mailbox"]
    heartbeat = json.load(open(f"{{mailbox}}/rank-{{os.environ.get('RANK', 0)}}.json"))
    stage, step = heartbeat.get("slice", {{}}).get("stage"), heartbeat["progress"]["step"] + 1
    step *= not heartbeat["rehearsing"]
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if heartbeat["activity"] == "train" and is_last_rank:
        rows, length = given["input_ids"].shape
        length += given["cache"].get_seq_length() if given.get("cache") else 0
        decoding = stage == "generation" and given["input_ids"].shape[1] == 1
        refuse, kill = lambda: torch.empty(2**60, dtype=torch.uint8), lambda: os.kill(os.getpid(), signal.SIGKILL)
        {}

self.model.register_forward_pre_hook(watch, with_kwargs=True)
"""


def troubled(job, *statements, more=""):
    """The spec of a model that runs these before each pass in training, on the last rank."""
    on_load = _WATCHING.format("\n        ".join(statements)) + more
    return faulty.remote(faulty.faulty_model(job.model, job.folder / "faulty", "pass", on_load))


def make_reward_model(folder, source):
    import transformers

    transformers.set_seed(1)
    transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def prompts(count, chat=False, first=0):
    rng = random.Random(first)
    texts = (tiny.sentence(rng, rng.randint(1, 14)) for _ in range(count))
    return [
        {"prompt": [{"role": "user", "content": text}] if chat else text, "number": number, "target": 100 + number}
        for number, text in enumerate(texts, first)
    ]


def grpo_spec(folder, rows, args=None, **spec):
    (folder / "rewards.py").write_text(REWARDS)
    tiny.write_rows(folder / "train.jsonl", rows)
    least = {
        "method": "grpo",
        "rewards": ["rewards.py:recorded"],
        "training": {"batchSize": 3, "args": ARGS | (args or {})},
    }
    return merged(least, spec)


def answers_in(folder):
    """By the steps done before, and the row. Whenever a step was repeated, it must have drawn the same."""
    found = {}
    for path in folder.glob("answers-*.jsonl"):
        for step, numbers, answers in map(json.loads, path.read_text().splitlines()):
            for number in set(numbers) if answers.count(answers[0]) < len(answers) else ():  # not the made-up one
                group = [answer for row, answer in zip(numbers, answers, strict=True) if row == number]
                assert found.setdefault((step, number), group) == group
    return found


def plain_grpo(model, folder, rows, functions=("near",), models=(), args=None, lora=None, batch_size=3):
    """The weights before training, and the result. Only its generation is replaced, by the job's answers."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    answers, defined = answers_in(folder), runpy.run_path(str(folder / "rewards.py"))

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, *_):
            step = self.state.global_step
            due = rows[step * batch_size % len(rows) :][:batch_size]
            return [answer for row in due for answer in answers[step, row["number"]]], None, None

    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"per_device_train_batch_size": batch_size * GROUP, "num_train_epochs": 1, "shuffle_dataset": False}
        trainer = Replaying(
            model if hasattr(model, "peft_config") else str(model),
            [*map(defined.get, functions), *map(str, models)],
            GRPOConfig(scratch, **PLAIN_ARGS | ARGS | sizes | (args or {})),
            Dataset.from_list(rows),
            peft_config=lora and LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora),
        )
        return before_and_after(trainer, scratch)
