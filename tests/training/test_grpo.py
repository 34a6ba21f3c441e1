"""GRPO takes the steps that plain TRL takes on the same answers, and draws the same answers however it is cut."""


import pytest
import transformers

from support import tiny
from support.grpo import grpo_spec, plain_grpo, prompts
from support.methods import LORA
from support.reference import assert_same_training, evaluated, read_result
from tuneguard_trainer.builder.recipe import method_named

PEFT = {"r": LORA["r"], "lora_alpha": LORA["alpha"], "lora_dropout": 0}
FSDP, ZERO2, ZERO3 = {"strategy": "fsdp"}, {"strategy": "deepspeed", "zeroStage": 2}, {"strategy": "deepspeed"}
SHARED = ("reward", "reward_std", "frac_reward_zero_std", "entropy", "kl", "num_tokens", "rewards/brief/mean")
SHARED += tuple(f"completions/{name}" for name in ("mean_length", "max_length", "clipped_ratio"))


def cell(name, distributed, lora, always=True, **args):
    return pytest.param(distributed, lora, args, id=name, marks=() if always else pytest.mark.exhaustive)


def make_reward_model(folder, source):
    transformers.set_seed(1)
    transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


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
