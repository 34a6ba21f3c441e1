"""GRPO on a GPU: the same steps as plain TRL, CUDA's own OOM in generation, and the plan of the key-value cache."""

import json
import subprocess

import pytest

from support import tiny
from support.grpo import PEFT, answers_in, grpo_spec, make_reward_model, plain_grpo, prompts, troubled
from support.local import TUNEGUARD, LocalJob
from support.methods import LORA
from support.reference import distance, read_result, read_weights


@pytest.mark.parametrize(("strategy", "lora"), [("ddp", True), ("fsdp", False), ("deepspeed", False)])
def test_the_steps_equal_plain_trls_on_the_cpu(job, strategy, lora, record_property):
    rows, judge = prompts(9, chat=True), make_reward_model(job.folder / "judge", job.model)
    spec = {"rewards": ["rewards.py:recorded", "judge"], "distributed": {"strategy": strategy}}
    job.run(**grpo_spec(job.folder, rows, {"beta": 0.1}, lora=LORA if lora else None, **spec))

    before, expected = plain_grpo(job.model, job.folder, rows, ["near"], [judge], {"beta": 0.1}, PEFT if lora else None)
    result = read_result(job.output)
    record_property("distance", apart := distance(result.weights, expected.weights, before))
    assert apart < 1e-3
    assert result.logged("grad_norm") == pytest.approx(expected.logged("grad_norm"), rel=1e-4)


def test_after_running_out_in_generation_the_answers_are_the_same(job, tmp_path_factory, record_property):
    alone = LocalJob(tmp_path_factory.mktemp("alone"), job.model, job.gpu)
    alone.run(**grpo_spec(alone.folder, prompts(6)))
    hog = "if decoding: torch.empty(rows * 2**27, dtype=torch.uint8, device=given['input_ids'].device)"
    spec = {"model": troubled(job, hog), "deviceMemoryLimit": "1Gi", "recovery": {"rehearse": False}}
    job.run(**grpo_spec(job.folder, prompts(6), **spec))

    record_property("message", message := job.recoveries[0]["message"])
    assert "at step 1 in a generation slice" in message
    assert answers_in(job.folder) == answers_in(alone.folder)
    assert distance(read_result(job.output).weights, read_result(alone.output).weights, read_weights(job.model)) < 1e-3


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_the_plan_of_generation_is_within_15_percent_of_the_peak(job, lora, record_property):
    """The update is so narrow that generation needs the most."""
    width, answer, dtype = (1024, 512, "bfloat16") if job.gpu else (256, 48, "float32")
    job.model = tiny.make_model(job.folder / "deep", hidden_size=width, num_hidden_layers=12)
    args = {"num_generations": 32, "max_completion_length": answer, "generation_kwargs": {"min_new_tokens": answer}}
    spec = {
        "model": {"dtype": dtype},
        "training": {"microBatchSize": 2, "maxSteps": 2},
        "deviceMemoryLimit": "8Gi",
    }
    job.run(**grpo_spec(job.folder, prompts(3), args, lora=lora, **spec))

    command = [TUNEGUARD, "plan", job.folder / "job.yaml", "--json"]
    plan, step = json.loads(subprocess.check_output(command, env=job.environment)), job.steps[-1]
    planned = plan["parts"]["cache"] + plan["parts"]["activations"]
    record_property("planned bytes", planned)
    record_property("measured bytes", step.peak - step.floor)
    assert (plan["peakIn"], job.recoveries) == ("generation", [])
    assert planned == pytest.approx(step.peak - step.floor, rel=0.15)
