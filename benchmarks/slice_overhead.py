"""Measures what one more slice costs, in tokens: the figure that `TimeCost.overhead` has for this device.

    python benchmarks/slice_overhead.py [--model NAME]

It times TRL's forward and backward pass on slices of a growing number of rows, and fits a line.
"""

import statistics
import time
from tempfile import TemporaryDirectory

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(model: str = MODEL, rounds: int = 5) -> None:
    on_gpu = torch.cuda.is_available()
    length, widths = (512, [2, 4, 8, 16, 32]) if on_gpu else (32, [1, 2, 4, 8, 16])
    row = {"input_ids": list(range(2, length + 2))}
    seconds: dict[int, list[float]] = {width: [] for width in widths}

    class Timer(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            for width in widths * rounds:
                start = time.perf_counter()
                trainer.training_step(trainer.model, trainer.data_collator([row] * width)).item()
                seconds[width].append(time.perf_counter() - start)

    with TemporaryDirectory() as scratch:
        trainer = SFTTrainer(
            model,
            SFTConfig(scratch, max_steps=1, use_cpu=not on_gpu, bf16=on_gpu, save_strategy="no", disable_tqdm=True),
            train_dataset=Dataset.from_list([row]),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"),
            callbacks=[Timer()],
        )
        trainer.train()
    medians = {width * length: statistics.median(times) for width, times in seconds.items()}
    per_token, fixed = statistics.linear_regression(list(medians), list(medians.values()))
    print("| tokens in the slice | seconds |\n| --- | --- |")
    for tokens, median in medians.items():
        print(f"| {tokens:,} | {median:.3f} |")
    print(
        f"\nA slice costs {fixed:.3f} s and a token {per_token * 1e3:.3f} ms: {fixed / per_token:.0f} tokens a slice."
    )


if __name__ == "__main__":
    typer.run(main)
