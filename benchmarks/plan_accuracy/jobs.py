"""The benchmark's models, rows and jobs."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCABULARY = 4096
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_DECODER = _TOKENS | {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 768}
MODELS = {
    "llama": (hf.AutoModelForCausalLM, hf.LlamaConfig(**_DECODER, num_key_value_heads=2, tie_word_embeddings=False)),
    "qwen3": (
        hf.AutoModelForCausalLM,
        hf.Qwen3Config(**_DECODER, num_key_value_heads=4, head_dim=32, tie_word_embeddings=True),
    ),
    "mixtral": (
        hf.AutoModelForCausalLM,
        hf.MixtralConfig(**_DECODER | {"intermediate_size": 256}, num_key_value_heads=2, num_local_experts=4),
    ),
    "gpt2": (hf.AutoModelForCausalLM, hf.GPT2Config(**_TOKENS, n_embd=256, n_layer=4, n_head=8)),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(**_TOKENS, d_model=256, d_ff=512, d_kv=32, num_layers=3, num_heads=8, decoder_start_token_id=0),
    ),
    "bert": (hf.AutoModelForSequenceClassification, hf.BertConfig(**_DECODER)),
}


@dataclass(frozen=True)
class Case:
    family: str
    method: str
    what: str
    spec: dict[str, Any] = field(default_factory=dict)
    length: int = 256
    rows: int = 4
    """Of each rank in each step."""

    def __str__(self) -> str:
        return f"{self.family}, {self.method}, {self.what}"


def _sharded(strategy: str, **options: int) -> dict[str, Any]:
    return {"distributed": {"strategy": strategy, "processesPerNode": 2, **options}}


_LORA = {"lora": {"r": 16}}
_BF16 = {"model": {"dtype": "bfloat16"}}
_KEPT = {"training": {"args": {"activation_checkpointing": False}}}
_ONE_ROW = {"training": {"microBatchSize": 1}}
_ZERO2, _ZERO3 = _sharded("deepspeed", zeroStage=2), _sharded("deepspeed", zeroStage=3)
# Short rows leave the weights, gradients and optimizer to decide the peak, and long ones the activations.
CASES = [
    Case("llama", "sft", "full", length=512),
    Case("llama", "sft", "full, bf16, slices of one row", _BF16 | _ONE_ROW, length=48, rows=2),
    Case("llama", "sft", "LoRA, no checkpointing", _LORA | _KEPT),
    Case("llama", "sft", "QLoRA 4bit", _LORA | {"model": {"quantization": "4bit"}}, length=96),
    Case("qwen3", "sft", "QLoRA 8bit", _LORA | {"model": {"quantization": "8bit"}}, length=96, rows=2),
    Case("llama", "kto", "LoRA r 128, bf16", _BF16 | {"lora": {"r": 128}}, length=48, rows=2),
    Case("qwen3", "kto", "full"),
    Case("qwen3", "dpo", "LoRA", _LORA),
    Case("gpt2", "dpo", "full, eager attention", {"model": {"attnImplementation": "eager"}}, rows=2),
    Case("gpt2", "sft", "full, Adafactor", {"training": {"args": {"optim": "adafactor"}}}, length=32),
    Case("mixtral", "sft", "full, no checkpointing", _KEPT),
    Case("t5", "seq2seq", "full"),
    Case("t5", "classification", "LoRA on q and v, no checkpointing", _KEPT | {"lora": {"targetModules": ["q", "v"]}}),
    Case("bert", "classification", "full"),
    Case("qwen3", "sft", "full, DDP x 2", _sharded("ddp"), length=64),
    Case("llama", "sft", "full, FSDP x 2", _sharded("fsdp"), length=32),
    Case("qwen3", "sft", "full, bf16, FSDP x 2", _BF16 | _sharded("fsdp"), length=32, rows=2),
    Case("llama", "dpo", "LoRA, FSDP x 2", _LORA | _sharded("fsdp"), length=64, rows=2),
    Case("llama", "sft", "full, ZeRO-2 x 2", _ZERO2 | _ONE_ROW),
    Case("qwen3", "sft", "full, bf16, ZeRO-2 x 2", _BF16 | _ZERO2, length=32, rows=2),
    Case("llama", "sft", "full, ZeRO-3 x 2", _ZERO3, length=32),
    Case("qwen3", "sft", "LoRA, ZeRO-3 x 2", _LORA | _ZERO3, length=128),
]
STEPS = 2


def write_model(family: str, folder: Path) -> None:
    kind, config = MODELS[family]
    hf.set_seed(0)
    kind.from_config(config).save_pretrained(folder)
    words = {"<pad>": 0, "</s>": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if family == "t5":
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>").save_pretrained(folder)


def write_job(case: Case, model: Path, folder: Path) -> dict[str, Any]:
    """Rows have between 60% and all of the case's length, and between a third and two thirds of each is the answer."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return "".join(f" w{rng.randrange(2, VOCABULARY)}" for _ in range(words))

    def row(number: int) -> dict[str, Any]:
        length = int(case.length * rng.uniform(0.6, 1)) - 1
        answer = int(length * rng.uniform(1 / 3, 2 / 3))
        if case.method == "classification":
            return {"text": text(length), "label": number % 3}
        if case.method == "dpo":
            return {"prompt": text(length - answer), "chosen": text(answer), "rejected": text(answer // 2)}
        label = {"label": number % 2 == 0} if case.method == "kto" else {}
        return {"prompt": text(length - answer), "completion": text(answer)} | label

    batch_size = case.rows * case.spec.get("distributed", {}).get("processesPerNode", 1)
    (folder / "train.jsonl").write_text("".join(json.dumps(row(each)) + "\n" for each in range(STEPS * batch_size)))
    spec = case.spec | {"method": case.method, "dataset": {"train": "train.jsonl"}}
    spec["model"] = spec.get("model", {}) | {"name": str(model)}
    spec["training"] = spec.get("training", {}) | {"batchSize": batch_size, "maxLength": case.length}
    # With no limit, the plan is for slices that recompute, and the job would not.
    spec["training"]["args"] = {"activation_checkpointing": True} | spec["training"].get("args", {})
    return {"apiVersion": "tuneguard.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "job"}, "spec": spec}
