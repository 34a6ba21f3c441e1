"""A GRPO job that runs out of memory, is killed, stopped or moved ends as one that was left alone."""

import json

import pytest

from support import tiny
from support.folders import report
from support.grpo import GROUP, REWARDS, answers_in, grpo_spec, prompts, troubled
from support.local import LocalJob
from support.reference import assert_same_training, read_result, read_weights

ROWS = prompts(15)
LATE = {"rehearse": False}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny_model):
    job = LocalJob(tmp_path_factory.mktemp("alone"), tiny_model)
    return job.run(**grpo_spec(job.folder, ROWS, {"beta": 0.1, "repetition_penalty": 1.3, "top_p": 0.9}))


def as_alone(job, **spec):
    return grpo_spec(job.folder, ROWS, {"beta": 0.1, "repetition_penalty": 1.3, "top_p": 0.9}, **spec)


def assert_ends_as(job, alone):
    assert answers_in(job.folder) == answers_in(alone.folder)
    assert len(answers_in(job.folder)) == len(ROWS)
    assert_same_training(read_result(job.output), read_result(alone.output), read_weights(job.model), loss_terms=1)
    assert {each["type"]: each["status"] for each in job.status["conditions"]}["ResultChanged"] == "False"


def test_a_small_budget_an_oom_in_each_stage_and_a_kill_leave_the_weights_as_they_would_be(job, alone):
    model = troubled(
        job,
        "if step == 2 and decoding and rows > 2: refuse()",
        "if step == 3 and stage == 'scoring' and length > 50: refuse()",
        "if step == 3 and stage is None and length > 60: refuse()",
        "if step == 4 and decoding and FIRST: kill()",
    )
    job.run(**as_alone(job, model=model, training={"tokenBudget": 120}))

    assert_ends_as(job, alone)
    assert (job.relaunches, job.status["stepsLost"]) == ([("unknown", None)], 0)
    told = [each["message"] for each in job.recoveries]
    for step, piece in ((2, "a generation slice"), (3, "a scoring slice"), (3, "a slice")):
        assert any(f"Out of memory at step {step} in {piece} of" in each for each in told), told
    settings = job.status["attempts"][-1]["settings"]
    assert max(settings[f"{name}Budget"] for name in ("generation", "scoring", "token")) < 120
    calls = [json.loads(line)[0] for path in job.folder.glob("answers-*") for line in path.read_text().splitlines()]
    assert calls.count(2) == 1  # the OOMs after it did not call the function again


@pytest.mark.parametrize(
    "distributed",
    [
        pytest.param({"strategy": "fsdp"}, id="fsdp"),
        pytest.param({"strategy": "deepspeed"}, id="zero3", marks=pytest.mark.exhaustive),
        pytest.param({}, id="ddp", marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_that_run_out_in_generation_and_are_then_stopped_in_it_end_as_one_process(job, alone, distributed):
    stop = "os.kill(os.getpid(), signal.SIGTERM)"
    model = troubled(
        job,
        "if step == 2 and decoding and rows > 3: refuse()",
        f"if step == 4 and decoding and ATTEMPT['number'] == 2: {stop}",
    )
    job.run(**as_alone(job, model=model, distributed=distributed | {"processesPerNode": 2}))

    assert job.relaunches == [("host_oom", "reduceBatch"), ("preempted", None)]
    assert [each["resumedFromStep"] for each in job.status["attempts"]] == [0, 1, 3]
    assert_ends_as(job, alone)


def test_ranks_that_are_told_to_stop_do_not_finish_a_long_generation_first(job):
    model = troubled(
        job,
        "if FIRST and step == 2 and decoding and length == 30: os.kill(os.getpid(), signal.SIGTERM)",
        "if FIRST and step == 2 and decoding and length > 60: kill()",
    )
    args = {"max_completion_length": 80, "generation_kwargs": {"min_new_tokens": 80}}
    job.run(**grpo_spec(job.folder, ROWS[:6], args, model=model, distributed={"processesPerNode": 2}))

    assert (job.relaunches, job.status["attempts"][1]["resumedFromStep"]) == ([("preempted", None)], 1)


def test_a_function_that_fails_ends_the_job_at_its_line_and_the_job_goes_on_once_it_is_mended(job, alone):
    spec = as_alone(job)
    failing = REWARDS.replace("    return near(", "    1 / (trainer_state.global_step - 2)\n    return near(")
    (job.folder / "rewards.py").write_text(failing)
    job.run(expect=2, **spec)

    line = failing.splitlines().index("    1 / (trainer_state.global_step - 2)") + 1
    assert (job.status["lastCause"], job.status["attempts"][0]["committedStep"]) == ("user_error", 2)
    told = f"At step 3, rewards: rewards.py:recorded ({job.folder}/rewards.py, line {line}) failed: ZeroDivisionError"
    assert job.status["message"].startswith(told)

    (job.folder / "rewards.py").write_text(REWARDS)
    job.run(**spec)
    assert_ends_as(job, alone)
    assert "The reward recorded has changed, and scores the steps after 2 in its new form." in job.status["warnings"]


def test_the_rehearsal_finds_what_only_the_longest_answer_needs_and_shortening_that_is_a_change(job):
    """No real answer comes near the limit."""
    model = troubled(job, "if stage == 'generation' and length > 150: refuse()")
    args = {"max_completion_length": 200, "generation_kwargs": {"sequence_bias": [[[1], 6.0]]}}
    job.run(**grpo_spec(job.folder, ROWS[:3], args, model=model, recovery={"minLength": 50}))

    assert all("in the rehearsal of step 1 in a generation slice" in each["message"] for each in job.recoveries)
    assert job.relaunches == [("host_oom", "truncate")]
    changed = next(each for each in job.status["conditions"] if each["type"] == "ResultChanged")
    assert (changed["status"], "the longest answer may be shorter" in changed["message"]) == ("True", True)
    assert any("max_completion_length is 200" in each for each in job.status["warnings"])
    assert [len(group) for group in answers_in(job.folder).values()] == [GROUP] * 3


def test_answers_that_grow_until_memory_runs_out_are_no_leak_and_are_shown(job):
    """The limit is real. What each cached token costs is hidden from the plan, so the slices start too large."""
    model = troubled(
        job,
        "KEPT[:] = [step]",
        "if decoding: torch.empty(rows * length * 2**18, dtype=torch.uint8)",
        more="self.lm_head.register_forward_hook(lambda _, __, it: it + (torch.arange(320) == 1) * (7 - KEPT[0] / 2))",
    )
    args, training = (
        {"max_completion_length": 128, "generation_kwargs": {}},
        {"maxSteps": 16, "args": {"eval_steps": 16}},
    )
    tiny.write_rows(job.folder / "eval.jsonl", ROWS[:2])
    spec = grpo_spec(job.folder, ROWS, args, model=model, training=training, deviceMemoryLimit="250Mi", recovery=LATE)
    (job.folder / "rewards.py").write_text("def recorded(completion_ids, **_): return list(map(len, completion_ids))")
    job.run(**spec | {"dataset": {"eval": "eval.jsonl"}})

    first, *_ = job.recoveries
    assert (first["cause"], first["remedy"], job.relaunches) == ("host_oom", "reduceBatch", [])
    assert "The answers have grown from a mean of" in first["message"]
    assert "MemoryDrift" not in {each["type"] for each in job.status["conditions"]}
    lengths = read_result(job.output).logged("completions/mean_length")
    assert lengths[-1] > 10 * lengths[0]
    assert job.status["reward"] == round(lengths[-1], 4)
    assert f"reward {lengths[-1]:.3f}  answers of {lengths[-1]:.0f} tokens" in job.printed
    assert f"reward {job.status['evalReward']:.3f}" in job.printed
    page = report(job.output)
    for title in ("Last reward", "Answer length, in tokens", "Answers cut off, in percent"):
        assert title in page.text


@pytest.mark.parametrize("leaks", [False, True])
def test_a_heap_that_grows_with_the_answers_raises_the_floor_only_if_it_leaks(job, leaks):
    """Blocks this small come from malloc's heap. The last one stays for a step, and keeps the heap from shrinking."""
    blocks = "[bytearray(b'x') * 2**15 for _ in range(step * 2**11)]"
    model = troubled(
        job,
        f"if stage is None and step: KEPT[:1] = [{blocks}[-1]]",
        f"if stage is None and step and {leaks}: KEPT.append(torch.ones(2**23))",
    )
    job.run(**grpo_spec(job.folder, ROWS, model=model, training={"maxSteps": 10}))

    first, *_, last = job.steps
    assert last.peak - first.peak > 500 * 2**20
    assert (last.floor - first.floor) / 2**20 == pytest.approx(9 * 32 * leaks, abs=24)
