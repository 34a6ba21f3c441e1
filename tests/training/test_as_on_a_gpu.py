"""What only a GPU sets off. The model's own code makes the libraries take the path that they would take there."""

import json
import os
import resource
import subprocess

import pytest
import yaml

from support import faulty, tiny
from support.evidence import MIG_OOM, QUANTIZED_DOES_NOT_FIT, cuda_oom
from support.jobs import manifest, script_spec
from support.local import TUNEGUARD
from support.methods import LORA
from support.no_network import NoNetwork
from support.reference import assert_same_training, plain_trl, read_result

LATE = {"rehearse": False}
MIG = {"limits": {"nvidia.com/mig-1g.10gb": 1}}

KERNELS_SEE_CUDA = """
from transformers.integrations import hub_kernels
hub_kernels.get_device_type = lambda device: "cuda"
torch.cuda.get_device_capability = lambda device=None: (9, 0)
"""


def test_a_job_with_a_local_model_touches_no_network_unless_it_asks_for_kernels(job):
    network = NoNetwork(job.folder)
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(8))
    model = faulty.faulty_model(job.model, job.folder / "on-cuda", "pass", on_load=KERNELS_SEE_CUDA)
    spec = {"model": faulty.remote(model, quantization="4bit"), "lora": LORA, "export": {"merge": True}}
    job.run(**spec, env=network.env())
    assert (network.hosts, "kernels" in job.logs) == (set(), False)

    job.folder = job.folder / "asking"
    job.folder.mkdir()
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(8))
    job.run(expect=2, model=faulty.remote(model), env=network.env(USE_HUB_KERNELS="1"))
    assert network.hosts == {"hub.invalid"}


def test_plan_neither_fetches_kernels_nor_warns_of_them(tmp_path):
    network = NoNetwork(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "mamba", "num_hidden_layers": 1}))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest(training={"maxLength": 8})))
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    command = [TUNEGUARD, "plan", tmp_path / "job.yaml", "--device", "gpu"]
    result = subprocess.run(command, env=environment | network.variables, capture_output=True, text=True, check=True)
    assert (network.hosts, result.stderr) == (set(), "")


AS_ON_AN_H100 = """
import trl
build = trl.SFTTrainer.__init__

def with_auto_left_to_the_trainer(trainer, *args, **options):
    options["args"].pad_to_multiple_of = "auto"
    build(trainer, *args, **options)

trl.SFTTrainer.__init__ = with_auto_left_to_the_trainer
"""


def test_the_token_budget_counts_what_trl_really_pads(job):
    rows = tiny.token_rows([16] * 7 + [130])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.faulty_model(job.model, job.folder / "h100", "print('fed', *args[0].shape)", on_load=AS_ON_AN_H100)
    training = {"tokenBudget": 400, "args": {"pad_to_multiple_of": "auto", "padding_free": False}}
    job.run(model=faulty.remote(model), training=training, recovery=LATE)

    fed = [[int(each) for each in line.split()[1:]] for line in job.logs.splitlines() if line.startswith("fed ")]
    assert sorted(fed) == [[1, 256], [2, 128], [2, 128], [3, 128]]
    result = read_result(job.output)
    assert result.logged("padded_tokens") == [256 + 7 * 128]
    before, expected = plain_trl(job.model, rows, 8)
    assert_same_training(result, expected, before)


# On a GPU, what torch reads the checkpoint into is a copy in host memory.
COUNT_STATES_ON_THE_DEVICE = """
import weakref
from torch.distributed.checkpoint import state_dict
from torch.utils._pytree import tree_leaves, tree_map_only

zeros = []

def to_the_host(tensors):
    if "param_groups" in tensors:
        zeros[:] = [weakref.ref(each) for each in tree_leaves(tensors) if torch.is_tensor(each)]
    return tree_map_only(torch.Tensor, torch.clone, tensors)

def to_the_device(*args, place=torch.optim.Optimizer._process_value_according_to_param_policy):
    print("zeros left:", sum(each() is not None for each in zeros), "of", len(zeros))
    return place(*args)

state_dict._offload_state_dict_to_cpu = to_the_host
torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(to_the_device)
"""


def test_fsdp_recovers_on_a_mig_instance_and_resumes_with_one_optimizer_state(job):
    rows, eval_rows = tiny.token_rows([16] * 8 + [faulty.TRIGGER_LENGTH] * 4), tiny.token_rows([16] * 2)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    tiny.write_rows(job.folder / "eval.jsonl", eval_rows)
    fault = f"if args[0].shape[1] > {faulty.TRIGGER_LENGTH}: raise RuntimeError({MIG_OOM!r})"
    model = faulty.faulty_model(job.model, job.folder / "mig", fault, on_load=COUNT_STATES_ON_THE_DEVICE)
    # Each step follows a save and an evaluation. With this optimizer, it is torch that writes and reads the checkpoint.
    args = {"eval_steps": 1, "optim": "rmsprop"}
    job.run(
        model=faulty.remote(model),
        dataset={"eval": "eval.jsonl"},
        training={"batchSize": 4, "saveSteps": 1, "args": args},
        distributed={"strategy": "fsdp", "processesPerNode": 2},
        recovery=LATE,
    )
    assert (job.relaunches, job.status["attempts"][1]["resumedFromStep"]) == ([("gpu_oom_capacity", "reduceBatch")], 2)
    assert {line.partition("zeros left: ")[2] for line in job.logs.splitlines() if "zeros left" in line} == {"0 of 40"}
    before, expected = plain_trl(job.model, rows, 4, optim="rmsprop")
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize(
    ("statement", "on_load", "cause"),
    [
        (f"raise torch.OutOfMemoryError({cuda_oom()!r})", "pass", "gpu_oom_capacity"),
        ("pass", f"raise ValueError({QUANTIZED_DOES_NOT_FIT!r})", "gpu_oom_load"),
    ],
    ids=["forward", "load"],
)
def test_offload_comes_before_truncation(job, statement, on_load, cause):
    rows = tiny.token_rows([16, faulty.TRIGGER_LENGTH])
    tiny.write_rows(job.folder / "train.jsonl", rows)
    statement, on_load = (f"if 'offload' not in ATTEMPT['settings']: {each}" for each in (statement, on_load))
    job.run(
        model=faulty.remote(faulty.faulty_model(job.model, job.folder / "tight", statement, on_load)),
        training={"batchSize": 1},
        distributed={"strategy": "fsdp"},
        recovery={"remedies": ["offload", "truncate"], "minLength": 20},
    )
    assert (job.relaunches, job.status["truncatedTokens"]) == ([(cause, "offload")], 0)
    before, expected = plain_trl(job.model, rows, 1)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_offload_can_be_asked_for(job, strategy):
    rows = tiny.token_rows([16, faulty.TRIGGER_LENGTH] * 2)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    model = faulty.faulty_model(job.model, job.folder / "noting", faulty.NOTE_OFFLOAD)
    job.run(model=faulty.remote(model), training={"batchSize": 2}, distributed={"strategy": strategy, "offload": True})
    (attempt,) = job.status["attempts"]
    assert (attempt["settings"]["offload"], "offloading in attempt 1" in job.logs) == (True, True)
    before, expected = plain_trl(job.model, rows, 2)
    assert_same_training(read_result(job.output), expected, before)


@pytest.mark.parametrize("spec", [{}, script_spec()], ids=["built-in", "script"])
def test_a_job_that_asks_for_a_gpu_does_not_train_on_the_cpu(job, spec):
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(2))
    (job.folder / "train.py").write_text("print('training on whatever there is')")
    job.run(expect=2, resources=MIG, **spec | ({"training": None} if spec else {}))
    assert "The job asks for nvidia.com/mig-1g.10gb, but torch" in job.status["message"]
    assert "finds no GPU" in job.status["message"]
    assert (job.status["step"], "training on" in job.logs) == (0, False)


def test_a_device_of_an_unknown_kind_is_not_passed_over_in_silence(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.prompt_rows(2))
    job.run(resources={"limits": {"example.com/card": 1}})
    assert job.printed.count("The job asks for example.com/card, but torch finds no GPU there") == 1
    assert json.loads((job.output / "facts/attempt-1.json").read_text())["device"].startswith("CPU")


NOTE_THE_HEAD = """
from trl.kernels import ChunkedLogProbFunction as loss

def noting(*args, apply=loss.apply):
    print("the head is a", type(self.lm_head.weight).__name__)
    return apply(*args)

loss.apply = noting
"""


def test_an_offloaded_head_that_is_not_tied_is_gathered_for_the_loss(job):
    job.model = tiny.make_model(job.folder / "untied", tie_word_embeddings=False)
    rows = tiny.prompt_rows(16)
    tiny.write_rows(job.folder / "train.jsonl", rows)
    tiny.write_rows(job.folder / "eval.jsonl", rows[:2])
    job.run(
        model=faulty.remote(faulty.faulty_model(job.model, job.folder / "noting", "pass", NOTE_THE_HEAD)),
        lora=LORA,
        dataset={"eval": "eval.jsonl"},
        training={"batchSize": 8, "saveSteps": 1, "args": {"eval_steps": 1}},
        distributed={"strategy": "fsdp", "processesPerNode": 2, "offload": True},
    )
    assert {line.split()[-1] for line in job.logs.splitlines() if "the head is a" in line} == {"Parameter"}
    before, expected = plain_trl(job.model, rows, 8, lora={"r": 4, "lora_alpha": 8})
    assert_same_training(read_result(job.output), expected, before)


def test_a_rank_may_lock_as_many_pages_as_its_container_allows(job):
    (job.folder / "train.py").write_text("import resource; print('locks', resource.getrlimit(resource.RLIMIT_MEMLOCK))")
    before = _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, most))
    try:
        job.run(**script_spec(training=None))
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert f"locks {(most, most)}" in job.logs
