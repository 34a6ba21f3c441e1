"""The jobs in examples/cases, at a size that a CPU can run. Their models raise the CUDA errors that were reported."""

import random

import peft
import pytest

from support import faulty, tiny
from support.evidence import cuda_oom
from support.faulty import remote
from support.methods import LORA, method_rows, plain_run
from support.reference import assert_same_training, plain_trl, read_result

LATE = {"rehearse": False}


def test_kto_with_lora_is_cured_of_fragmentation_and_keeps_its_reference(job):
    model = faulty.fragmenting_model(job.model, job.folder / "fragmenting")
    rows = method_rows("kto", [5, 9, 4, 12, 8, 6, 7, 3, 120, 5])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(method="kto", model=remote(model), lora=LORA, training={"batchSize": 4, "saveSteps": 1}, recovery=LATE)

    first, second = job.status["attempts"]
    assert (first["cause"], first["remedy"], second["resumedFromStep"]) == (
        "gpu_oom_fragmentation",
        "expandableSegments",
        2,
    )
    assert [job.logs.count(f"{verb} the reference's") for verb in ("Computing", "Reusing")] == [1, 1]
    before, expected = plain_run("kto", job.model, rows, 4, lora=True)
    assert_same_training(read_result(job.output), expected, before)


def test_dpo_holds_one_model_and_works_its_reference_out_again_after_a_truncation(job):
    loads = job.folder / "loads"
    model = faulty.faulty_model(
        job.model,
        job.folder / "faulty",
        f"if torch.is_grad_enabled() and args[0].shape[1] > 130: raise torch.OutOfMemoryError({cuda_oom()!r})",
        on_load=f"open({str(loads)!r}, 'a').write('.')",
    )
    rows = method_rows("dpo", [5, 9, 4, 12])
    rows[2]["chosen"] += " " + tiny.sentence(random.Random(0), 150)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(
        method="dpo",
        model=remote(model),
        training={"batchSize": 1, "saveSteps": 1},
        distributed={"strategy": "fsdp"},  # here TRL would load a second model even to precompute
        recovery=LATE | {"remedies": ["truncate"], "minLength": 90},
    )

    first, second = job.status["attempts"]
    assert (first["remedy"], second["settings"]["maxLength"], second["resumedFromStep"]) == ("truncate", 90, 2)
    # One model for each attempt, and one to check the export.
    assert (loads.read_text(), job.logs.count("Computing the reference's")) == ("...", 2)
    # Only the starting weights, on the cut rows, give what plain DPO gives at that length.
    before, expected = plain_run("dpo", job.model, rows, 1, max_length=90)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_dpo_starts_from_an_sft_adapter_which_is_its_reference_too(job, lora):
    def start():
        return peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "sft", is_trainable=True)

    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(job.model), config).save_pretrained(job.folder / "sft")
    rows = method_rows("dpo", [5, 9, 4, 12, 8, 6])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(method="dpo", model={"name": "sft"}, lora={} if lora else None, training={"batchSize": 2})

    if not lora:
        start().merge_and_unload().save_pretrained(job.folder / "merged")
        tiny.make_tokenizer().save_pretrained(job.folder / "merged")
    before, expected = plain_run("dpo", start() if lora else job.folder / "merged", rows, 2)
    assert_same_training(read_result(job.output), expected, before)


def test_a_long_row_is_cut_to_length_and_one_rank_of_a_hybrid_mesh_recovers(job):
    model = faulty.fragmenting_model(job.model, job.folder / "fragmenting")
    rows = [{"prompt": each["prompt"], "completion": each["completion"][:60]} for each in tiny.prompt_rows(12)]
    rows[10]["completion"] = " " + tiny.sentence(random.Random(0), 5000)
    tiny.write_rows(job.folder / "train.jsonl", [{"input": row["prompt"], "output": row["completion"]} for row in rows])
    job.run(
        model=remote(model),
        lora=LORA,
        dataset={"columns": {"prompt": "input", "completion": "output"}},
        training={"batchSize": 4, "maxLength": 128, "saveSteps": 2},
        distributed={"strategy": "fsdp", "sharding": "hybrid", "nodes": 2, "processesPerNode": 2},
        recovery=LATE,
    )

    first, second = job.status["attempts"]
    assert "at step 3 on rank 0 in a slice of 1 x 128 tokens" in first["message"]
    assert (first["remedy"], second["resumedFromStep"], second["parameterShare"]) == ("expandableSegments", 2, 0.5)
    assert job.status["truncatedTokens"] > 4800
    before, expected = plain_trl(job.model, rows, 4, lora={"r": 4, "lora_alpha": 8}, max_length=128)
    assert_same_training(read_result(job.output), expected, before)
