"""Which losses a script's micro-batches may be cut under, and what the job says when it cannot be sure."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

from support import tiny
from support.reference import assert_same_training
from support.script_attempts import (
    ARGS,
    CAUSAL,
    SLICED,
    Interrupt,
    Interrupted,
    own_loss,
    result,
    token_losses,
    trl,
    weights,
)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (trl("KTO"), "KTO's KL term"),
        (trl("DPO", loss_type=["aot"]), "aot loss couples"),
        (trl("SFT", padding_free=True, max_length=None), "joins a micro-batch's rows"),
        (own_loss(lambda x, y: token_losses(x, y).sum(1).logsumexp(0) / 100), "neither a sum nor a mean"),
    ],
)
def test_a_loss_that_couples_rows_is_never_cut(attempts, tiny_model, build, reason):
    plain, limited = build(tiny_model, max_steps=2), build(tiny_model, max_steps=2)
    before = weights(plain)
    plain.train()
    attempts.train(limited, micro_batch_size=1)
    assert reason in attempts.heartbeat.script.uncut_because
    assert_same_training(result(limited), result(plain), before)


DPO_LOSSES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero", "apo_down"),
    *("discopop", "sigmoid_norm", "udpo"),
]
VARIANTS = {
    "dft": trl("SFT", lora=True, loss_type="dft"),
    "dpo": trl("DPO", lora=True, loss_type=DPO_LOSSES, label_smoothing=0.1, ld_alpha=0.5, use_weighting=True),
    "reward": trl("Reward", center_rewards_coefficient=0.1),
}


@pytest.mark.parametrize("kind", VARIANTS)
def test_trls_other_losses_are_exact_too(attempts, tiny_model, kind):
    plain, sliced = (VARIANTS[kind](tiny_model, max_steps=2, eval_strategy="no") for _ in range(2))
    before = weights(plain)
    plain.train()
    attempts.train(sliced, micro_batch_size=3)
    assert (attempts.heartbeat.largest_slice.rows, attempts.heartbeat.script.inexact_because) == (3, None)
    assert_same_training(result(sliced), result(plain), before)


def classifier(folder, loss, rare=(17, 22), **args):
    """Six steps of four rows. The trials are over after the third."""

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            found = loss(outputs.logits, labels, self.state.global_step)
            return (found, outputs) if return_outputs else found

    torch.manual_seed(0)
    rows = Dataset.from_list([row | {"labels": int(n in rare)} for n, row in enumerate(tiny.token_rows([6] * 24))])
    in_order = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return Own(model, TrainingArguments(**ARGS | in_order | args), train_dataset=rows, eval_dataset=rows)


def class_weighted(logits, labels, step):
    return torch.nn.functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 20.0]))


@pytest.mark.parametrize("rare", [(17, 22), (1, 22)], ids=["after-the-trials", "in-the-trials"])
def test_a_rare_class_keeps_its_weight(attempts, tiny_model, rare):
    plain, sliced = (classifier(tiny_model, class_weighted, rare) for _ in range(2))
    before = weights(plain)
    plain.train()
    attempts.train(sliced, micro_batch_size=2, eval_micro_batch_size=2)
    assert (attempts.heartbeat.largest_slice.rows, attempts.heartbeat.script.inexact_because) == (2, None)
    assert_same_training(result(sliced), result(plain), before)
    assert result(sliced).logged("eval_loss") == pytest.approx(result(plain).logged("eval_loss"), rel=1e-5)


@pytest.mark.parametrize("errors", ['{"labels": 0.2, "rows": 0.1}', '{"sum": 0}', "{}"])
def test_findings_that_0_2_0_left_do_not_overrule_a_proof(attempts, tiny_model, errors):
    """In half precision, its trials could end on any of these."""
    plain, resumed = (CAUSAL(tiny_model, eval_strategy="no", max_steps=2) for _ in range(2))
    for trainer in (plain, resumed, first := CAUSAL(tiny_model, eval_strategy="no", max_steps=2)):
        trainer.model_accepts_loss_kwargs = False  # so the loss is a mean over next tokens
    before = weights(plain)
    plain.train()
    attempts.interrupted(first, step=1)
    (findings,) = attempts.output.rglob("losses/*/train.json")
    findings.write_text(f'{{"trials": 16, "errors": {errors}}}')
    attempts.train(resumed, micro_batch_size=3)
    assert (attempts.heartbeat.largest_slice.rows, attempts.heartbeat.script.inexact_because) == (3, None)
    assert_same_training(result(resumed), result(plain), before)


def counted_in_a_thread(logits, labels):
    """The tracer sees only its own thread, so to it this loss is a sum."""
    with ThreadPoolExecutor(1) as pool:
        count = pool.submit(lambda: int(labels[:, 1:].ne(-100).sum())).result()
    return token_losses(logits, labels).sum() / count


@pytest.mark.parametrize("rows", [(0, 3), (3, 1)], ids=["after-the-first-trials", "remembered"])
def test_a_proof_that_a_trial_contradicts_is_not_trusted(attempts, tiny_model, rows):
    plain, first, resumed = (own_loss(counted_in_a_thread)(tiny_model, eval_strategy="no") for _ in range(3))
    before = weights(plain)
    plain.train()
    first.add_callback(Interrupt(2))
    with pytest.raises(Interrupted):
        attempts.train(first, micro_batch_size=rows[0])
    attempts.train(resumed, micro_batch_size=rows[1])
    assert "its loss on two rows is not" in attempts.heartbeat.script.inexact_because
    assert_same_training(result(resumed), result(plain), before)


def centred_from_step_5(logits, labels, step):
    return torch.nn.functional.cross_entropy(logits - logits.mean(0) if step >= 4 else logits, labels)


def test_a_loss_without_a_proof_is_announced_before_its_first_slice(attempts, tiny_model):
    heard = []

    def listen(logits, labels, step):
        if torch.is_grad_enabled() or not trainer.model.training:
            heard.append((step, attempts.heartbeat.script.inexact_because is not None))
        return centred_from_step_5(logits, labels, step)

    trainer = classifier(tiny_model, listen, eval_strategy="steps", eval_steps=5)
    attempts.train(trainer, micro_batch_size=2)
    assert set(heard) == {(step, step >= 4) for step in range(7)}
    assert "its loss uses 'mean' at line " in attempts.heartbeat.script.inexact_because


def test_a_loss_without_a_proof_changes_nothing_while_training_is_uncut(attempts, tiny_model):
    plain, watched = (classifier(tiny_model, centred_from_step_5) for _ in range(2))
    plain.train()
    attempts.train(watched, micro_batch_size=4, eval_micro_batch_size=2)
    assert attempts.heartbeat.script.inexact_because is None
    assert all(tensor.equal(weights(plain)[name]) for name, tensor in weights(watched).items())


def test_a_loss_that_stays_whole_is_run_in_training_mode_only_to_train(attempts, tiny_model):
    rows = []

    def coupled(logits, labels, step):
        rows.extend([len(labels)] * trainer.model.training)
        return logits.logsumexp(0).sum()

    trainer = classifier(tiny_model, coupled, max_steps=2, eval_strategy="no")
    attempts.train(trainer, micro_batch_size=2)
    assert (rows, attempts.heartbeat.script.inexact_because) == ([4, 4], None)


def test_an_attempt_with_room_for_one_row_never_runs_two(attempts, tiny_model):
    build = SLICED["mean-over-rows"]
    plain, resumed, widths = build(tiny_model, eval_strategy="no"), build(tiny_model, eval_strategy="no"), set()
    before = weights(plain)
    plain.train()
    attempts.interrupted(build(tiny_model, eval_strategy="no"), step=1)
    resumed.model.inner.register_forward_pre_hook(lambda _, inputs: widths.add(len(inputs[0])))
    attempts.train(resumed, micro_batch_size=1)
    assert widths == {1}
    assert_same_training(result(resumed), result(plain), before)
