"""Puts the model in a folder, so that no contender waits for the network."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LLAMA_1B_SHAPE = SMOLLM2_SHAPE | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY_SHAPE = SMOLLM2_SHAPE | {"vocab_size": 4096, "hidden_size": 144, "intermediate_size": 384, "num_hidden_layers": 2}
RANDOM_SHAPES = {"random-1b": LLAMA_1B_SHAPE, "random-tiny": TINY_SHAPE}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER_SAMPLE_BYTES = 2**24


def fetch_model(name: str, data: Path | None, scratch: Path) -> tuple[Path, str]:
    """The folder, and what to call the model in the report."""
    if name in RANDOM_SHAPES:
        return _random_model(RANDOM_SHAPES[name], data, scratch / "model")
    if Path(name).is_dir():
        return Path(name).resolve(), name
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])), name
    except OSError:
        if name != SMOLLM2:
            raise
    return _random_model(SMOLLM2_SHAPE, data, scratch / "model")


def _random_model(shape: dict[str, int], data: Path | None, folder: Path) -> tuple[Path, str]:
    lines = []  # generated rows are tokens already
    if data:
        with data.open(encoding="utf-8", errors="ignore") as file:
            lines = file.readlines(TOKENIZER_SAMPLE_BYTES)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(lines, shape["vocab_size"], special_tokens=special, show_progress=False)
    folder.mkdir()
    bpe.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        pad_token=special[0],
        eos_token=special[2],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config, on_gpu = LlamaConfig(pad_token_id=0, bos_token_id=1, eos_token_id=2, **shape), torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):  # a CPU takes long to draw a billion numbers
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model.save_pretrained(folder)
    name = f"A Llama of {model.num_parameters():,} random parameters"
    del model
    torch.cuda.empty_cache()
    return folder, name
