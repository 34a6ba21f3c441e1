"""What a first job meets on a GPU: no network, TRL's padding, offload, a resume, another name for the card."""

import json

import pytest

from support import faulty, tiny
from support.methods import LORA
from support.no_network import NoNetwork
from support.reference import assert_close_to_the_cpu, read_result, read_weights

LATE = {"rehearse": False}
UNPADDED = {"pad_to_multiple_of": 1}
# 134 million parameters, so that CUDA's workspaces are lost in them.
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}


def parameters(model):
    return sum(each.numel() for each in read_weights(model).values())


@pytest.mark.parametrize("quantization", [None, "4bit"])
def test_lora_with_the_defaults_trains_and_merges_with_no_network(job, quantization):
    network = NoNetwork(job.folder)
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(8) * 4)
    model = {"dtype": "auto", "quantization": quantization}
    job.run(model=model, lora=LORA, export={"merge": True}, env=network.env())
    first, *_, last = read_result(job.output).logged("loss")
    assert (network.hosts, last < first) == (set(), True)
    assert parameters(job.output / "model") == parameters(job.model)


def test_the_budget_counts_the_padding_of_this_card(job, record_property):
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([faulty.TRIGGER_LENGTH] * 7 + [130]))
    model = faulty.faulty_model(job.model, job.folder / "noting", "print('fed', args[0].numel())")
    job.run(model=faulty.remote(model), training={"tokenBudget": 400, "args": {"padding_free": False}}, recovery=LATE)
    fed = [int(line.split()[1]) for line in job.logs.splitlines() if line.startswith("fed ")]
    record_property("tokens in each slice", fed)
    assert max(fed) <= 400
    assert read_result(job.output).logged("padded_tokens") == [sum(fed)]


@pytest.mark.needs_cuda
def test_a_card_under_another_name_is_used(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(8))
    job.run(resources={"limits": {"nvidia.com/gpu": 0, "nvidia.com/gpu.shared": 1}})
    assert "CUDA" in json.loads((job.output / "facts/attempt-1.json").read_text())["device"]


@pytest.mark.needs_cuda
def test_a_card_that_torch_cannot_see_is_not_replaced_by_the_cpu(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(8))
    job.run(expect=2, env=[{"name": "CUDA_VISIBLE_DEVICES", "value": ""}])
    print(job.status["message"])
    assert "finds no GPU" in job.status["message"]
    assert "needs an NVIDIA GPU with driver" in job.status["message"]


@pytest.mark.parametrize(
    "distributed",
    [{"strategy": "fsdp"}, {"strategy": "deepspeed", "zeroStage": 2}, {"strategy": "deepspeed", "zeroStage": 3}],
    ids=["fsdp", "zero2", "zero3"],
)
def test_offload_that_is_asked_for_moves_the_state_to_the_host(job, distributed, record_property):
    job.model = tiny.make_model(job.folder / "large", **LARGE if job.gpu else {})
    rows = tiny.token_rows([16] * 12)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"batchSize": 4}, distributed=distributed | {"offload": True})
    assert_close_to_the_cpu(job, rows, 4)
    if job.gpu:
        last, count = job.steps[-1], parameters(job.model)
        record_property("device bytes a parameter", last.floor / count)
        record_property("host bytes a parameter", last.resident / count)
        assert last.floor < 8 * count  # with the optimizer's state it would be 12


@pytest.mark.needs_cuda
def test_a_row_that_does_not_fit_beside_the_state_is_offloaded_and_not_cut(job):
    # Weights and state take 1.5 GiB, and the row's activations 1.2 GiB. Either fits the cap alone.
    job.model = tiny.make_model(job.folder / "large", **LARGE)
    rows = tiny.token_rows([16, 1400])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(
        training={"batchSize": 1, "args": {"activation_checkpointing": False}},
        distributed={"strategy": "fsdp"},
        deviceMemoryLimit="2400Mi",
        recovery={"remedies": ["offload", "truncate"]},
    )
    assert "in a slice of 1 x" in job.status["attempts"][0]["message"]
    assert ([remedy for _, remedy in job.relaunches], job.status["truncatedTokens"]) == (["offload"], 0)
    assert_close_to_the_cpu(job, rows, 1)


NOTE_PEAK_OF_RESUME = """
def noting(optimizer, state_dict, load=torch.optim.Optimizer.load_state_dict):
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    load(optimizer, state_dict)
    print("peak of the resume:", torch.cuda.is_available() and torch.cuda.max_memory_allocated())

torch.optim.Optimizer.load_state_dict = noting
"""


def test_fsdp_resumes_in_less_memory_than_it_trains_in(job, record_property):
    job.model = tiny.make_model(job.folder / "large", **LARGE if job.gpu else {})
    rows = tiny.token_rows([16, 16, faulty.TRIGGER_LENGTH, 16])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    tiny.write_rows(job.folder / "eval.jsonl", rows[:1])
    kill = "FIRST and os.kill(os.getpid(), signal.SIGKILL)"
    job.run(
        model=faulty.remote(faulty.faulty_model(job.model, job.folder / "killed", kill, NOTE_PEAK_OF_RESUME)),
        dataset={"eval": "eval.jsonl"},
        training={"batchSize": 1, "saveSteps": 1, "args": UNPADDED | {"eval_steps": 1}},
        distributed={"strategy": "fsdp"},
        recovery=LATE,
    )
    assert job.status["attempts"][1]["resumedFromStep"] == 2
    assert_close_to_the_cpu(job, rows, 1)
    peak = job.logs.rpartition("peak of the resume:")[2].split()[0]
    if job.gpu:
        record_property("bytes a parameter", int(peak) / parameters(job.model))
        assert int(peak) < 16 * parameters(job.model)
