"""What the trainer makes of its own times, losses and row lengths."""

import gc
import math
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tuneguard.api.records import Activity
from tuneguard_trainer.engine.divergence import MAX_BAD_STEPS, DivergenceWatch
from tuneguard_trainer.engine.retry import free_step_memory
from tuneguard_trainer.runtime.errors import Diverged
from tuneguard_trainer.runtime.heartbeat import Pace

FINE, OVERFLOW = (2.5, 1.0), (3.0, math.inf)


def watch_steps(steps, precision="fp16", script=False, scaler=None):
    """The losses of the steps that count as finite."""
    watch, losses = DivergenceWatch(loss_may_be_nan=script), []
    watch.scaler = scaler
    for number, (loss, norm) in enumerate(steps, 1):
        if scaler:
            weight = torch.nn.Parameter(torch.ones(()))
            scaler.scale(weight * norm).backward()
            scaler.step(torch.optim.SGD([weight]))
            scaler.update()
        watch.note_gradient(norm)
        losses += [loss] * watch.check(loss, number, 10**6, float16=precision == "fp16")
    return losses


def test_float16_may_overflow_now_and_then_but_not_step_after_step():
    nearly = [OVERFLOW] * (MAX_BAD_STEPS - 1)
    assert watch_steps([*nearly, FINE, *nearly]) == [2.5]
    with pytest.raises(Diverged, match="no step has been finite since step 20"):
        watch_steps([*nearly, FINE, *nearly, OVERFLOW])


def test_float16_may_not_overflow_more_often_than_its_scale_recovers():
    assert watch_steps([FINE, OVERFLOW] * 16, scaler=torch.amp.GradScaler("cpu")) == [2.5] * 16
    with pytest.raises(Diverged, match="its loss scale is below 1"):
        watch_steps([FINE, OVERFLOW] * 17, scaler=torch.amp.GradScaler("cpu"))


def test_a_loss_that_has_overflowed_is_not_skipped():
    with pytest.raises(Diverged, match=r"^the loss is inf$"):
        watch_steps([FINE, (math.inf, math.nan)])


def test_a_scripts_mean_over_no_labels_passes_unless_it_lasts():
    empty = (math.nan, 1.0)
    assert watch_steps([empty, FINE], "no", script=True) == [2.5]
    with pytest.raises(Diverged, match="the loss is nan, and no step has been finite since step 1"):
        watch_steps([FINE, *[empty] * MAX_BAD_STEPS], "no", script=True)


def test_a_failed_backward_pass_leaves_no_tensor_behind():
    model, activation = torch.nn.Linear(4, 1), torch.ones(4)
    kept = StorageWeakRef(activation.untyped_storage())
    waiting, failing = model(activation), model.bias * 2
    failing.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        (waiting + failing).backward()
    del activation, waiting, failing
    gc.collect()
    assert not kept.expired()
    free_step_memory(SimpleNamespace(model=model))
    assert kept.expired()


def test_patience_follows_the_slowest_work_of_a_kind_and_is_absent_for_new_work():
    beats = [
        (0, Activity.LOAD, 0, None),
        (500, Activity.TRAIN, 100, None),
        (502, Activity.TRAIN, 80, 20),
        (503, Activity.TRAIN, 900, None),
        (523, Activity.SAVE, 0, None),
        (623, Activity.EVAL, 10, None),
        (624, Activity.TRAIN, 900, 200),
        (625, Activity.SAVE, 0, 1000),
        (626, Activity.LOAD, 0, None),
    ]
    pace = Pace()
    assert [pace.patience(activity, tokens, now) for now, activity, tokens, _ in beats] == [each[-1] for each in beats]


def test_untimed_work_teaches_nothing():
    pace = Pace()
    assert pace.patience(Activity.OPTIMIZER, 0, now=0, timed=False) is None
    pace.patience(Activity.TRAIN, 10, now=0.01)
    assert pace.patience(Activity.OPTIMIZER, 0, now=5) is None
