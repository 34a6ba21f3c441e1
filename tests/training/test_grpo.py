"""GRPO takes the steps that plain TRL takes on the same answers, and draws the same answers however it is cut."""

import subprocess
from pathlib import Path

import peft
import pytest
import transformers

from support import tiny
from support.grpo import GROUP, PEFT, answers_in, grpo_spec, make_reward_model, plain_grpo, prompts
from support.local import TUNEGUARD, LocalJob
from support.methods import LORA, method_rows
from support.reference import assert_same_training, evaluated, read_result
from tuneguard_trainer.builder.recipe import method_named

EXAMPLE = Path(__file__).parents[2] / "examples/grpo/job.yaml"
FSDP, ZERO2, ZERO3 = {"strategy": "fsdp"}, {"strategy": "deepspeed", "zeroStage": 2}, {"strategy": "deepspeed"}
SHARED = ("reward", "reward_std", "frac_reward_zero_std", "entropy", "kl", "num_tokens", "rewards/brief/mean")
SHARED += tuple(f"completions/{name}" for name in ("mean_length", "max_length", "clipped_ratio"))


def cell(name, distributed, lora, always=True, **args):
    return pytest.param(distributed, lora, args, id=name, marks=() if always else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("distributed", "lora", "args"),
    [
        cell("one-process-full", None, False, beta=0.1, entropy_coef=0.01, temperature=0.7),
        cell("one-process-lora", None, True, False, beta=0.1, loss_type="bnpo", padding_free=False),
        cell("ddp-lora", {}, True, beta=0.1, loss_type="grpo", mask_truncated_completions=True),
        cell("ddp-full", {}, False, False, loss_type="cispo", scale_rewards="batch"),
        cell("fsdp-lora", FSDP, True, beta=0.1, loss_type="dr_grpo", scale_rewards=False),
        cell("fsdp-full", FSDP, False, False, beta=0.1, loss_type="sapo", ds3_gather_for_generation=False),
        cell("zero3-full", ZERO3, False, beta=0.1, multi_objective_aggregation="normalize_then_sum"),
        cell("zero3-lora", ZERO3, True, False, beta=0.1, loss_type="vespo", ds3_gather_for_generation=False),
        cell("zero2-full", ZERO2, False, False, loss_type="luspo", importance_sampling_level="sequence"),
    ],
)
def test_a_sliced_run_equals_plain_trl_on_the_same_answers(job, distributed, lora, args):
    rows, judge = prompts(9, chat=True), make_reward_model(job.folder / "judge", job.model)
    args |= {"reward_weights": [1, 0.5, 2]}
    tiny.write_rows(job.folder / "eval.jsonl", prompts(4, chat=True, first=50))
    spec = grpo_spec(
        job.folder,
        rows,
        args,
        rewards=["rewards.py:recorded", "rewards.py:brief", "judge"],
        lora=LORA if lora else None,
        dataset={"eval": "eval.jsonl"},
        training={"tokenBudget": 150},
        distributed={} if distributed is None else distributed | {"processesPerNode": 2},
    )
    job.run(**spec)

    plain_args = {name: value for name, value in args.items() if name != "padding_free"}
    before, expected = plain_grpo(
        job.model, job.folder, rows, ("near", "brief"), [judge], plain_args, PEFT if lora else None
    )
    result = read_result(job.output)
    assert_same_training(result, expected, before, loss_terms=1)
    for key in (*SHARED, "rewards/judge/mean"):
        assert result.logged(key) == pytest.approx(expected.logged(key), rel=1e-4, abs=1e-6), key
    assert any(0 < share < 1 for share in result.logged("completions/clipped_ratio"))
    assert evaluated(job.output) >= {"loss", *method_named("grpo").metrics}
    assert not job.status.get("warnings")


def test_an_adapter_is_trained_further_against_itself_and_a_reward_adapter_that_a_job_exported(job, tmp_path_factory):
    judging = LocalJob(tmp_path_factory.mktemp("judge"), job.model)
    tiny.write_rows(judging.folder / "train.jsonl", method_rows("reward", range(3, 7)))
    judging.run(method="reward", lora=LORA)
    merged = peft.AutoPeftModelForSequenceClassification.from_pretrained(judging.output / "model", num_labels=1)
    merged.merge_and_unload().save_pretrained(judge := job.folder / "merged")
    tiny.make_tokenizer().save_pretrained(judge)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **PEFT)
    start = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(job.model), config)
    start.save_pretrained(job.folder / "start")

    rows, args = prompts(6), {"beta": 0.5, "log_completions": True, "num_completions_to_print": 1}
    rewards = ["rewards.py:recorded", str(judging.output / "model")]
    job.run(**grpo_spec(job.folder, rows, args, rewards=rewards, model={"name": "start"}, lora=LORA))

    before, expected = plain_grpo(start, job.folder, rows, models=[judge], args={"beta": 0.5})
    result = read_result(job.output)
    assert_same_training(result, expected, before, loss_terms=1)
    assert result.logged("kl")[0] < 1e-9 < result.logged("kl")[1]
    assert job.logs.count("Advantage") == 2


def test_a_reward_that_favours_no_answer_is_told_and_the_best_step_is_that_of_the_highest_reward(job):
    training = {"maxSteps": 4, "keepBest": True, "args": {"eval_steps": 1, "num_generations_eval": 1}}
    spec = grpo_spec(job.folder, prompts(6), training=training, dataset={"eval": "train.jsonl"})
    (job.folder / "rewards.py").write_text(
        "def recorded(completions, trainer_state, log_metric, **_):\n"
        "    log_metric('asked', len(completions))\n"
        "    log_metric('entropy', -1)\n"
        "    step = trainer_state.global_step\n"
        "    return [None if step == 4 else -abs(step - 2)] * len(completions)"
    )
    job.run(**spec)

    result = read_result(job.output)
    assert (job.status["exportedStep"], result.logged("eval_reward")) == (2, [-1, 0, -1])
    assert (result.logged("rewards/entropy"), min(result.logged("entropy")) > 5) == ([-1] * 4, True)
    assert (result.logged("asked"), result.logged("eval_asked")) == ([3 * GROUP] * 4, [3] * 4)
    idle = next(each for each in job.status["conditions"] if each["type"] == "LossAtZero")
    assert idle["message"].startswith("Since step 1, no answer that is trained on has scored better")


@pytest.mark.parametrize(
    "kind", ["gpt2", "rwkv", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("mamba", "mistral"))]
)
def test_the_answers_depend_neither_on_padding_nor_on_dropout_nor_on_the_models_generation_config(tmp_path, kind):
    sizes = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": 1}
    sizes |= {
        "gpt2": {"n_head": 2},
        "mistral": {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 5, "intermediate_size": 32},
    }.get(kind, {})
    found = []
    for name, budget, inherited in (("whole", None, {}), ("cut", 30, {"max_time": 1e-4, "no_repeat_ngram_size": 1})):
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
        for weight in model.parameters() if kind == "rwkv" else ():  # it starts with layers that add nothing
            weight.data.normal_(std=0.3)
        model.generation_config.update(**inherited)
        model.save_pretrained(tmp_path / name / "model")
        tiny.make_tokenizer().save_pretrained(tmp_path / name / "model")
        job = LocalJob(tmp_path / name, tmp_path / name / "model")
        job.run(**grpo_spec(job.folder, prompts(6), training={"tokenBudget": budget}))
        found.append((answers_in(job.folder), read_result(job.output).logged("grad_norm")))
    (whole, norms), (cut, cut_norms) = found
    assert (cut, cut_norms) == (whole, pytest.approx(norms, rel=1e-4))
    assert any("does not ignore padding" in each for each in job.status.get("warnings", [])) == (kind == "rwkv")


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_example_learns(job):
    job.finish(
        subprocess.Popen(
            [TUNEGUARD, "run", EXAMPLE, "--output", job.output, "--set", "training.maxSteps=8"],
            env={name: value for name, value in job.environment.items() if name != "OMP_NUM_THREADS"},
            stdout=subprocess.PIPE,
            text=True,
        )
    )
    before, after = read_result(job.output).logged("eval_reward")
    assert after > before + 0.15
