"""What `validate` and `plan` make of a GRPO job, and how answers are drawn."""

import csv
import datetime
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import trl

from support import tiny
from support.grpo import make_reward_model, prompts
from support.jobs import manifest
from tuneguard.api.base import BadInput
from tuneguard.api.spec import GRPO_DEFAULTS
from tuneguard.api.validation import parse_job
from tuneguard.local.inputs import Inputs
from tuneguard.storage.output import OutputFolder
from tuneguard_trainer.engine.slicing.costs import GenerationCost
from tuneguard_trainer.engine.slicing.generation import GenerationLimits, plan_generation
from tuneguard_trainer.plan.planner import make_plan
from tuneguard_trainer.rollout.draws import Draws
from tuneguard_trainer.worker.origin import reward_digests

pytestmark = pytest.mark.usefixtures("unpatched_trl")

NOTING = """
import json, pathlib
def score(completions, trainer_state, log_metric, log_extra, **given):
    with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
        print(json.dumps(given | {"completions": completions}), file=file)
    return [0] * len(completions)
"""


@pytest.fixture
def grpo(check, tmp_path):
    def surveyed(code=NOTING, rows=None, args=None, rewards=("rewards.py:score",), **spec):
        (tmp_path / "rewards.py").write_text(code)
        return check(rows or prompts(2), args, method="grpo", rewards=list(rewards), **spec)

    surveyed.calls = lambda: list(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))
    return surveyed


def returning(value):
    return (
        f"import math, numpy, torch\n\ndef score(completions, **_):\n    count = len(completions)\n    return {value}\n"
    )


def test_the_defaults_that_the_controller_counts_with_are_trls():
    assert {name: getattr(trl.GRPOConfig, name) for name in GRPO_DEFAULTS} == GRPO_DEFAULTS


def test_a_function_is_called_once_with_a_group_and_with_the_columns_of_all_rows(grpo):
    rows = [{"question": "why", "topic": "red", "Answer": [1, 2]}, {"question": "and", "only_here": True}]
    found = grpo(rows=rows, args={"num_generations": 2}, dataset={"columns": {"prompt": "question"}})
    (call,) = grpo.calls()
    assert (call["prompts"], call["Answer"], call["only_here"]) == (["why"] * 2, [[1, 2]] * 2, [None] * 2)
    assert (call["completions"], found.warnings) == (["The answer is 42."] * 2, [])


def test_a_conversation_is_asked_through_the_template_and_answered_with_a_message(grpo):
    found = grpo(rows=[{"system": "red", "messages": [{"from": "human", "value": "why"}]}])
    (call,) = grpo.calls()
    assert found.example.sequences["prompt"][0].text == "<system>red</s><user>why</s><assistant>"
    assert call["prompts"][0] == [{"role": "system", "content": "red"}, {"role": "user", "content": "why"}]
    assert call["completions"][0] == [{"role": "assistant", "content": "The answer is 42."}]


def test_a_value_that_reaches_a_function_as_text_gets_a_warning(grpo, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "total", "topic"], ["why", 42, "sums"]])
    pq.write_table(pa.table({"prompt": ["why"], "day": [datetime.date(2020, 1, 2)]}), tmp_path / "rows.parquet")
    for name, column, text in (("rows.csv", "total", "42"), ("rows.parquet", "day", "2020-01-02")):
        (warning,) = grpo(dataset={"train": name}).warnings
        assert f"the column {column!r} that reaches the reward functions as text" in warning
        assert grpo.calls()[-1][column][0] == text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            "ends with an answer",
        ),
        ({"prompt": "a", "completions": ["b"]}, "the column 'completions' has the name of an argument"),
        ({"prompt": "a", "image": "cat.png"}, "the model is shown only text"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"question": "a"}, "a row needs a prompt"),
    ],
)
def test_a_row_that_is_no_prompt_is_refused_with_its_line(grpo, row, message):
    with pytest.raises(BadInput, match=f"train.jsonl, line 1: .*{message}"):
        grpo(rows=[row])


@pytest.mark.parametrize(
    "value",
    [
        "[None] * count",
        "numpy.ones(count)",
        "torch.ones(count)",
        "(True for _ in completions)",
        "[torch.ones(1)] * count",
    ],
)
def test_numbers_come_in_any_usual_form(grpo, value):
    assert grpo(returning(value)).warnings == []


@pytest.mark.parametrize(
    ("code", "line", "message"),
    [
        (returning("[int(each) for each in completions]"), 5, "failed: ValueError: invalid literal"),
        (returning("exit(0)"), 5, "failed: SystemExit"),
        (returning("[0] * 10**15"), 5, "failed: MemoryError"),
        (returning("[1.0]"), 3, "returned 1 value for 8 completions"),
        (returning("[math.nan] * count"), 3, "returned nan for the completion 'The answer is 42.'"),
        (returning("[1e39] * count"), 3, "returned 1e+39"),
        (returning("['1'] * count"), 3, "returned '1'"),
        (returning("torch.ones(count, 2)"), 3, "returned [1.0, 1.0]"),
        (returning("0.5"), 3, "returned 0.5, where a list"),
        ("def score(completions, absent, **_): ...", 1, "failed: TypeError: score() missing 1 required"),
        ("import json\ndef score(completions, **_):\n    json.loads('{')", 3, "failed: JSONDecodeError"),
        ("\nasync def score(**_):\n    raise KeyError('late')", 3, "failed: KeyError: 'late'"),
        ("\n\ndef score(:", 3, "cannot be imported: SyntaxError"),
        ("\nimport not_installed", 2, "cannot be imported: ModuleNotFoundError"),
    ],
)
def test_a_function_that_goes_wrong_is_named_with_its_file_and_line(grpo, tmp_path, code, line, message):
    with pytest.raises(BadInput, match=re.escape(f"rewards.py:score ({tmp_path}/rewards.py, line {line}) {message}")):
        grpo(code)


def test_a_package_that_only_the_jobs_own_image_may_have_is_a_warning(grpo):
    (warning,) = grpo("import not_installed", image="mine").warnings
    assert warning.endswith("No module named 'not_installed'. The job's image must have that.")


def test_a_function_can_come_from_a_module_or_use_the_file_beside_it(grpo, tmp_path):
    (tmp_path / "beside_rewards.py").write_text(NOTING)
    grpo(
        "from beside_rewards import score",
        prompts(1, chat=True),
        rewards=["rewards.py:score", "trl.rewards:think_format_reward"],
    )
    assert len(grpo.calls()) == 1
    job = parse_job(manifest(method="grpo", rewards=["rewards.py:score", "model"]))
    read = Inputs(job, tmp_path, OutputFolder(tmp_path / "out")).files()["rewards"]  # which `submit` copies
    assert {"rewards.py", "beside_rewards.py", "model/config.json"} <= read.keys()

    (tmp_path / "json.py").write_text("")
    with pytest.raises(BadInput, match=r"json\.py has the name of a module that is in use"):
        grpo("import json")


def test_a_change_anywhere_in_a_reward_changes_its_digest(tmp_path):
    judge = make_reward_model(tmp_path / "judge", tiny.make_model(tmp_path / "wide", vocab_size=8192))
    (tmp_path / "rewards.py").write_text("def score(**_):\n    from lib.first import helping")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/first.py").write_text("from . import helping")
    (tmp_path / "lib/helping.py").write_text("")
    spec = parse_job(manifest(method="grpo", rewards=["rewards.py:score", "judge"])).spec
    before, weights = reward_digests(spec, tmp_path, None), judge / "model.safetensors"
    (tmp_path / "lib/helping.py").write_text("more = 1")
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    assert [before[name] != digest for name, digest in reward_digests(spec, tmp_path, None).items()] == [True, True]


def test_what_the_model_is_not_shown_and_dropout_that_is_off_are_told(grpo):
    shown, dropout = grpo(rows=[{"prompt": "why", "input": "red"}], lora={"dropout": 0.2}).warnings
    assert "the column 'input', which the reward functions get and the model is not shown" in shown
    assert dropout.startswith("lora.dropout has no effect")
    with pytest.raises(BadInput, match=r"dataset\.columns\.completion does not apply to grpo"):
        grpo(dataset={"columns": {"completion": "target"}})
    with pytest.raises(BadInput, match="cast_lm_head_to_fp32: TRL cannot do that with lora"):
        grpo(args={"cast_lm_head_to_fp32": True}, lora={})


def test_a_rope_that_would_change_with_the_slices_is_refused(grpo, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    tiny.make_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=64)
    assert grpo().max_length == 64
    with pytest.raises(BadInput, match=r"would depend on the slices\. Set training\.maxLength to 64"):
        grpo(training={"maxLength": 100})


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (["rewards.py:scores"], "has no such function.*score"),
        (["absent.py:score"], "there is no Python file"),
        (["rewards.py"], "Name its function"),
        (["model"], "rewards: model is no reward model"),
        (["./absent"], "rewards: ./absent: there is no folder"),
        (["rewards.py:score", "./rewards.py:score"], "2 are named score"),
    ],
)
def test_a_reward_that_is_not_there_is_refused(grpo, rewards, message):
    with pytest.raises(BadInput, match=message):
        grpo(rewards=rewards)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"top_entropy_quantile": 0.2}, "top_entropy_quantile cannot be 0.2: it couples the rows"),
        ({"entropy_coef": 0.1, "loss_type": "grpo"}, "entropy_coef needs a loss_type of dapo"),
        ({"num_iterations": 2}, "num_iterations cannot be 2: each step generates"),
        ({"use_vllm": True}, "use_vllm cannot be True"),
        ({"generation_kwargs": {"no_repeat_ngram_size": 2}}, "generation_kwargs cannot have 'no_repeat_ngram_size'"),
        ({"generation_kwargs": {"bad_words_ids": ["cat"]}}, "generation_kwargs: `bad_words_ids` has to be"),
        ({"generation_kwargs": {"sequence_bias": [[[999], 2]]}}, "generation_kwargs: the model has no token 999"),
        ({"cache_implementation": "quantized"}, "cache_implementation cannot be 'quantized'"),
        ({"num_generations": 1}, "num_generations must be a whole number of 2 or more"),
        ({"max_completion_length": "64"}, "max_completion_length must be a whole number"),
        ({"temperature": 0}, "temperature must be a number above 0"),
        ({"reward_weights": [1, 2]}, "reward_weights must be a list with a number for each of rewards, so 1 in all"),
        ({"loss_type": "ppo"}, "loss_type cannot be 'ppo'"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(grpo, args, message):
    with pytest.raises(BadInput, match=f"training.args.{message}"):
        grpo(args=args)


def test_a_routers_loss_must_be_turned_off(grpo, tmp_path):
    config = json.loads((tmp_path / "model/config.json").read_text()) | {"model_type": "mixtral"}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match="router_aux_loss_coef must be 0"):
        grpo()
    assert grpo(args={"router_aux_loss_coef": 0}).steps == 1


def test_an_option_with_nothing_to_act_on_gets_a_warning(grpo):
    found = grpo(args={"epsilon_high": 0.28, "vllm_mode": "server"})
    assert [each.partition(" has no effect")[0] for each in found.warnings] == [
        "training.args.epsilon_high",
        "training.args.vllm_mode",
    ]


def test_max_length_leaves_room_for_the_answer_unless_it_is_set_and_then_says_what_it_cuts(grpo):
    assert grpo(args={"max_completion_length": 4000}).warnings == []
    rows, training = (
        [{"prompt": "why" + " the" * 30 + " cat"}],
        {"maxLength": 20, "args": {"max_completion_length": 16}},
    )
    found = grpo(rows=rows, training=training)
    assert found.example.sequences["prompt"][0].text == "why" + " the" * 8 + " cat"
    assert "answers end after 10 tokens. max_completion_length is 16." in found.warnings[0]
    assert "1 of the 1 prompts keep only their last 10 tokens." in found.warnings[1]


def test_the_plan_counts_the_cache_and_fits_generation_to_the_memory(tmp_path):
    layers, width, length = 16, 256, 1 + 2000
    tiny.make_model(tmp_path / "model", num_hidden_layers=layers, hidden_size=width)
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "a"}] * 8)

    def planned(memory=None, beta=0, **spec):
        training = {"args": {"max_completion_length": 2000, "beta": beta}}
        job = manifest(method="grpo", rewards=["rewards.py:score"], training=training, **spec)
        return make_plan(parse_job(job).spec, tmp_path, tmp_path / "scratch", memory, "gpu")

    roomy, of_a_row = planned(lora={}), 2 * layers * width * length * torch.bfloat16.itemsize
    assert (roomy.generation.rows, roomy.generation.cache_bytes) == (64, pytest.approx(64 * of_a_row, rel=0.01))
    tight = planned(2 * 2**30, lora={})
    assert tight.fits
    assert 0 <= tight.room.usable_bytes - tight.generation.peak_bytes < 2 * of_a_row
    full = planned(beta=0.1)  # in float32, with a reference in bfloat16
    assert full.parts.weights == pytest.approx((4 + 2) * full.parameters, rel=0.01)


def test_a_sharded_model_is_gathered_for_generation_unless_that_costs_half_of_the_rows():
    def cut(room):
        cost = GenerationCost(
            fixed=0, per_row=0, per_prompt_token=1, per_token=1, cached_per_token=1, gathering=100, room=room
        )
        return plan_generation([10] * 9 + [30], 2, GenerationLimits(10, None, cost, may_gather=True))

    assert cut(300) == ([[[9, 1, 3, 5, 7], [0, 2, 4, 6, 8]]], True)
    assert cut(180) == ([[[9, 1], [0, 2]], [[3, 5, 7], [4, 6, 8]]], True)
    assert cut(170) == ([[[9, 1, 3, 5], [0, 2, 4, 6]], [[7], [8]]], False)


def drawn(logits, keys, tokens):
    draws = Draws(keys)
    return torch.stack([draws(None, logits.repeat(len(keys), 1)).argmax(dim=1) for _ in range(tokens)], dim=1)


def test_draws_follow_the_distribution_and_depend_on_each_part_of_their_key_and_on_nothing_else():
    logits = torch.tensor([2.0, -torch.inf, 0, 1, -1, 0.5, -3, 1.5, -torch.inf, -torch.inf, 0.2])
    many = drawn(logits, [(1, 2, row, 0) for row in range(500)], 100)
    expected, counts = logits.softmax(0) * many.numel(), many.flatten().bincount(minlength=len(logits))
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()

    keys = [(1, 2, 3, 0), (9, 2, 3, 0), (1, 9, 3, 0), (1, 2, 9, 0), (1, 2, 3, 9)]
    few = drawn(logits, keys, 100)
    assert few[0].equal(many[3])
    assert len(set(map(tuple, few.tolist()))) == len(keys)
