from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.evidence import SMALL_SHM, Story, cuda_oom, failed, heartbeat, succeeded
from support.faulty import FRAGMENTATION
from tuneguard.api.records import Activity, SliceShape
from tuneguard.api.status import Cause
from tuneguard.recovery.decide import reopen
from tuneguard.recovery.diagnosis import Evidence, diagnose, failure
from tuneguard.recovery.observation import Node, Obstacle
from tuneguard_trainer.engine.slicing.limits import SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step

RUNNING = Node(running=True)
LOST_PEER = failure(Cause.COLLECTIVE_TIMEOUT, "connection closed", heartbeat())


def worst_slice(settings):
    return max(min(settings.token_budget // settings.max_length, settings.micro_batch_size), 1), settings.max_length


def test_an_attempt_is_recorded_and_then_launched_until_all_its_nodes_exist():
    story = Story(distributed={"nodes": 2})
    assert (story.status.phase, story.status.attempt) == ("Pending", 1)
    assert story.see(Node()).launch
    assert not story.see(RUNNING, RUNNING).launch
    assert story.status.phase == "Running"


def test_a_recovery_is_told_in_a_sentence_and_its_lost_steps_are_counted():
    story = Story()
    (notice,) = story.end(failed(cuda_oom())).notices
    assert (
        notice.message
        == story.status.attempts[0].message
        == (
            "Out of GPU memory at step 164 in a slice of 8 x 8,192 tokens. "
            "Resuming from step 150 with at most 32,768 tokens a slice."
        )
    )
    assert story.status.phase == "Recovering"
    for _ in range(2):
        story.see(Node(True, heartbeat(step=155, resumed_from_step=150)))
    assert (story.status.phase, story.status.step, story.status.steps_lost) == ("Running", 155, 13)
    story.end(succeeded(resumed_from_step=150))
    assert [each.type for each in story.status.conditions if each.status == "True"] == ["Succeeded"]


def test_remedies_that_keep_the_result_come_first_and_the_end_is_explained():
    story = Story(training={"maxLength": 8192, "args": {"activation_checkpointing": False}})
    while not story.status.finished:
        verdict = failed(cuda_oom(), shape=worst_slice(story.settings), max_length=story.settings.max_length)
        verdict.heartbeat.largest_slice = SliceShape(rows=1, length=900)
        story.end(verdict)
    assert story.remedies == ["reduceBatch"] * 2 + ["activationCheckpointing", "expandableSegments"] + ["truncate"] * 2
    assert story.status.message == (
        "Out of GPU memory at step 164 in a slice of 1 x 2,048 tokens. No remedy is left after reduceBatch, "
        "activationCheckpointing, expandableSegments, truncate. The largest slice that fitted was 1 x 900 tokens. "
        "To make it fit, use a GPU with well over 77.91 GiB; or set recovery.minLength below 2,048; or train a LoRA "
        "adapter; or shard the model over more ranks with fsdp or ZeRO-3."
    )


def test_fragmentation_gets_expandable_segments_once_and_is_then_treated_as_capacity():
    story = Story()
    for _ in range(2):
        story.end(failed(FRAGMENTATION))
    assert story.remedies == ["expandableSegments", "reduceBatch"]


def test_expandable_segments_that_the_user_has_set_are_not_tried():
    story = Story(env=[{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:True"}])
    story.end(failed(FRAGMENTATION))
    assert story.remedies == ["reduceBatch"]


def test_expandable_segments_are_withdrawn_for_good_where_they_break_the_run():
    story = Story()
    story.end(failed(FRAGMENTATION))
    story.end(failed("RuntimeError: CUDA driver error: operation not supported", activity=Activity.LOAD))
    story.end(failed(FRAGMENTATION))
    assert story.remedies == ["expandableSegments", "reduceBatch"]
    assert not story.settings.expandable_segments


def test_host_memory_of_a_gpu_job_is_raised_up_to_its_bound_and_no_slice_shrinks():
    story = Story(resources={"limits": {"memory": "16Gi"}}, recovery={"maxMemory": "30Gi"})
    while not story.status.finished:
        story.end(failed(killed=True))
    assert [each.settings.memory_limit for each in story.status.attempts] == [None, "24576Mi", "30720Mi"]
    assert {each.settings.token_budget for each in story.status.attempts} == {8 * 8192}
    assert story.status.message.endswith("To make it fit, raise resources.limits.memory above 30.00 GiB.")


def test_truncation_sets_result_changed_but_a_short_context_does_not():
    story = Story(training={})
    story.see(Node(True, heartbeat(max_length=1024, truncated_tokens=5)))
    assert not story.status.condition("ResultChanged")
    story.end(failed(killed=True, device="cpu", shape=(1, 1024), max_length=1024))
    assert story.status.condition("ResultChanged")
    story.end(succeeded(max_length=512, truncated_tokens=1234))
    assert "cut to 512 tokens instead of 1,024: each pass over the data loses 1,234 tokens" in story.status.message


def test_a_failed_job_that_is_run_again_drops_a_truncation_that_nothing_was_trained_with():
    story = Story()
    while not story.status.finished:
        length = story.settings.max_length
        resumed = 150 if story.status.attempt > 1 else 0
        story.end(failed(killed=True, device="cpu", shape=(1, length), max_length=length, resumed_from_step=resumed))
    story.job.status = reopen(story.job)
    assert story.see().launch
    assert (story.settings.max_length, story.status.condition("ResultChanged")) == (8192, None)


def test_an_echo_waits_for_the_root_cause_but_not_for_ever():
    patient, forsaken = Story(distributed={"nodes": 2}), Story(distributed={"nodes": 2})
    for story in (patient, forsaken):
        echo = Node(verdict=LOST_PEER, ended_at=story.now)
        assert story.see(echo, RUNNING).wake_at > story.now
        assert story.status.attempt == 1
    patient.see(echo, Node(verdict=failed(cuda_oom(), rank=1)), after=5)
    forsaken.see(echo, RUNNING, after=20)
    assert (patient.status.last_cause, forsaken.status.last_cause) == ("gpu_oom_capacity", "collective_timeout")


def test_failures_without_a_remedy_back_off_and_are_bounded():
    story, waits = Story(recovery={"maxAttempts": 4}), []
    while (wake_at := story.end(LOST_PEER).wake_at) is not None:
        waits.append((wake_at - story.now).total_seconds())
        assert not story.see(after=waits[-1] - 1).launch
        assert story.see(after=1).launch
    assert (waits, story.status.phase) == ([5, 10, 20], "Failed")


def test_half_an_hour_of_committed_progress_forgives_earlier_failures():
    story = Story(recovery={"maxAttempts": 2})
    for _ in range(5):
        story.end(failed("RuntimeError: a glitch", committed_seconds=1800))
    assert (story.status.phase, story.status.retries) == ("Recovering", 1)


@pytest.mark.parametrize(
    ("steps", "why"), [((10, 20, 20), "signal 9. One retry did not help."), ((10, 20, 30, 40), "recovery.maxAttempts")]
)
def test_an_unknown_failure_after_new_steps_is_retried_at_once_but_only_up_to_max_attempts(steps, why):
    story = Story(recovery={"maxAttempts": 4})
    for step in steps:
        assert story.status.attempt == 1 or "in 5 s" in story.status.message
        story.end(diagnose(Evidence(heartbeat(step=step + 1, committed_step=step), exit_code=-9)))
    assert (story.status.phase, why in story.status.message) == ("Failed", True)


def test_preemption_spends_no_attempt_and_the_status_stays_bounded():
    story = Story(recovery={"maxAttempts": 1})
    for _ in range(300):
        story.see(RUNNING)
        assert story.see().launch  # the node has vanished
    assert (story.status.attempt, story.status.last_cause, len(story.status.attempts)) == (301, "preempted", 11)


def test_ranks_that_wait_in_vain_for_a_pod_without_room_spend_no_retry():
    story, no_room = Story(distributed={"nodes": 2}), Obstacle("Unschedulable", "No node has room.")
    for _ in range(10):
        assert story.see(Node(verdict=LOST_PEER, ended_at=story.now), Node(), obstacle=no_room, after=1800).launch
    assert (story.status.attempt, story.status.retries) == (11, 0)
    assert "the ranks waited in vain for a pod. No node has room." in story.status.message


def test_an_obstacle_fails_the_job_only_when_its_own_patience_is_spent():
    story = Story()
    story.see(obstacle=Obstacle("OverQuota", "Waiting."))
    assert not story.see(obstacle=Obstacle("OverQuota", "Waiting."), after=9999).notices
    image = Obstacle("ImageUnavailable", "No image.", patience=30)
    story.see(Node(), obstacle=image)
    story.see(Node(), obstacle=image, after=29)
    assert (story.status.phase, story.status.condition("Blocked").reason) == ("Pending", "ImageUnavailable")
    story.see(Node(), obstacle=image, after=1)
    assert (story.status.phase, story.status.last_cause, story.status.message) == ("Failed", "user_error", "No image.")


SHRINKING = ("token_budget", "eval_token_budget", "micro_batch_size", "max_length", "activation_checkpointing")


@given(st.data())
def test_any_sequence_of_failures_ends_and_only_memory_shrinks_anything_and_never_the_batch(data):
    strategy, dtype = data.draw(st.sampled_from(["ddp", "fsdp"])), data.draw(st.sampled_from(["auto", "float16"]))
    story = Story(
        model={"dtype": dtype},
        distributed={"strategy": strategy},
        resources={"limits": {"memory": "8Gi"}},
        recovery={"maxMemory": "32Gi"},
        **SMALL_SHM,
    )
    spec = story.job.spec.model_copy(deep=True)
    for _ in range(400):
        before = story.settings.model_copy()
        rows, length = worst_slice(before)
        shape = data.draw(st.tuples(st.integers(1, rows), st.integers(2, length)))
        cause = data.draw(st.sampled_from([cause for cause in Cause if cause is not Cause.PREEMPTED]))
        activity, device = data.draw(st.sampled_from(list(Activity)[:-1])), data.draw(st.sampled_from(["cpu", "cuda"]))
        verdict = failure(cause, "detail", heartbeat(shape, activity, device=device, max_length=before.max_length))
        story.end(verdict.model_copy(update={"killed": cause is Cause.HOST_OOM}))
        assert story.settings.max_length >= 2048
        if "oom" not in cause or cause is Cause.GPU_OOM_FOREIGN:
            assert [getattr(story.settings, name) for name in SHRINKING] == [
                getattr(before, name) for name in SHRINKING
            ]
        # A step's rows follow from the spec alone, and these settings still run each of them once.
        assert story.job.spec == spec
        limits = SliceLimits(story.settings.micro_batch_size, story.settings.token_budget)
        rounds = plan_step([shape[1]] * spec.batch_size, 1, limits)
        assert sorted(chain(*(each.slices[0] for each in rounds))) == list(range(8))
        if story.status.finished:
            break
    assert story.status.phase == "Failed"
