"""When tileLayers and offloadActivations are applied, and when they are taken back."""

import pytest

from support.evidence import Story, cuda_oom, failed
from tuneguard.api.spec import Remedy

BOTH = [Remedy.TILE_LAYERS, Remedy.OFFLOAD_ACTIVATIONS]
ON_A_CPU = {"killed": True, "device": "cpu"}


def too_long(takes=BOTH, **facts):
    verdict = failed(shape=(1, 8192), **facts or {"error": cuda_oom()})
    verdict.heartbeat.model_takes = takes
    return verdict


def after(story, *verdicts):
    for verdict in verdicts:
        story.end(verdict)
    return story.remedies


@pytest.mark.parametrize(
    ("spec", "takes", "expected"),
    [
        ({}, BOTH, ["expandableSegments", "tileLayers", "offloadActivations", "offload", "truncate"]),
        ({}, [], ["expandableSegments", "offload", "truncate"]),
        ({"recovery": {"remedies": ["offloadActivations", "truncate"]}}, BOTH, ["offloadActivations", "truncate"]),
        (
            {"recovery": {"remedies": [*BOTH, "truncate"]}, "training": {"args": {"activation_checkpointing": False}}},
            BOTH,
            ["tileLayers", "truncate"],
        ),
    ],
    ids=["all", "an earlier trainer", "listed", "no checkpointing"],
)
def test_they_come_before_offload_and_truncate(spec, takes, expected):
    story = Story(distributed={"strategy": "fsdp"}, **spec)
    assert after(story, *[too_long(takes)] * len(expected)) == expected


@pytest.mark.parametrize(
    ("oom", "no_room"),
    [({}, {"killed": True}), (ON_A_CPU, {"error": "OSError: [Errno 28] No space left on device", "device": "cpu"})],
    ids=["host memory", "temporary files"],
)
def test_activations_that_find_no_room_do_not_end_the_job(oom, no_room):
    story = Story(recovery={"remedies": ["offloadActivations", "truncate"]})
    after(story, too_long(**oom), too_long(**no_room))
    assert "without the remedy offloadActivations, for which there is no room" in story.status.message
    assert after(story, too_long(**oom)) == ["offloadActivations", "truncate"]


@pytest.mark.parametrize(("step", "is_kept"), [(163, False), (164, True)])
def test_only_an_error_before_the_failed_step_has_been_passed_is_blamed_on_the_remedy(step, is_kept):
    story = Story(recovery={"remedies": ["tileLayers"]})
    after(story, too_long(), failed("TypeError: expected Tensor as element 0", step=step))
    assert story.settings.tile_layers is is_kept
