"""A job goes on from its checkpoint on other ranks and under another strategy, and ends as if it had stayed."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support import faulty, tiny
from support.evidence import cuda_oom
from support.methods import LORA, method_rows, plain_run
from support.reference import assert_same_training, plain_trl, read_result

LONG = faulty.TRIGGER_LENGTH
HYBRID = {"strategy": "fsdp", "sharding": "hybrid", "nodes": 2, "processesPerNode": 2}
EACH_STEP = {"saveSteps": 1}


def ddp(ranks):
    return {"processesPerNode": ranks}


def fsdp(ranks, **more):
    return {"strategy": "fsdp", "processesPerNode": ranks} | more


def zero(stage, ranks, **more):
    return {"strategy": "deepspeed", "zeroStage": stage, "processesPerNode": ranks} | more


def short_winded(job, **more):
    return faulty.remote(faulty.short_winded_model(job.model, job.folder / "short-winded"), **more)


def last_checkpoint(job):
    return job.output / f"checkpoints/attempt-{job.status['attempt']}/checkpoint-{job.status['step']}"


def assert_same_weights(one, other):
    one, other = one.state_dict(), other.state_dict()
    assert one.keys() == other.keys()
    assert all(tensor.equal(other[name]) for name, tensor in one.items())


@pytest.mark.parametrize(
    "legs",
    [
        pytest.param([ddp(1), fsdp(3), zero(2, 2), zero(3, 3), ddp(2)], id="all-strategies"),
        pytest.param(
            [ddp(1), HYBRID, zero(3, 2, offload=True), fsdp(2, offload=True), zero(2, 3, offload=True), ddp(1)],
            id="hybrid-and-offload",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_full_fine_tune_keeps_its_first_batch_size_and_its_result(job, legs):
    rows = tiny.token_rows([LONG + number % 7 for number in range(2 * 8 * len(legs) - 3)])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    args = {"weight_decay": 0.1, "warmup_steps": 3, "lr_scheduler_type": "cosine"}
    job.run_in_legs(legs, model=short_winded(job), training=EACH_STEP | {"args": args})

    assert (job.status["batchSize"], job.status["stepsLost"]) == (8, 0)
    before, expected = plain_trl(job.model, rows, 8, **args)
    assert_same_training(read_result(job.output), expected, before)
    saved, exported = map(AutoModelForCausalLM.from_pretrained, (last_checkpoint(job), job.output / "model"))
    assert_same_weights(saved, exported)


def test_an_adapter_keeps_its_reference_and_its_result(job):
    legs = [fsdp(2), zero(3, 2), ddp(1)]
    rows = method_rows("dpo", [LONG] * 2 * 3 * len(legs))
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run_in_legs(legs, method="dpo", lora=LORA, model=short_winded(job), training=EACH_STEP | {"batchSize": 3})

    before, expected = plain_run("dpo", job.model, rows, 3, lora=True)
    assert_same_training(read_result(job.output), expected, before)
    folders = last_checkpoint(job), job.output / "model"
    loaded = (PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(job.model), each) for each in folders)
    assert_same_weights(*loaded)


def test_the_loss_scale_of_float16_goes_along(job):
    legs = [ddp(1), zero(2, 1), ddp(1)]
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([LONG] * 2 * 8 * len(legs)))
    job.run_in_legs(legs, model=short_winded(job, dtype="float16"), training=EACH_STEP | {"keepCheckpoints": 9})
    files = sorted(job.output.glob("checkpoints/*/*/state/schedule.pt"))
    assert [torch.load(each)["loss_scale"]["good_steps"] for each in files] == [1, 2, 3, 4, 5, 6]


def test_an_optimizer_that_does_not_fit_on_each_rank_is_sharded(job):
    # 64 MiB of weights. DDP adds as much for gradients and for its buckets, and twice as much for Adam.
    job.model = tiny.make_model(job.folder / "large", hidden_size=256, intermediate_size=1024, num_hidden_layers=16)
    rows = tiny.token_rows([8] * 8)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"batchSize": 4}, distributed=ddp(2), deviceMemoryLimit="220Mi")

    assert job.relaunches == [("host_oom", "shard")]
    assert "with the model sharded over all 2 ranks by FSDP" in job.printed
    assert [(it["topology"]["strategy"], it["parameterShare"]) for it in job.status["attempts"]] == [
        ("ddp", 1),
        ("fsdp", 0.5),
    ]
    before, expected = plain_trl(job.model, rows, 4)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize(
    ("distributed", "shares"),
    [
        pytest.param(zero(2, 2), [1, 0.5], id="zero2"),
        pytest.param(HYBRID, [0.5, 0.25], id="hybrid", marks=pytest.mark.exhaustive),
    ],
)
def test_a_row_that_does_not_fit_halfway_is_not_cut_while_the_ranks_can_shard_more(job, distributed, shares):
    rows = tiny.token_rows([8] * 8 + [LONG] + [8] * 7)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    fault = f"if 'shard' not in ATTEMPT['settings']: raise torch.OutOfMemoryError({cuda_oom()!r})"
    job.run(
        model=faulty.remote(faulty.faulty_model(job.model, job.folder / "tight", fault)),
        training=EACH_STEP | {"batchSize": 4},
        distributed=distributed,
        recovery={"remedies": ["shard", "truncate"], "minLength": 20, "rehearse": False},
    )
    assert (job.relaunches, job.status["attempts"][1]["resumedFromStep"]) == ([("gpu_oom_capacity", "shard")], 2)
    assert [each["parameterShare"] for each in job.status["attempts"]] == shares
    before, expected = plain_trl(job.model, rows, 4)
    assert_same_training(read_result(job.output), expected, before)
