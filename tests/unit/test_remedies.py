"""Each cause gets the remedy of its row in the table, in a size that follows from the figures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.evidence import SMALL_SHM, Story, cuda_oom, failed, heartbeat
from support.failure_logs import LOCKED_PAGES
from support.jobs import script_spec
from tuneguard.api.launch import Launch
from tuneguard.api.records import Activity, HostRoom, Leak, Memory, ScriptFacts, SliceShape, Stage, Verdict
from tuneguard.api.status import Cause, InStepRecovery, Settings
from tuneguard.recovery.diagnosis import failure
from tuneguard.recovery.observation import Node
from tuneguard_trainer.launcher.environment import rank_environment

GIB = 2**30


@given(fits=st.integers(1, 16), too_large=st.integers(2, 16), rehearsing=st.booleans())
def test_a_job_up_to_16_times_too_large_fits_within_two_relaunches(fits, too_large, rehearsing):
    story = Story(training={"maxLength": 8192, "batchSize": fits * too_large})
    while (rows := story.settings.token_budget // 8192) > fits:
        verdict = failed(killed=True, device="cpu", shape=(rows, 8192))
        if rehearsing and story.remedies:  # the slice grows by doubling
            widths = {-(-rows >> halvings) for halvings in range(10)}
            verdict.heartbeat.slice.rows = min(width for width in widths if width > fits)
            verdict.heartbeat.largest_slice = SliceShape(rows=max(w for w in widths if w <= fits), length=8192)
        story.end(verdict)
    assert len(story.remedies) <= 2
    if rehearsing:
        assert max(rows, 1) >= fits // 2


def test_a_request_far_above_the_room_cuts_the_budget_to_that_room_at_once():
    story, verdict = Story(), failed(cuda_oom(requested="160.00 GiB", allocated="70.00 GiB"))
    verdict.heartbeat.memory = Memory(allocated=70 * GIB, reserved=70 * GIB, peak=70 * GIB, limit=80 * GIB)
    story.end(verdict)
    assert story.settings.token_budget == int(0.9 * 8 * 8192 / 16)


def test_a_second_oom_much_later_only_halves():
    story = Story()
    story.end(failed(cuda_oom()))
    story.end(failed(cuda_oom(), shape=(4, 8192), step=900))
    assert story.settings.token_budget == 2 * 8192


@pytest.mark.parametrize("activity", [Activity.LOAD, Activity.OPTIMIZER])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_weights_or_state_that_do_not_fit_are_offloaded_where_the_strategy_can(activity, strategy):
    story = Story(distributed={"strategy": strategy})
    while not story.status.finished:
        story.end(failed(cuda_oom(), shape=None, activity=activity, step=0, committed_step=0))
    assert [each.remedy for each in story.status.attempts] == ([None] if strategy == "ddp" else ["offload", None])
    assert "To make it fit, use a GPU with well over 77.91 GiB" in story.status.message


@pytest.mark.parametrize(
    ("activity", "remedies"),
    [
        (Activity.TRAIN, ["expandableSegments", "offload", "truncate"]),
        (Activity.REFERENCE, ["expandableSegments", "offload", "truncate"]),
        (Activity.EVAL, ["expandableSegments", "offload"]),
        (Activity.SAVE, ["gatherOnCpu", "offload"]),
    ],
)
def test_offload_is_tried_in_every_phase_that_it_can_help_and_before_truncate(activity, remedies):
    story = Story(distributed={"strategy": "fsdp"})
    while not story.status.finished:
        story.end(failed(cuda_oom(), shape=(1, 8192), activity=activity))
    assert list(dict.fromkeys(story.remedies)) == remedies


def short_of_host(needed, **spec):
    story = Story(distributed={"strategy": "fsdp"}, resources={"limits": {"memory": "256Gi"}}, **spec)
    verdict = failed(cuda_oom(), shape=None, activity=Activity.OPTIMIZER, step=0, committed_step=0)
    verdict.heartbeat.host = HostRoom(available=256 * GIB, with_offload=needed * GIB)
    story.end(verdict)
    return story


@pytest.mark.parametrize(
    ("needed", "recovery", "offload", "limit"),
    [
        (256, {}, True, None),
        (257, {}, None, None),
        (300, {"maxMemory": "1Ti"}, True, "337920Mi"),
        (300, {"maxMemory": "310Gi"}, True, "317440Mi"),
        (300, {"maxMemory": "299Gi"}, None, None),
        (300, {"maxMemory": "1Ti", "remedies": ["offload"]}, None, None),
    ],
)
def test_offload_needs_the_hosts_memory_and_takes_more_if_it_may(needed, recovery, offload, limit):
    story = short_of_host(needed, recovery=recovery)
    assert (story.settings.offload, story.settings.memory_limit, story.status.finished) == (offload, limit, not offload)


def test_a_host_too_small_for_the_offload_is_told_what_it_would_take():
    told = "raise resources.limits.memory to 1157Gi for offload, which needs 1,051.00 GiB of host memory and has 256.00"
    assert told in short_of_host(1051).status.message


@pytest.mark.parametrize(("stage", "more", "remedies"), [(2, {}, []), (3, {}, ["offload"]), (3, {"offload": True}, [])])
def test_what_is_offloaded_already_is_no_remedy(stage, more, remedies):
    config = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    story = Story(distributed={"strategy": "deepspeed", "zeroStage": stage, "config": config} | more)
    story.end(failed(cuda_oom(), shape=None, activity=Activity.LOAD))
    assert story.remedies == remedies


def test_the_first_budget_is_the_specs_or_else_binds_no_slice():
    assert Story(training={"tokenBudget": 3000}).settings.token_budget == 3000
    on_gpu = Story(training={"maxLength": 1000, "microBatchSize": 4}, resources={"limits": {"nvidia.com/gpu": 1}})
    assert on_gpu.settings.token_budget == 4 * 1024


def test_rdma_that_cannot_lock_its_pages_ends_the_job_and_names_the_field():
    story = Story()
    story.end(failed(LOCKED_PAGES, activity=Activity.LOAD))
    assert (story.status.phase, story.status.last_cause) == ("Failed", "user_error")
    assert "securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}" in story.status.message


def test_an_update_that_has_fitted_before_is_relaunched_once():
    story = Story()
    for phase in ("Recovering", "Failed"):
        story.end(failed(cuda_oom(), shape=None, activity=Activity.OPTIMIZER))
        assert story.status.phase == phase


def test_a_save_is_gathered_on_the_cpu_whatever_the_list_of_remedies():
    story = Story(recovery={"remedies": []})
    for phase in ("Recovering", "Failed"):
        story.end(failed(cuda_oom(), shape=None, activity=Activity.SAVE))
        assert (story.status.phase, story.remedies) == (phase, ["gatherOnCpu"])


def test_a_gpu_job_short_of_host_memory_loses_loader_workers_before_it_asks_for_more():
    story = Story(**script_spec(training={}), resources={"limits": {"memory": "16Gi"}}, recovery={"maxMemory": "20Gi"})
    while not story.status.finished:
        verdict = failed(killed=True)
        verdict.heartbeat.script = ScriptFacts(loader_workers=4)
        story.end(verdict)
    assert [each.settings.loader_workers for each in story.status.attempts] == [None, 2, 1, 0, 0]
    assert story.remedies == ["fewerLoaderWorkers"] * 3 + ["raiseMemory"]


def test_shared_memory_grows_up_to_the_memory_limit():
    sized = Story(resources={"limits": {"memory": "512Mi"}}, **SMALL_SHM)
    default = Story(resources={"limits": {"memory": "512Mi"}}, recovery={"maxMemory": "600Mi"})
    for story in (sized, default):
        while not story.status.finished:
            story.end(failure(Cause.SHM_EXHAUSTED, "a bus error", heartbeat()))
        assert "Raise resources.limits.memory" in story.status.message
    assert [each.settings.shm_size for each in sized.status.attempts] == [None, "64Mi", "256Mi", "512Mi"]
    assert default.remedies == ["raiseMemory"]


def test_a_node_whose_gpu_failed_or_was_taken_is_avoided():
    story = Story()
    for cause, host in [(Cause.HARDWARE, "a"), (Cause.GPU_OOM_FOREIGN, "b"), (Cause.UNKNOWN, "c")]:
        story.end(failure(cause, "detail", heartbeat()), host)
    assert story.settings.avoid_nodes == ["a", "b"]
    assert story.status.attempts[0].message.endswith("on another node than a if there is one.")


@pytest.mark.parametrize(
    ("spec", "has_bf16", "told"),
    [
        ({"recovery": {"remedies": []}}, True, "recovery.remedies does not allow bf16. Use model.dtype: float32."),
        ({}, False, "This GPU has no bfloat16. Use model.dtype: float32."),
        ({}, True, "Lower training.learningRate, or look for broken rows."),
    ],
)
def test_float16_gets_bfloat16_once_if_it_is_allowed_and_there(spec, has_bf16, told):
    story, verdict = Story(model={"dtype": "float16"}, **spec), failure(Cause.DIVERGED, "the loss is nan", heartbeat())
    verdict.heartbeat.has_bf16 = has_bf16
    while not story.status.finished:
        story.end(verdict)
    assert story.status.message == f"Training diverged at step 164: the loss is nan. {told}"
    changed = has_bf16 and not spec
    assert (story.remedies, bool(story.status.condition("ResultChanged"))) == (["bf16"] * changed, changed)


def leaking(on_host=False, **facts):
    verdict = failed(cuda_oom(), **facts)
    verdict.heartbeat.leak = Leak(on_host=on_host, bytes_per_step=50 * 2**20, steps=60)
    return verdict


def test_an_oom_during_a_leak_restarts_for_as_long_as_that_gets_further():
    story = Story(recovery={"maxAttempts": 1})
    for step in range(200, 2000, 100):
        story.end(leaking(step=step, committed_step=step))
    assert (story.status.phase, story.status.last_cause, story.remedies) == ("Recovering", "memory_leak", [])
    story.end(leaking(step=1950, committed_step=1900))
    assert (story.status.last_cause, story.remedies) == ("gpu_oom_capacity", ["reduceBatch"])


def test_a_leak_on_the_host_is_not_blamed_for_the_gpu():
    story = Story()
    story.end(leaking(on_host=True))
    assert story.status.last_cause == "gpu_oom_capacity"


def recovered(count, **settings):
    beat = heartbeat()
    facts = {"cause": "gpu_oom_capacity", "remedy": "reduceBatch", "message": "A sentence. " * 12}
    beat.recoveries = [InStepRecovery(number=number + 1, **facts) for number in range(count)]
    beat.settings = Settings(**settings)
    return beat


def test_recoveries_in_a_step_are_told_once_and_change_only_the_slices_within_the_spec():
    story = Story()
    counts = [len(story.see(Node(True, recovered(count, token_budget=100))).recoveries) for count in (1, 1, 3, 2)]
    assert (counts, story.status.phase, story.status.last_cause) == ([1, 0, 2, 0], "Running", "gpu_oom_capacity")
    story.see(Node(True, recovered(2, token_budget=200)))  # a rank's word from before the last recovery
    assert story.settings == Story().settings.model_copy(update={"token_budget": 100})
    story.see(Node(True, recovered(3, token_budget=10**9, max_length=2, memory_limit="1Ti")))
    assert story.settings == Story().settings


def test_the_status_has_the_sizes_that_the_trainer_chose_and_its_tokens():
    story, beat = Story(), heartbeat(tokens=900, padded_tokens=1000)
    beat.settings = Settings(token_budget=5000, recompute_above=700)
    story.see(Node(True, beat))
    assert (story.settings.token_budget, story.settings.recompute_above) == (5000, 700)
    assert (story.status.tokens, story.status.padded_tokens) == (900, 1000)


def test_a_row_that_kept_its_activations_recomputes_them_before_anything_else_is_tried():
    story, verdict = Story(), failed(cuda_oom(), shape=(1, 8192))
    verdict.heartbeat.slice.recomputes = False
    story.end(verdict)
    assert (story.remedies, story.settings.recompute_above) == (["activationCheckpointing"], 4096)
    assert "with activation checkpointing in slices of more than 4,096 tokens" in story.status.message


def test_a_slice_that_kept_its_activations_lowers_both_budgets():
    story, verdict = Story(), failed(cuda_oom(), shape=(4, 2000))
    verdict.heartbeat.slice.recomputes = False
    story.end(verdict)
    assert (story.remedies, story.settings.token_budget, story.settings.recompute_above) == (
        ["reduceBatch"],
        4000,
        4000,
    )


@pytest.mark.parametrize(
    ("in_image", "expected"),
    [("max_split_size_mb:64", "max_split_size_mb:64,expandable_segments:True"), ("expandable_segments:False",) * 2],
)
def test_the_default_gives_way_to_what_the_image_sets(monkeypatch, tmp_path, in_image, expected):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", in_image)
    folders = dict.fromkeys(("inputs", "output", "mailbox"), tmp_path)
    launch = Launch(job=on_a_gpu().job, node=0, leader_host="127.0.0.1", leader_port=1, **folders)
    assert rank_environment(launch, 0)["PYTORCH_CUDA_ALLOC_CONF"] == expected


def on_a_gpu(name="nvidia.com/gpu", **spec):
    return Story(resources={"limits": {name: 1}}, **spec)


def test_expandable_segments_are_the_default_on_a_whole_gpu_unless_the_job_says_otherwise():
    assert on_a_gpu().settings.expandable_segments
    for story in (
        Story(),
        on_a_gpu("nvidia.com/mig-1g.10gb"),
        on_a_gpu(recovery={"remedies": ["reduceBatch"]}),
        on_a_gpu(**script_spec(training=None)),
        on_a_gpu(env=[{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:False"}]),
        on_a_gpu(env=[{"name": "PYTORCH_ALLOC_CONF", "value": "backend:cudaMallocAsync"}]),
    ):
        assert not story.settings.expandable_segments


@pytest.mark.parametrize(
    ("error", "kept"), [("RuntimeError: CUDA driver error: operation not supported", False), ("KeyError: 'x'", True)]
)
def test_a_gpu_that_rejects_that_default_loses_it_for_good(error, kept):
    story = on_a_gpu()
    story.end(failed(error, shape=None, activity=Activity.LOAD, step=0, committed_step=0))
    assert story.settings.expandable_segments == kept
    story.end(failed(cuda_oom(), shape=(1, 8192)))
    assert story.remedies == ["truncate"]


def test_a_verdict_with_many_recoveries_fits_a_termination_message():
    message = failure(Cause.UNKNOWN, "x" * 5000, recovered(40, token_budget=100)).termination_message()
    assert len(message.encode()) <= 4096
    assert Verdict.model_validate_json(message).heartbeat.recoveries[-1].number == 40


@pytest.mark.parametrize(("strategy", "cuts"), [("ddp", 0), ("fsdp", 1)])
def test_one_answer_that_cannot_be_generated_gets_sharded_weights_and_no_remedy_for_the_loss(strategy, cuts):
    story = Story(method="grpo", rewards=["a.py:b"], distributed={"strategy": strategy})
    for _ in range(cuts + 2):
        verdict = failed(cuda_oom(), shape=(1, 8192))
        verdict.heartbeat.slice.stage, verdict.heartbeat.model_takes = Stage.GENERATION, ["tileLayers"]
        story.end(verdict)
    assert story.remedies == [*["reduceBatch"] * cuts, "expandableSegments", "offload" if cuts else "truncate"]
    assert story.settings.generation_budget == (4096 if cuts else None)
