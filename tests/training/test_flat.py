"""Rows lie end to end wherever that gives what padding gives, and nowhere else."""

from itertools import pairwise

import pytest
import torch
import transformers

from support import faulty, tiny
from support.flat import gap, model_of, why_padded
from support.jobs import manifest
from support.reference import assert_same_training, plain_trl, read_result
from tuneguard.api.validation import parse_job
from tuneguard_trainer.builder.layout import wants_flat, why_not_flat
from tuneguard_trainer.builder.recipe import recipe_for
from tuneguard_trainer.models import row_attention
from tuneguard_trainer.models.base import find_model
from tuneguard_trainer.models.flat_rows import laid_flat
from tuneguard_trainer.plan.trace import Tracer
from tuneguard_trainer.plan.workload import RowMaker

pytestmark = pytest.mark.usefixtures("unpatched_trl")

RIGHT = "llama qwen2 qwen3 granite mistral gemma2 gemma3_text phi3 olmo2 smollm3 mixtral gpt_oss gpt_neox gpt2 opt"
SCORER = transformers.AutoModelForSequenceClassification


@pytest.mark.parametrize(
    ("family", "attention"),
    [*((each, None) for each in RIGHT.split()), ("falcon", None), ("llama", "eager"), ("mistral", "eager")],
)
def test_a_model_that_passes_the_test_has_the_gradient_that_padding_gives(family, attention):
    model = model_of(family, attention)
    assert why_padded(model) is None
    assert gap(model) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_model_scores_each_rows_own_last_token(family):
    model = model_of(family, auto_class=SCORER, num_labels=1)
    assert why_padded(model) is None
    assert max(gap(model), gap(model, multiple=64)) < 1e-5


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_a_model_whose_layers_carry_state_is_padded_without_the_kernels_that_keep_rows_apart(family):
    assert "ValueError: `causal_conv1d_fn` can't keep packed sequences apart" in why_padded(model_of(family))


@pytest.mark.parametrize("family", ["bloom", "mpt", "mamba"])
def test_a_model_with_attention_of_its_own_or_none_is_padded(family):
    assert why_padded(model_of(family)) == "the model's attention cannot be told where a row ends"


def test_a_fault_that_only_a_long_slice_would_show_is_known_beforehand():
    model = model_of("llama4_text", floor_scale=20, no_rope_layers=[0, 1])
    model.base_model_prefix = "model"
    assert gap(model) > 1e-3
    assert "scaled by a token's place" in why_padded(model)


def test_an_encoder_is_padded():
    assert "does not score each token" in why_padded(model_of("bert", auto_class=SCORER, num_labels=1))


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda states: states + states.roll(1, dims=1), "lets a row see the one before"),
        (lambda states: states + torch.arange(states.shape[1])[:, None], "depends on the row's place"),
        (lambda states: states.view(1, 8, -1).view_as(states).expand(1, 8, 64), "fails on rows that lie end to end"),
    ],
)
def test_the_test_tells_what_is_wrong(hook, reason):
    model = model_of("llama")
    model.model.embed_tokens.register_forward_hook(lambda _, __, states: hook(states))
    assert reason in why_padded(model)


@pytest.mark.parametrize("shares_keys", [True, False])
def test_the_variable_length_kernel_is_called_as_torch_documents_it(monkeypatch, shares_keys):
    """The kernel itself needs CUDA, and is in tests/gpu."""
    calls = []

    def as_documented(
        query, key, value, bounds, key_bounds, longest, most_keys, *, scale, window_size, enable_gqa=False
    ):
        calls.append((bounds.tolist(), key_bounds.dtype, longest, most_keys, window_size))
        rows = ([it[start:end].transpose(0, 1) for it in (query, key, value)] for start, end in pairwise(bounds))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat(
            [attend(*it, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(0, 1) for it in rows]
        )

    monkeypatch.setattr(row_attention, "has_kernel", lambda *_: True)
    monkeypatch.setattr(row_attention, "_SHARES_KEYS", shares_keys)
    monkeypatch.setattr(row_attention.varlen, "varlen_attn", as_documented)
    assert gap(model_of("gemma3_text")) < 1e-5
    # The other layer has a window that is shorter than the longest row.
    assert calls == [([0, 30, 47, 56, 58], torch.int32, 30, 30, (-1, 0))]


def recipe_of(tmp_path, tiny_model, **spec):
    spec = parse_job(manifest(model={"name": str(tiny_model)} | spec.pop("model", {}), **spec)).spec
    return recipe_for(spec, find_model(spec.model, tmp_path, None))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_memory_grows_in_line_with_a_slices_rows(tmp_path, tiny_model, attention):
    recipe = recipe_of(tmp_path, tiny_model, model={"attnImplementation": attention})
    tracer, maker = Tracer(recipe, False, tmp_path), RowMaker(recipe, 512, 1, [])
    few, many = (max(each.activations for each in tracer.trace(maker.rows(rows))) for rows in (8, 32))
    assert tracer.layout.flat
    assert many <= 4 * few


@pytest.mark.parametrize(
    ("method", "args", "flat"),
    [
        ("kto", {}, True),
        ("kto", {"padding_free": False}, False),
        ("sft", {"torch_compile": True}, False),
        ("sft", {"neftune_noise_alpha": 5}, False),
        ("sft", {"label_smoothing_factor": 0.1}, False),
        ("dpo", {"label_smoothing_factor": 0.1}, True),
    ],
)
def test_settings_that_need_padding_get_it(tmp_path, tiny_model, method, args, flat):
    recipe = recipe_of(tmp_path, tiny_model, method=method, training={"args": args})
    assert not list(recipe.misspelt_args())
    assert bool(wants_flat(recipe) and not why_not_flat(recipe, model_of("llama"))) == flat


def test_a_rope_that_a_long_row_would_switch_for_its_neighbours_gets_padding(tmp_path, tiny_model):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 4096}
    model = model_of("phi3", rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0} | factors)
    short, long = (recipe_of(tmp_path, tiny_model, training={"maxLength": each}) for each in (4096, 4097))
    assert why_not_flat(short, model) is None
    assert "a row of over 4,096 tokens" in why_not_flat(long, model)


def test_a_routers_loss_leaves_out_the_padding_of_a_flat_slice():
    model, ids = model_of("mixtral"), torch.arange(3, 23).view(2, 10)
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), "output_router_logits": True}
    with laid_flat(model, multiple=64):
        flat = model(**inputs, fused_lm_head=True).aux_loss
    assert flat.item() == pytest.approx(model(**inputs, fused_lm_head=True).aux_loss.item(), rel=1e-5)


FAILS_WHEN_FLAT = """
def refuse(module, args, options):
    if "seq_idx" in options:
        raise TypeError("an unexpected argument")

self.model.layers[1].self_attn.register_forward_pre_hook(refuse, with_kwargs=True)
"""
LEAKS = "self.model.embed_tokens.register_forward_hook(lambda _, __, it: it + it.cumsum(1))"


@pytest.mark.parametrize(
    ("fault", "strategy", "reason"),
    [
        (LEAKS, "ddp", "without padding, the model lets a row see the one before"),
        (FAILS_WHEN_FLAT, "fsdp", "the model fails on rows that lie end to end (TypeError: an unexpected argument)"),
        pytest.param(FAILS_WHEN_FLAT, "deepspeed", "the model fails on rows", marks=pytest.mark.exhaustive),
    ],
    ids=["leaks", "fails-fsdp", "fails-zero3"],
)
def test_a_job_whose_model_fails_the_test_says_so_and_pads(job, fault, strategy, reason):
    rows = tiny.prompt_rows(8)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.faulty_model(job.model, job.folder / "odd", "pass", on_load=fault)
    distributed = {"strategy": strategy, "processesPerNode": 2}
    job.run(model=faulty.remote(model), training={"batchSize": 4}, distributed=distributed)

    (warning,) = job.status["warnings"]  # and none about the export, which has the model's own code
    assert warning.startswith(f"Slices are padded, which is slower: {reason}")
    assert job.status["paddedTokens"] > job.status["tokens"]
    if fault is FAILS_WHEN_FLAT:
        before, expected = plain_trl(job.model, rows, 4)
        assert_same_training(read_result(job.output), expected, before)


def test_a_flat_slice_is_padded_only_to_the_multiple_that_the_user_asks_for(job):
    rows = tiny.token_rows([50, 30, 25, 10])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"batchSize": 4, "tokenBudget": 100, "args": {"pad_to_multiple_of": 32}})
    assert (job.status["tokens"], job.status["paddedTokens"]) == (115, 128)
    before, expected = plain_trl(job.model, rows, 4)
    assert_same_training(read_result(job.output), expected, before)
