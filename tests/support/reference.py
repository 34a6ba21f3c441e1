"""Plain one-process TRL, and the measures by which a run is compared with it."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

LEARNING_RATE = 1e-3
PLAIN_ARGS = {
    "learning_rate": LEARNING_RATE,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


@dataclass
class Result:
    weights: dict
    history: list

    def logged(self, key):
        return [entry[key] for entry in self.history if key in entry]


def read_weights(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def read_result(output):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return Result(read_weights(output / "model"), history)


def plain_config(scratch, batch_size, eval_rows):
    return PLAIN_ARGS | {
        "output_dir": scratch,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": len(eval_rows or "1"),
        "eval_strategy": "epoch" if eval_rows else "no",
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
    }


def before_and_after(trainer, scratch):
    trainer.save_model(f"{scratch}/before")
    trainer.train()
    trainer.save_model(f"{scratch}/after")
    before, after = (read_weights(Path(scratch, name)) for name in ("before", "after"))
    return before, Result(after, trainer.state.log_history)


def plain_trl(model, rows, batch_size, lora=None, eval_rows=None, **args):
    """The weights before training, and the result. Nothing of Tuneguard's is involved."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as scratch:
        trainer = SFTTrainer(
            str(model),
            SFTConfig(**plain_config(scratch, batch_size, eval_rows) | {"max_length": None} | args),
            train_dataset=Dataset.from_list(rows),
            eval_dataset=eval_rows and Dataset.from_list(eval_rows),
            peft_config=lora and LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora),
        )
        return before_and_after(trainer, scratch)


def distance(weights, expected, before):
    """How far `weights` are from `expected`, as a share of the norm of the training update."""
    assert weights.keys() == expected.keys()

    def norm(one, other):
        return sum((one[name].double() - other[name].double()).square().sum().item() for name in one) ** 0.5

    return norm(weights, expected) / norm(expected, before)


def assert_same_training(result, expected, before, loss_terms=0):
    """`loss_terms` is their size, for a loss whose terms nearly cancel."""
    apart = distance(result.weights, expected.weights, before)
    print(f"distance from the reference: {apart:.1e} of the update")
    assert apart < 1e-3
    assert expected.logged("grad_norm")
    norms = zip(result.logged("grad_norm"), expected.logged("grad_norm"), strict=False)
    print(f"gradient norms differ by {max((abs(a - b) / (b or 1) for a, b in norms), default=0):.1e} at most")
    for key in ("grad_norm", "loss", "learning_rate"):
        rounding = 1e-5 * loss_terms if key == "loss" else 0
        assert result.logged(key) == pytest.approx(expected.logged(key), rel=1e-5, abs=rounding or 1e-12), key


def assert_close_to_the_cpu(job, rows, batch_size):
    before, expected = plain_trl(job.model, rows, batch_size)
    result = read_result(job.output)
    apart = distance(result.weights, expected.weights, before)
    print(f"distance from the reference: {apart:.1e} of the update")
    assert apart < 1e-3
    # Other hardware sums in another order, hence 1e-4 where two CPU runs agree to 1e-5.
    assert result.logged("grad_norm") == pytest.approx(expected.logged("grad_norm"), rel=1e-4)


def evaluated(output):
    """The names of the metrics in a job's evaluations, less the timings."""
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    names = {key.removeprefix("eval_") for entry in history for key in entry if key.startswith("eval_")}
    return {name for name in names if not name.endswith(("runtime", "_per_second"))}
