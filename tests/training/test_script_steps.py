"""A script's trainer resumes, repeats a step and stops, and ends as if it had been left alone."""

import os
import signal

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    TrainerCallback,
)

import tuneguard_trainer
from support import tiny
from support.reference import assert_same_training
from support.script_attempts import (
    CAUSAL,
    SLICED,
    own_loss,
    result,
    weights,
)
from tuneguard.api.base import BadInput
from tuneguard_trainer.runtime.errors import Diverged, Stopped


@pytest.mark.parametrize("kind", SLICED)
def test_resumed_in_slices_it_equals_the_uninterrupted_run(attempts, tiny_model, kind):
    plain = SLICED[kind](tiny_model)
    before = weights(plain)
    tuneguard_trainer.train(plain)

    attempts.interrupted(SLICED[kind](tiny_model), step=1)
    resumed = SLICED[kind](tiny_model)
    attempts.train(resumed, micro_batch_size=3, eval_micro_batch_size=2, activation_checkpointing=True)
    heartbeat = attempts.heartbeat
    assert (heartbeat.progress.resumed_from_step, heartbeat.largest_slice.rows) == (1, 3)
    assert (heartbeat.script.uncut_because, heartbeat.script.inexact_because) == (None, None)
    assert any(getattr(module, "is_activation_checkpointing", False) for module in resumed.model.modules())
    assert_same_training(result(resumed), result(plain), before)
    assert len(result(plain).logged("eval_loss")) == 2
    for metric in ("eval_loss", "eval_right"):
        assert result(resumed).logged(metric) == pytest.approx(result(plain).logged(metric), rel=1e-5)


def at_call(trainer, number, action):
    """Acts within the given forward pass with gradients, counted from 1."""
    calls = []

    def hook(*_):
        if torch.is_grad_enabled():
            calls.append(None)
            if len(calls) == number:
                action()

    trainer.model.get_input_embeddings().register_forward_pre_hook(hook)
    return trainer


def run_out():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("kind", ["causal", "dpo"])
def test_an_oom_in_a_steps_second_micro_batch_runs_the_first_again_too(attempts, tiny_model, kind):
    plain = SLICED[kind](tiny_model)
    before = weights(plain)
    plain.train()
    retried = at_call(SLICED[kind](tiny_model), 6, run_out)
    attempts.train(retried)
    (recovery,) = attempts.heartbeat.recoveries
    assert (recovery.failed_at_step, attempts.heartbeat.settings.micro_batch_size) == (3, 2)
    assert_same_training(result(retried), result(plain), before)


def test_a_later_plain_train_retries_only_its_own_step(attempts, tiny_model):
    plain, guarded = CAUSAL(tiny_model), CAUSAL(tiny_model)
    before = weights(plain)
    plain.train()
    plain.train()
    attempts.train(guarded)
    at_call(guarded, 6, run_out).train()
    assert len(attempts.heartbeat.recoveries) == 1
    assert attempts.heartbeat.activity == "script"
    assert_same_training(result(guarded), result(plain), before)


def test_a_row_that_runs_out_alone_gets_activation_checkpointing_and_the_same_dropout(attempts, tmp_path):
    model, one_row = tiny.make_model(tmp_path / "dropout", attention_dropout=0.5), {"per_device_train_batch_size": 1}
    plain = CAUSAL(model, **one_row)
    before = weights(plain)
    plain.train()
    retried = at_call(CAUSAL(model, **one_row), 4, run_out)
    attempts.train(retried)
    assert [each.remedy for each in attempts.heartbeat.recoveries] == ["activationCheckpointing"]
    assert retried.model.is_activation_checkpointing
    assert_same_training(result(retried), result(plain), before)


def test_sigterm_within_a_step_commits_the_one_before(attempts, tmp_path):
    model, handler = tiny.make_model(tmp_path / "dropout", attention_dropout=0.5), signal.getsignal(signal.SIGTERM)
    plain = CAUSAL(model)
    before = weights(plain)
    plain.train()
    attempts.job.spec.training.save_steps = 100
    with pytest.raises(Stopped):
        attempts.train(at_call(CAUSAL(model), 7, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    assert (attempts.heartbeat.error.cause, attempts.heartbeat.progress.committed_step) == ("preempted", 3)
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = CAUSAL(model)
    attempts.train(resumed)
    assert_same_training(result(resumed), result(plain), before)


def test_fewer_loader_workers_yield_the_same_rows(attempts, tiny_model):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 4}
    plain = CAUSAL(tiny_model, **workers)
    before = weights(plain)
    plain.train()
    fewer = CAUSAL(tiny_model, **workers)
    attempts.train(fewer, loader_workers=0)
    assert (attempts.heartbeat.script.loader_workers, fewer.get_train_dataloader().num_workers) == (1, 0)
    assert_same_training(result(fewer), result(plain), before)


def test_the_measurement_leaves_dropout_as_it_was(attempts, tmp_path):
    model = tiny.make_model(tmp_path / "dropout", attention_dropout=0.5)
    plain = CAUSAL(model)
    before = weights(plain)
    plain.train()
    watched = CAUSAL(model)
    attempts.train(watched)
    assert_same_training(result(watched), result(plain), before)


def test_resumed_from_its_last_step_it_only_exports(attempts, tiny_model):
    first, second = (CAUSAL(tiny_model, max_steps=3, save_strategy="epoch", eval_strategy="no") for _ in range(2))
    attempts.train(first)
    attempts.train(second)
    assert (attempts.heartbeat.progress.resumed_from_step, second.state.global_step) == (3, 3)
    exported = AutoModelForCausalLM.from_pretrained(attempts.output / "model")
    assert all(tensor.equal(weights(first)[name]) for name, tensor in exported.named_parameters())


def test_the_best_checkpoint_outlives_newer_ones(attempts, tiny_model):
    # The highest loss counts as the best, and that is the first epoch's.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = CAUSAL(tiny_model, save_strategy="epoch", num_train_epochs=3, save_total_limit=1, **best)
    attempts.train(trainer)
    assert {path.parent.name[-1] for path in attempts.output.glob("checkpoints/*/*/manifest.json")} == set("256")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(result(trainer).logged("eval_loss")[0])
    assert attempts.heartbeat.activity == "script"


def test_a_script_whose_steps_have_changed_is_not_resumed(attempts, tiny_model):
    attempts.interrupted(CAUSAL(tiny_model), step=1)
    with pytest.raises(BadInput, match=r"with 13 rows in steps of 1 x 4 x 2 .* now has 13 rows in steps of 1 x 2 x 2"):
        attempts.train(CAUSAL(tiny_model, per_device_train_batch_size=2))
    assert attempts.heartbeat.error.cause == "user_error"


def test_a_micro_batch_with_no_labels_is_trained_through_as_by_plain_trainer(attempts, tiny_model):
    def mean_of_long_batches(logits, labels):
        kept = labels if labels.shape[1] == 30 else torch.full_like(labels, -100)
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), kept)

    in_order = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 1, "max_steps": 5}
    plain, watched = (own_loss(mean_of_long_batches)(tiny_model, **in_order) for _ in range(2))
    plain.train()
    attempts.train(watched)
    assert all(tensor.equal(weights(plain)[name]) for name, tensor in weights(watched).items())


def test_a_save_that_follows_an_evaluation_is_announced_only_then(attempts, tiny_model):
    heard = []

    class Listen(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.append(attempts.heartbeat.activity)

    trainer = CAUSAL(tiny_model, eval_strategy="steps", eval_steps=1, max_steps=1)
    trainer.add_callback(Listen())
    attempts.train(trainer)
    assert heard == ["optimizer", "eval", "save"]


def test_a_loss_that_is_not_a_number_is_never_committed(attempts, tiny_model):
    with pytest.raises(Diverged):
        attempts.train(own_loss(lambda x, y: x.mean() * torch.nan)(tiny_model))
    assert not list(attempts.output.glob("checkpoints/*/*"))
