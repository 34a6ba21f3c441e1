"""One process of plain TRL: plain_trl JOB.yaml OUTPUT OPTIONS, where OPTIONS is JSON for SFTConfig or GRPOConfig.

It borrows two things from Tuneguard, so that neither can tilt the result: the memory limit and the quick imports.
"""

import json
import os
import resource
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from tuneguard.api.job import FineTuneJob
from tuneguard.api.spec import Spec
from tuneguard_trainer.runtime.imports import quick_imports


def train(spec: Spec, inputs: Path, output: Path, options: dict[str, Any]) -> None:
    with quick_imports(spec):
        import torch
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import TrainerCallback
        from transformers.trainer_utils import get_last_checkpoint

        if spec.rewards:
            from trl import GRPOConfig as Config
            from trl import GRPOTrainer as Plain
        else:
            from trl import SFTConfig as Config
            from trl import SFTTrainer as Plain

        from tuneguard_trainer.runtime.device_memory import device_memory

    on_gpu = torch.cuda.is_available()
    memory = device_memory(torch.device("cuda:0" if on_gpu else "cpu"), spec.device_memory_limit)
    output.mkdir(exist_ok=True)
    journal = (output / "journal.jsonl").open("a", buffering=1)

    class Counted(Plain):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            loss = super().training_step(model, inputs, *rest)
            if not spec.rewards:
                print(json.dumps({"padded_tokens": inputs["input_ids"].numel()}), file=journal)
            return loss

    class Watch(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            memory.training_begins()

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            print(json.dumps({"step": state.global_step, "of": state.max_steps}), file=journal)

    shared = {
        "output_dir": str(output),
        "model_init_kwargs": {"dtype": spec.model.dtype, "attn_implementation": spec.model.attn_implementation},
        "learning_rate": spec.training.learning_rate,
        "num_train_epochs": spec.training.epochs,
        "bf16": spec.model.dtype == "bfloat16",
        "use_cpu": not on_gpu,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    of_sft = {"max_length": spec.training.max_length, "train_sampling_strategy": "sequential"}
    shared |= {"shuffle_dataset": False} if spec.rewards else of_sft
    rewards = [runpy.run_path(str(inputs / each.location))[each.name] for each in spec.named_rewards]
    assert spec.lora is not None
    trainer = Counted(
        spec.model.name,
        **{"reward_funcs": rewards} if rewards else {},
        args=Config(**shared | spec.training.args | options),
        train_dataset=Dataset.from_list(list(map(json.loads, (inputs / "train.jsonl").read_text().splitlines()))),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=spec.lora.r,
            lora_alpha=spec.lora.alpha,
            lora_dropout=spec.lora.dropout,
        ),
        callbacks=[Watch()],
    )
    if options.get("num_train_epochs") != 0:
        memory.model_loaded()
        start = time.perf_counter()  # Trainer's own figure starts anew when auto_find_batch_size does
        trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
        print(json.dumps({"loop_seconds": time.perf_counter() - start}), file=journal)
    trainer.save_model(str(output / "model"))


if __name__ == "__main__":
    job_file, data_limit = Path(sys.argv[1]), resource.getrlimit(resource.RLIMIT_DATA)
    job = FineTuneJob.model_validate_json(job_file.read_text())
    try:
        train(job.spec, job_file.parent, Path(sys.argv[2]), json.loads(sys.argv[3]))
    except Exception:
        resource.setrlimit(resource.RLIMIT_DATA, data_limit)  # a traceback needs memory too
        traceback.print_exc()
        os._exit(1)
