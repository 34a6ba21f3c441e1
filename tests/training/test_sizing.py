"""Slices are as large as memory allows, and recompute only where they must."""

import functools
import json
import re

import pytest

from support import faulty, tiny
from support.local import TUNEGUARD
from support.methods import LORA
from support.reference import assert_same_training, plain_trl, read_result

pytestmark = pytest.mark.usefixtures("unpatched_trl")

LIMIT, LONG = "260Mi", 700
# One rank of two would get the long row and, in the next step, all the rows that are not short.
ROWS = tiny.token_rows([LONG, *[60] * 15, *[190] * 8, *[20] * 8, *[30] * 3])
COUNT_PASSES = """
def note(module, args):
    if torch.is_grad_enabled():
        print("pass of", args[0].shape[1])

self.model.layers[0].mlp.register_forward_pre_hook(note)
"""


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its activations take about 0.45 MiB a token, and 0.2 MiB if they are recomputed."""
    return tiny.make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, intermediate_size=2048)


@functools.cache
def reference(model):
    return plain_trl(model, ROWS, 16, per_device_train_batch_size=2, gradient_accumulation_steps=8)


def run(job, model, rows, fault="pass", on_load="", **spec):
    tiny.write_rows(job.folder / "train.jsonl", rows)
    job.run(model=faulty.remote(faulty.faulty_model(model, job.folder / "watched", fault, on_load)), **spec)
    return job.status["attempts"][-1]["settings"]


def passes(job):
    return [int(each) for each in re.findall(r"pass of (\d+)", job.logs)]


@pytest.mark.parametrize(
    "distributed",
    [
        pytest.param({}, id="one-process"),
        pytest.param({"strategy": "fsdp", "processesPerNode": 2}, id="fsdp"),
        pytest.param({"strategy": "deepspeed", "processesPerNode": 2}, id="zero3"),
        pytest.param({"processesPerNode": 2}, id="ddp", marks=pytest.mark.exhaustive),
        pytest.param(
            {"strategy": "deepspeed", "zeroStage": 2, "processesPerNode": 2}, id="zero2", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_job_starts_at_the_size_that_plan_gives_and_never_runs_out(job, deep, distributed):
    spec = {"training": {"batchSize": 16}, "distributed": distributed, "deviceMemoryLimit": LIMIT}
    settings = run(job, deep, ROWS, on_load=COUNT_PASSES, recovery={"rehearse": False}, **spec)

    assert (job.relaunches, job.recoveries, job.status.get("warnings")) == ([], [], None)
    assert 190 < settings["recomputeAbove"] < LONG < settings["tokenBudget"]
    # Only the round with the long row goes through the layers twice.
    tokens = sum(len(row["input_ids"]) for row in ROWS)
    assert tokens + LONG <= sum(passes(job)) <= tokens + LONG + 15 * 60
    assert job.status["tokens"] == job.status["paddedTokens"] == tokens
    before, expected = reference(deep)
    assert_same_training(read_result(job.output), expected, before)
    assert all((each.waiting_seconds > 0) == bool(distributed) for each in job.steps)

    if not distributed:
        plan = json.loads(job.call([TUNEGUARD, "plan", job.folder / "job.yaml", "--json", "--model", deep]).printed)
        assert (plan["tokenBudget"], plan["recomputeAbove"]) == (settings["tokenBudget"], settings["recomputeAbove"])
        assert (plan["fits"], plan["flat"]) == (True, True)


@pytest.mark.parametrize(("checkpointing", "times"), [(None, 1), (True, 2)])
def test_with_memory_to_spare_nothing_is_recomputed_unless_the_user_asks(job, checkpointing, times):
    training = {"batchSize": 3, "args": {} if checkpointing is None else {"activation_checkpointing": checkpointing}}
    run(job, job.model, tiny.token_rows([40, 20, 10] * 2), on_load=COUNT_PASSES, training=training)
    assert passes(job) == [70] * 3 * times  # the rehearsal, and two steps


def test_the_rehearsal_corrects_a_plan_that_is_too_hopeful(job, deep):
    # For a moment, a slice of 400 tokens takes all but 4 MiB of what there is.
    unseen = """
    import psutil, resource
    free = resource.getrlimit(resource.RLIMIT_DATA)[0] - psutil.Process().memory_info().data
    torch.ones((free - 4 * 2**20) * args[0].shape[1] // 400, dtype=torch.uint8)
    """
    spec = {"training": {"batchSize": 40}, "deviceMemoryLimit": LIMIT}
    settings = run(job, deep, tiny.token_rows([50] * 40), unseen, **spec)
    first, corrected = (int(each) for each in re.findall(r"only above (\d+)", job.logs))
    assert (job.recoveries, settings["recomputeAbove"]) == ([], corrected)
    assert 0.7 * first < corrected < first


def test_a_row_that_runs_out_with_its_activations_recomputes_them(job, deep):
    rows = tiny.token_rows([20, 400, 20])
    hog = "if not KEPT: KEPT.append(torch.ones(100 * 2**20, dtype=torch.uint8))"
    spec = {"training": {"batchSize": 1}, "deviceMemoryLimit": LIMIT, "recovery": {"rehearse": False}}
    settings = run(job, deep, rows, hog, **spec)
    assert [each["message"] for each in job.recoveries] == [
        "Out of memory at step 2 in a slice of 1 x 400 tokens. "
        "Running the step again with activation checkpointing in slices of more than 200 tokens."
    ]
    assert (settings["recomputeAbove"], job.status["truncatedTokens"]) == (200, 0)
    before, expected = plain_trl(deep, rows, 1)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize("passing", [True, False])
def test_a_lowered_budget_rises_again_only_once_the_memory_is_back(job, passing):
    # The loss takes 128 KiB a token, so a step takes 100 MiB.
    rows = tiny.token_rows([100] * 8 * 14)
    hog = f"""
    module.passes = getattr(module, "passes", 0) + 1
    if module.passes == 2:
        KEPT.append(torch.ones(110 * 2**20, dtype=torch.uint8))
    if module.passes == 8 and {passing}:
        KEPT.clear()
    """
    spec = {"training": {"batchSize": 8}, "deviceMemoryLimit": "200Mi", "recovery": {"rehearse": False}}
    settings = run(job, job.model, rows, hog, **spec)
    assert [(each["failedAtStep"], each["remedy"]) for each in job.recoveries] == [(2, "reduceBatch")]
    assert [each.slice.rows for each in job.steps] == [8] + [4] * 11 + [8 if passing else 4] * 2
    assert (settings["tokenBudget"] == 800) == passing
    before, expected = plain_trl(job.model, rows, 8)
    assert_same_training(read_result(job.output), expected, before)


def test_a_model_that_cannot_be_traced_still_trains_and_says_so(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([20] * 2))
    model = faulty.faulty_model(job.model, job.folder / "odd", "pass")
    with (model / "faulty.py").open("a") as code:
        code.write("\nif IN_TRACE:\n    os.abort()\n")
    job.run(model=faulty.remote(model))
    assert "memory cannot be predicted" in job.status["warnings"][0]
    assert "recomputeAbove" not in job.status["attempts"][0]["settings"]


NOTE_COLLECTIVES = """
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def noting(tensor, *args, reduce=dist.all_reduce, **options):
    if tensor.numel() > 1000 and dist.get_rank() == 0:
        print("reduced across nodes")
    return reduce(tensor, *args, **options)

def wrap(wrapper, *args, build=DistributedDataParallel.__init__, **options):
    print("searching for unused weights:", options.get("find_unused_parameters", False))
    build(wrapper, *args, **options)

dist.all_reduce, DistributedDataParallel.__init__ = noting, wrap
"""


def test_hybrid_sharding_reduces_across_nodes_once_a_step(job):
    rows, distributed = tiny.token_rows([20] * 24), {"strategy": "fsdp", "sharding": "hybrid", "nodes": 2}
    spec = {"training": {"batchSize": 12, "microBatchSize": 1}, "recovery": {"rehearse": False}}
    run(job, job.model, rows, on_load=NOTE_COLLECTIVES, distributed=distributed | {"processesPerNode": 2}, **spec)
    assert job.logs.count("reduced across nodes") == 2 * 3  # steps, and two layers with the rest of the model
    before, expected = plain_trl(job.model, rows, 12)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize("has_unused", [False, True])
def test_ddp_searches_for_unused_adapters_only_where_there_are_some(job, has_unused):
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([20] * 8))
    model = faulty.faulty_model(job.model, job.folder / "noting", "pass", NOTE_COLLECTIVES)
    with (model / "faulty.py").open("a") as code:
        code.write("        self.tower = torch.nn.Linear(8, 8)\n" * has_unused)
    job.run(model=faulty.remote(model), lora=LORA, training={"batchSize": 4}, distributed={"processesPerNode": 2})
    assert set(re.findall(r"unused weights: (\w+)", job.logs)) == {str(has_unused)}


def test_a_float32_adapter_takes_its_input_as_it_comes(job):
    note = """
    def note(module, args):
        adapter = module.down_proj.lora_A.default
        adapter.register_forward_pre_hook(lambda _, given: print("the adapter gets", given[0].dtype))

    self.model.layers[0].mlp.register_forward_pre_hook(note)
    """
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([20] * 2))
    model = faulty.faulty_model(job.model, job.folder / "noting", "pass", note)
    job.run(model=faulty.remote(model, dtype="bfloat16"), lora=LORA)
    assert set(re.findall(r"the adapter gets (\S+)", job.logs.partition("train_runtime")[0])) == {"torch.bfloat16"}


@pytest.mark.parametrize(("limit", "is_thrifty"), [("1000Mi", False), ("760Mi", True)])
def test_under_a_limit_on_resident_memory_there_is_room_for_what_malloc_holds(job, deep, limit, is_thrifty):
    tiny.write_rows(job.folder / "train.jsonl", ROWS)
    job.run(model={"name": str(deep)}, training={"batchSize": 16}, resources={"limits": {"memory": limit}})
    assert (job.relaunches, job.status["attempts"][0]["settings"]["recomputeAbove"] < LONG) == ([], True)
    assert ("returns each freed tensor" in job.logs) == is_thrifty
