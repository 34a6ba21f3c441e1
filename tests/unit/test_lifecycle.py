"""Suspension, the deadline, a partial gang, a failed job that is given more, and expiry."""

from datetime import timedelta

import pytest

from support.evidence import NOW, Story, edit, failed, heartbeat, succeeded
from support.jobs import merged, script_spec
from tuneguard.api.spec import Export
from tuneguard.api.status import Cause
from tuneguard.guard.verdict import script_succeeded
from tuneguard.recovery.diagnosis import failure
from tuneguard.recovery.observation import Node, Obstacle

TRAINING = Node(running=True, heartbeat=heartbeat())
STOPPED = Node(verdict=failure(Cause.PREEMPTED, "told to stop", heartbeat(step=170, committed_step=170)))
NO_ROOM = Obstacle("Unschedulable", "No node has room.")


def test_a_job_that_is_created_suspended_has_no_attempt_and_no_clock():
    story = Story(suspend=True, activeDeadlineSeconds=1)
    decision = story.see(after=3600)
    assert (story.status.phase, story.status.attempts, decision.launch, decision.wake_at) == (
        "Suspended",
        [],
        False,
        None,
    )
    edit(story, suspend=False)
    assert (story.see().launch, story.status.attempt, story.status.start_time) == (True, 1, story.now)


def test_a_job_is_suspended_once_every_node_has_stopped_and_resumes_with_a_new_clock():
    story = Story(distributed={"nodes": 2}, recovery={"maxAttempts": 1}, activeDeadlineSeconds=100)
    story.see(TRAINING, TRAINING, after=90)
    edit(story, suspend=True)
    assert story.see(TRAINING, TRAINING).stop
    assert (story.see(STOPPED, TRAINING, after=20).stop, story.status.phase) == (True, "Running")
    decision = story.see(STOPPED, STOPPED)
    assert (story.status.message, decision.launch, decision.recoveries) == (
        "Suspended. Step 170 is committed.",
        False,
        [],
    )
    assert (story.status.condition("Suspended") is not None, story.status.last_cause) == (True, None)
    assert (story.see(after=999).notices, story.status.attempt) == ([], 2)

    edit(story, suspend=False)
    decision = story.see()
    assert (decision.launch, story.status.attempt, story.status.message) == (True, 2, "Resuming from step 170.")
    assert (decision.wake_at, story.status.condition("Suspended")) == (story.now + timedelta(seconds=100), None)


def test_what_ends_a_job_while_it_is_being_suspended_still_counts():
    done, short = Story(), Story()
    for story, verdict in ((done, succeeded()), (short, failed(killed=True, device="cpu"))):
        edit(story, suspend=True)
        assert not story.end(verdict).launch
    assert (done.status.phase, short.status.phase, short.remedies) == ("Succeeded", "Suspended", ["reduceBatch"])


def test_at_the_deadline_a_job_commits_and_fails_and_more_time_lets_it_go_on():
    story = Story(activeDeadlineSeconds=60)
    assert (story.see(TRAINING, after=59).stop, story.see(TRAINING, after=1).stop) == (False, True)
    story.see(STOPPED)
    assert story.status.condition("Failed").reason == "DeadlineExceeded"
    assert "activeDeadlineSeconds (60). Step 170 is committed" in story.status.message
    edit(story, activeDeadlineSeconds=61)
    assert story.see(STOPPED).launch
    assert (story.status.attempt, story.status.reason, story.status.start_time) == (2, None, story.now)


def test_the_deadline_also_ends_a_job_that_never_had_a_pod():
    story = Story(activeDeadlineSeconds=60)
    assert story.see(obstacle=Obstacle("OverQuota", "Waiting.")).wake_at == NOW + timedelta(seconds=60)
    assert (story.see(after=60).launch, story.status.phase) == (False, "Failed")


def test_a_partial_gang_says_so_gives_its_nodes_up_and_comes_back_without_spending_a_retry():
    story = Story(distributed={"nodes": 3}, recovery={"maxAttempts": 1})
    story.see(Node(), Node(), Node(), obstacle=NO_ROOM, after=5000)
    assert (story.status.attempt, story.status.message) == (1, NO_ROOM.message)
    nodes = [Node(running=True, placed_at=story.now), Node(), Node()]
    story.see(*nodes, obstacle=NO_ROOM, after=599)
    assert (story.status.attempt, story.status.message) == (1, "Only 1 of 3 pods have a node. No node has room.")

    decision = story.see(*nodes, obstacle=NO_ROOM, after=1)
    pause = (decision.wake_at - story.now).total_seconds()
    assert (story.status.attempt, story.status.condition("Blocked").reason) == (2, "PartialGang")
    assert (150 <= pause <= 300, story.see(after=pause - 1).launch, story.see(after=1).launch) == (True, False, True)
    assert story.status.retries == 0


def test_ranks_that_time_out_before_the_gang_does_give_way_too():
    story = Story(distributed={"nodes": 2}, recovery={"maxAttempts": 1}, scheduleTimeoutSeconds=7200)
    story.see(Node(verdict=failure(Cause.COLLECTIVE_TIMEOUT, "no peer came"), placed_at=NOW), after=1800)
    assert (story.status.condition("Blocked").reason, story.status.attempt, story.status.retries) == (
        "PartialGang",
        2,
        0,
    )


@pytest.mark.parametrize(
    ("change", "goes_on"), [({"image": "mended"}, True), ({"recovery": {"maxAttempts": 9}}, False)]
)
def test_an_edit_that_came_too_late_for_the_last_attempt_gets_one_of_its_own(change, goes_on):
    story = Story(recovery={"remedies": []}, ttlSecondsAfterFinished=0)
    edit(story, **change)
    assert story.end(failed(killed=True)).expired != goes_on
    assert story.see().launch == goes_on


def out_of_memory(**spec):
    story = Story(
        **merged({"resources": {"limits": {"memory": "8Gi", "cpu": "500m"}}, "recovery": {"remedies": []}}, spec)
    )
    story.end(failed(killed=True))
    assert story.status.phase == "Failed"
    return story


@pytest.mark.parametrize(
    ("change", "goes_on"),
    [
        ({"resources": {"limits": {"memory": "9Gi"}}}, True),
        ({"resources": {"limits": {"memory": None}}}, True),
        ({"resources": {"limits": {"ephemeral-storage": "9Gi"}}}, True),
        ({"resources": {"limits": {"cpu": "900m"}}}, True),
        ({"recovery": {"maxAttempts": 6}}, True),
        ({"recovery": {"maxMemory": "16Gi"}}, True),
        ({"recovery": {"remedies": ["reduceBatch"]}}, True),
        ({"recovery": {"minLength": 64}}, True),
        ({"nodeSelector": {"gpu": "larger"}}, True),
        ({"image": "mended"}, True),
        ({"resources": {"limits": {"memory": "8192Mi"}}}, False),
        ({"resources": {"limits": {"memory": "7Gi"}}}, False),
        ({"recovery": {"maxAttempts": 4}}, False),
        ({"ttlSecondsAfterFinished": 60, "labels": {"team": "a"}, "suspend": True}, False),
    ],
    ids=str,
)
def test_a_failed_job_goes_on_only_when_it_is_given_more(change, goes_on):
    story = out_of_memory()
    edit(story, **change)
    decision = story.end(failed(killed=True))  # its last pod is still there
    assert (decision.launch, story.status.attempt, story.status.finished) == (goes_on, 1 + goes_on, not goes_on)


def test_a_finished_job_expires_after_its_time_to_live_which_can_be_set_afterwards():
    story = Story()
    story.end(succeeded())
    assert not story.see(after=50).expired
    edit(story, ttlSecondsAfterFinished=60)
    decision = story.see()
    assert (decision.expired, decision.wake_at, story.see(after=10).expired) == (
        False,
        NOW + timedelta(seconds=60),
        True,
    )


def test_a_job_that_is_given_more_does_not_expire():
    story = out_of_memory(ttlSecondsAfterFinished=60)
    edit(story, recovery={"maxAttempts": 9})
    assert not story.see(after=61).expired


PUSH = {"push": "s3://bucket/a"}


@pytest.mark.parametrize(
    ("before", "change", "exports"),
    [
        ({}, {"export": {"merge": True}}, True),
        ({}, {"export": PUSH}, True),
        ({"merge": True}, {"export": {"merge": False}}, True),
        (PUSH, {"export": {"push": "s3://bucket/b"}}, True),
        (PUSH, {"export": {"push": None}}, False),
        (PUSH, {"export": {"secretName": "rotated"}}, False),
        (PUSH, {"image": "newer", "recovery": {"maxAttempts": 9}}, False),
    ],
    ids=str,
)
def test_a_job_that_has_succeeded_exports_again_only_when_its_export_is_edited(before, change, exports):
    story = Story(lora={}, export=before)
    story.end(succeeded())
    edit(story, **change)
    assert (story.end(succeeded()).launch, story.status.finished) == (exports, not exports)  # its pod is still there
    story.end(succeeded(resumed_from_step=8000))
    assert (story.see().launch, story.status.phase, story.status.attempt) == (False, "Succeeded", 1 + exports)


def test_an_export_that_is_edited_during_the_last_attempt_gets_one_of_its_own():
    story = Story(ttlSecondsAfterFinished=0)
    edit(story, export=PUSH)
    assert (story.end(succeeded()).expired, story.see().launch) == (False, True)


@pytest.mark.parametrize(("change", "exports"), [({}, False), ({"image": "newer"}, False), ({"merge": True}, True)])
def test_an_upgrade_wakes_a_job_that_has_succeeded_only_for_an_export_that_was_added(change, exports):
    story = Story(lora={}, export=PUSH)
    story.end(succeeded())
    story.status.allowance.limits = {}
    edit(story, **({"export": change} if exports else change))
    assert any(story.see().launch for _ in range(2)) == exports


def test_a_script_that_exports_nothing_is_not_run_again_for_an_export():
    story = Story(**script_spec(training=None))
    story.end(script_succeeded(None))
    story.job.spec.export = Export(**PUSH)
    assert not story.see().launch
