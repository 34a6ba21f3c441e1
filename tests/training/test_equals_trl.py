"""However a step is sliced or sharded, it is the step that plain one-process TRL takes."""

import functools
import json
import shutil

import pytest

from support import tiny
from support.reference import assert_same_training, plain_trl, read_result

# The last step has one row, so it leaves ranks empty.
ROWS, EVAL_ROWS = tiny.prompt_rows(25), tiny.prompt_rows(11, seed=1)
LORA = {"r": 4, "alpha": 8, "dropout": 0}

# Each with the share of the parameters that one rank holds.
STRATEGIES = {
    "one-process": ({}, 1),
    "ddp": ({"processesPerNode": 2}, 1),
    "fsdp": ({"strategy": "fsdp", "nodes": 2}, 0.5),
    "fsdp-hybrid": ({"strategy": "fsdp", "sharding": "hybrid", "nodes": 2, "processesPerNode": 2}, 0.5),
    "zero2": ({"strategy": "deepspeed", "zeroStage": 2, "processesPerNode": 2}, 1),
    "zero3": ({"strategy": "deepspeed", "zeroStage": 3, "nodes": 2}, 0.5),
}
CASES = [(name, "full") for name in STRATEGIES] + [(name, "lora") for name in ("ddp", "fsdp", "zero3")]


@functools.cache
def reference(model, tuning):
    lora = {"r": 4, "lora_alpha": 8, "lora_dropout": 0} if tuning == "lora" else None
    return plain_trl(model, ROWS, 12, lora=lora, eval_rows=EVAL_ROWS, num_train_epochs=2)


@pytest.mark.parametrize(("strategy", "tuning"), CASES)
def test_a_sliced_run_equals_plain_trl(job, strategy, tuning):
    distributed, share = STRATEGIES[strategy]
    tiny.write_rows(job.folder / "train.jsonl", ROWS)
    tiny.write_rows(job.folder / "eval.jsonl", EVAL_ROWS)
    job.run(
        lora=LORA if tuning == "lora" else None,
        dataset={"eval": "eval.jsonl"},
        training={"batchSize": 12, "microBatchSize": 2, "epochs": 2},
        distributed=distributed,
    )

    before, expected = reference(job.model, tuning)
    result = read_result(job.output)
    assert len(result.logged("grad_norm")) == 6
    assert_same_training(result, expected, before)
    for key in ("eval_loss", "entropy", "mean_token_accuracy", "num_tokens"):
        assert result.logged(key) == pytest.approx(expected.logged(key), rel=1e-5), key
    (attempt,) = job.status["attempts"]
    assert attempt["parameterShare"] == pytest.approx(share, abs=0.01)

    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    loader = AutoPeftModelForCausalLM if tuning == "lora" else AutoModelForCausalLM
    loaded = loader.from_pretrained(job.output / "model").state_dict()
    assert all(
        loaded[name.replace(".weight", ".default.weight") if tuning == "lora" else name].equal(tensor)
        for name, tensor in result.weights.items()
    )


@pytest.mark.parametrize("family", ["opt", pytest.param("llama", marks=pytest.mark.exhaustive)])
def test_fsdp_trains_a_head_that_is_not_tied(job, family):
    """OPT's last norm lies where accelerate does not look, so its head is sharded by itself."""
    import transformers

    job.model = tiny.make_model(job.folder / "untied", tie_word_embeddings=False)
    if family == "opt":
        sizes = {"hidden_size": 64, "ffn_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "dropout": 0.0}
        config = transformers.OPTConfig(vocab_size=tiny.VOCABULARY, tie_word_embeddings=False, pad_token_id=0, **sizes)
        transformers.OPTForCausalLM(config).save_pretrained(job.model)
    tiny.write_rows(job.folder / "train.jsonl", ROWS)
    tiny.write_rows(job.folder / "eval.jsonl", EVAL_ROWS)
    job.run(
        dataset={"eval": "eval.jsonl"},
        training={"batchSize": 12, "microBatchSize": 2, "args": {"eval_steps": 1}},
        distributed={"strategy": "fsdp", "processesPerNode": 2},
    )
    before, expected = plain_trl(job.model, ROWS, 12)
    assert_same_training(read_result(job.output), expected, before)


def test_a_conversation_trains_the_assistants_turns_and_the_model_learns_where_a_turn_ends(job):
    # A base model, whose end of text is not the token that ends a turn in its template.
    job.model = shutil.copytree(job.model, job.folder / "base")
    (job.model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("</s>", "<pad>"))
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in ROWS
    ]
    rows = [{"messages": each} for each in turns[:12]]
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"microBatchSize": 3, "args": {"assistant_only_loss": True}})

    before, expected = plain_trl(job.model, rows, 8, assistant_only_loss=True)
    assert_same_training(read_result(job.output), expected, before)
    assert json.loads((job.output / "model/generation_config.json").read_text())["eos_token_id"] == [1, 0]
