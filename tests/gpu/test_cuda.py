"""The CUDA paths. Run with -rP to see the allocator's own messages."""

import json
import textwrap
import urllib.request

import pytest
import torch

from support import faulty, tiny
from support.cluster import samples
from support.jobs import oversized
from support.local import LocalJob, free_port, wait_for
from support.reference import assert_close_to_the_cpu, plain_trl, read_result

LATE = {"rehearse": False}


def print_oom_messages(job):
    print(*(line for line in job.logs.splitlines() if "out of memory" in line), sep="\n")


@pytest.mark.needs_cuda
def test_a_real_oom_under_a_memory_fraction_is_recovered(job):
    # Eager attention holds several tensors of 128 MiB for each long row.
    rows = tiny.token_rows([16] * 24 + [2048] * 8 + [16] * 5)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(
        model={"attnImplementation": "eager"},
        training=oversized(padded=True, batchSize=8, saveSteps=2),
        deviceMemoryLimit="2560Mi",
        recovery=LATE,
    )
    print_oom_messages(job)
    last = job.status["attempts"][-1]
    assert job.recoveries[0]["cause"] in ("gpu_oom_capacity", "gpu_oom_fragmentation")
    assert set(job.relaunches) <= {("gpu_oom_fragmentation", "expandableSegments")}
    assert (job.recoveries[0]["failedAtStep"], job.status["stepsLost"], job.status["truncatedTokens"]) == (4, 0, 0)
    assert last["settings"]["tokenBudget"] < 8 * 2048
    assert_close_to_the_cpu(job, rows, 8)


def cuda_hook(job, code):
    return faulty.faulty_model(job.model, job.folder / "hooked", f"exec({textwrap.dedent(code)!r})")


@pytest.mark.needs_cuda
def test_real_fragmentation_is_cured_by_expandable_segments(job):
    # Each 256 MiB segment is pinned by 16 MiB that stay in use, so the cache can neither free nor join them.
    # Expandable segments give back the pages in between.
    model = cuda_hook(
        job,
        """
        def take(mebibytes):
            import torch
            return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device="cuda")

        held = []
        for _ in range(12):
            take(256)
            held += [take(240), take(16)]
        del held[::2]
        take(1536)
        """,
    )
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16, faulty.TRIGGER_LENGTH]))
    job.run(
        model={"name": str(model), "trustRemoteCode": True},
        training={"batchSize": 1, "args": {"pad_to_multiple_of": 1}},
        deviceMemoryLimit="4Gi",
        env=[{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:False"}],
        recovery=LATE,
    )
    print_oom_messages(job)
    first, second = job.status["attempts"]
    assert (first["cause"], first["remedy"]) == ("gpu_oom_fragmentation", "expandableSegments")
    assert second["settings"] == first["settings"] | {"expandableSegments": True}


@pytest.mark.needs_cuda
def test_a_leak_on_the_gpu_is_restarted_before_it_runs_out(job):
    rows = tiny.token_rows([faulty.TRIGGER_LENGTH] * 60)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    leak = "KEPT.append(torch.ones(5 * 2**20, device='cuda')); time.sleep(0.1)"
    model = faulty.remote(faulty.faulty_model(job.model, job.folder / "leaking", leak))
    job.run(model=model, training={"batchSize": 1}, deviceMemoryLimit="1Gi")
    assert (job.relaunches, job.recoveries, job.status["stepsLost"]) == ([("memory_leak", None)], [], 0)
    assert_close_to_the_cpu(job, rows, 1)


@pytest.mark.needs_cuda
def test_the_guard_serves_the_figures_that_torch_gives(job):
    # The model stops at the start of a slice, just after the heartbeat, and writes down what torch says there.
    note, release = job.folder / "torch.json", job.folder / "release"
    model = cuda_hook(
        job,
        f"""
        import json, pathlib, time
        free, total = torch.cuda.mem_get_info()
        pathlib.Path({str(note)!r}).write_text(json.dumps({{
            "memory_allocated": torch.cuda.memory_allocated(),
            "memory_reserved": torch.cuda.memory_reserved(),
            "device_memory_capacity": total,
        }}))
        while not pathlib.Path({str(release)!r}).exists():
            time.sleep(0.1)
        """,
    )
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16, 16, faulty.TRIGGER_LENGTH]))
    port = free_port()
    training = {"batchSize": 1, "args": {"pad_to_multiple_of": 1}}  # on some cards TRL would pad short rows to 128
    spec = {"model": {"name": str(model), "trustRemoteCode": True}, "training": training, "recovery": LATE}
    process = job.start("--metrics-port", str(port), deviceMemoryLimit="2Gi", **spec)

    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            found = {name: value for (name, *_), value in samples(response.read().decode()).items()}
        return found["tuneguard_step"] == 2 and found

    try:
        expected = json.loads(wait_for(lambda: note.exists() and note.read_text()))
        served = wait_for(scrape, 10)
    finally:
        release.touch()
        job.finish(process)
    print(expected, served)
    for name in ("memory_allocated", "memory_reserved"):
        assert served[f"tuneguard_{name}_bytes"] == pytest.approx(expected[name], abs=2 * 2**20), name
    floor, step_peak = served["tuneguard_memory_floor_bytes"], served["tuneguard_memory_step_peak_bytes"]
    assert floor == pytest.approx(expected["memory_allocated"], abs=2 * 2**20)
    assert floor < step_peak <= served["tuneguard_memory_peak_bytes"] <= expected["memory_reserved"]
    assert served["tuneguard_memory_limit_bytes"] == 2 * 2**30
    # NVML counts the driver's own share of the card too.
    assert served["tuneguard_device_memory_capacity_bytes"] == pytest.approx(
        expected["device_memory_capacity"], rel=0.1
    )
    assert served["tuneguard_device_memory_used_bytes"] > expected["memory_reserved"]


@pytest.mark.parametrize(
    "distributed",
    [{"strategy": "fsdp"}, {"strategy": "deepspeed", "zeroStage": 2}, {"strategy": "deepspeed", "zeroStage": 3}],
    ids=["fsdp", "zero2", "zero3"],
)
def test_one_rank_over_nccl_equals_plain_trl(job, distributed):
    rows = tiny.prompt_rows(21)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"batchSize": 8, "microBatchSize": 3}, distributed=distributed)
    assert_close_to_the_cpu(job, rows, 8)


def test_a_checkpoint_moves_between_strategies_and_between_the_gpu_and_the_host(job):
    zero = {"strategy": "deepspeed"}
    legs = [{}, {"strategy": "fsdp", "offload": True}, zero | {"zeroStage": 2}, zero | {"offload": True}, {}]
    rows = tiny.token_rows([faulty.TRIGGER_LENGTH] * 4 * len(legs))
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.remote(faulty.short_winded_model(job.model, job.folder / "short-winded"))
    job.run_in_legs(legs, model=model, training={"batchSize": 2, "saveSteps": 1})
    assert_close_to_the_cpu(job, rows, 2)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
@pytest.mark.needs_cuda
def test_an_optimizer_that_does_not_fit_is_offloaded(job, strategy):
    # 520 MiB of weights: the cap holds them and their gradients, but not Adam's state as well.
    job.model = tiny.make_model(job.folder / "large", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    rows = tiny.token_rows([16] * 8)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(training={"batchSize": 4}, distributed={"strategy": strategy}, deviceMemoryLimit="1450Mi")
    print_oom_messages(job)
    assert "offload" in [remedy for _, remedy in job.relaunches]
    assert_close_to_the_cpu(job, rows, 4)


@pytest.mark.needs_cuda
def test_a_long_row_trains_whole_with_tiles_and_its_activations_on_the_host(job):
    # 240 MiB of weights. For the long row, one MLP holds several tensors of 256 MiB, and the layers' inputs take 1 GiB.
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 32, "max_position_embeddings": 2**15}
    job.model = tiny.make_model(job.folder / "deep", **sizes)
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16, 2**15]))
    remedies = ["activationCheckpointing", "tileLayers", "offloadActivations"]
    spec = {"lora": {"dropout": 0}, "training": {"batchSize": 1, "maxLength": 2**15}}
    roomy = LocalJob(job.folder / "roomy", job.model, gpu=True)
    roomy.folder.mkdir()
    roomy.run(**spec, dataset={"train": "../train.jsonl"})
    job.run(**spec, deviceMemoryLimit="1400Mi", recovery={"remedies": remedies})
    print_oom_messages(job)
    assert [remedy for _, remedy in job.relaunches] == remedies[1:]
    norms = [read_result(each.output).logged("grad_norm") for each in (job, roomy)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP shards bytes only from torch 2.13 on")
@pytest.mark.parametrize("offload", [False, True])
def test_qlora_under_fsdp_trains_as_it_does_unsharded(job, offload):
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(16))
    spec = {"model": {"quantization": "4bit", "dtype": "bfloat16"}, "lora": {"dropout": 0}}
    whole = LocalJob(job.folder / "whole", job.model, gpu=job.gpu)
    whole.folder.mkdir()
    whole.run(**spec, dataset={"train": "../train.jsonl"})
    job.run(**spec, distributed={"strategy": "fsdp", "offload": offload}, export={"merge": True})
    for key, tolerance in ("loss", 1e-3), ("grad_norm", 2e-2):
        found, expected = (read_result(each.output).logged(key) for each in (job, whole))
        assert found == pytest.approx(expected, rel=tolerance)
    assert job.logs.count("answers as the trained one does") == 2


def test_float16_that_overflows_gives_way_to_bfloat16(job):
    rows = tiny.token_rows([16] * 16 + [faulty.TRIGGER_LENGTH] * 44)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    training = {"batchSize": 2, "saveSteps": 4, "args": {"pad_to_multiple_of": 1}}
    model = faulty.overflowing_model(job.model, job.folder / "overflowing")
    job.run(model=faulty.remote(model, dtype="float16"), training=training)
    assert (job.relaunches, job.status["attempts"][1]["resumedFromStep"]) == ([("diverged", "bf16")], 8)


@pytest.mark.needs_cuda
def test_auto_trains_in_bfloat16_where_the_card_has_it(job):
    import torch

    rows = tiny.prompt_rows(16)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(model={"dtype": "auto"}, distributed={"strategy": "fsdp"})
    result = read_result(job.output)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float32
    assert {tensor.dtype for tensor in result.weights.values()} == {dtype}
    assert result.logged("loss") == pytest.approx(plain_trl(job.model, rows, 8)[1].logged("loss"), rel=0.01)
