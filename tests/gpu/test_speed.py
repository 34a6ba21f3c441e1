"""Flat slices, their sizes and the fused kernels, on CUDA."""

from importlib.util import find_spec

import pytest

from support import tiny
from support.reference import assert_close_to_the_cpu, plain_trl, read_result


@pytest.mark.needs_cuda
@pytest.mark.parametrize(("family", "calls"), [("llama", 2), ("gemma3_text", 1)])
def test_the_variable_length_kernel_gives_the_gradient_that_padding_does(monkeypatch, family, calls):
    import torch

    from support.flat import gap, model_of, why_padded
    from tuneguard_trainer.models.row_attention import varlen

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernel needs Ampere or later")
    model, seen, kernel = model_of(family).to("cuda", torch.bfloat16), [], varlen.varlen_attn
    assert why_padded(model, torch.bfloat16) is None
    monkeypatch.setattr(varlen, "varlen_attn", lambda *args, **options: seen.append(1) or kernel(*args, **options))
    print(apart := gap(model))
    assert apart < 0.05  # a few roundings of bfloat16, where a row that saw another would be off by about 1
    assert len(seen) == calls


def test_a_job_is_traced_beside_its_device_and_never_runs_out(job):
    rows = tiny.token_rows([16] * 8 + [1500] * 8)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(model={"attnImplementation": "eager"}, training={"batchSize": 8}, deviceMemoryLimit="900Mi")
    print(*(line for line in job.logs.splitlines() if "A slice holds" in line), sep="\n")
    settings = job.status["attempts"][0]["settings"]
    assert (job.relaunches, job.recoveries, "warnings" in job.status) == ([], [], False)
    assert 16 * 8 < settings["recomputeAbove"] <= settings["tokenBudget"] < 8 * 1500
    assert (settings["expandableSegments"], job.status["paddedTokens"]) == (job.gpu, job.status["tokens"])
    assert_close_to_the_cpu(job, rows, 8)


@pytest.mark.needs_cuda
def test_nvml_answers_for_the_card():
    import torch

    from tuneguard_trainer.runtime.card import CardWatch, nvml_handle

    print(card := CardWatch(nvml_handle(torch.device("cuda", 0))).read())
    assert 0 <= card.utilization <= 1
    assert not card.xid_errors


@pytest.mark.needs_cuda
@pytest.mark.parametrize(
    ("package", "spec"),
    [
        ("liger_kernel", {"training": {"args": {"use_liger_kernel": True}}}),
        ("flash_attn", {"model": {"attnImplementation": "flash_attention_2", "dtype": "bfloat16"}}),
    ],
)
def test_an_installed_kernel_trains_flat_slices(job, package, spec):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    rows = tiny.prompt_rows(16)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(**spec)
    assert job.status["paddedTokens"] == job.status["tokens"]
    expected = plain_trl(job.model, rows, 8)[1].logged("loss")
    assert read_result(job.output).logged("loss") == pytest.approx(expected, rel=0.01)
