"""The API server refuses a wrong job, and a local run refuses it in the same words."""

import json
from pathlib import Path

import pytest

from support.invalid_jobs import INVALID, MOVES
from support.jobs import manifest, merged
from tuneguard.api.base import BadInput
from tuneguard.api.edits import EDIT_RULES, UNSEEN_START_RULE, UPGRADE_RULE, refused_edits
from tuneguard.api.job import FineTuneJob
from tuneguard.api.status import Status
from tuneguard.api.validation import parse_job
from tuneguard.local.job_file import read_job_file

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/**/*.yaml"))


@pytest.mark.parametrize("case", INVALID)
def test_both_refuse_in_the_same_words(installed, case):
    job, expected = INVALID[case]
    with pytest.raises(BadInput) as local:
        parse_job(job)
    remote = installed.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(job), check=False)
    assert expected in remote
    # Only a local run can add a hint to the API server's words.
    assert str(local.value).partition("is invalid: ")[2].partition(". Did you mean ")[0] in remote


def as_the_server_reads(cluster, path):
    answer = json.loads(cluster.kubectl("create", "--dry-run=server", "-f", path, "-o", "jsonpath={.spec}"))
    return FineTuneJob.model_validate({"metadata": {"name": "job"}, "spec": answer}).spec


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_means_the_same_to_both(installed, path):
    assert as_the_server_reads(installed, path) == read_job_file(path)[0].spec


def test_yaml_scalars_mean_the_same_to_both(installed, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "apiVersion: tuneguard.dev/v1alpha1\nkind: FineTuneJob\nmetadata: {name: job}\nspec:\n"
        "  model: {name: m, revision: 2024-01-05}\n  export:\n  dataset: {train: t, shuffle: n}\n"
        "  training:\n    learningRate: 3e-5\n    maxSteps: 1e3\n"
        "    args: {adam_epsilon: 1e-8, eval_strategy: no, run_name: 1:30, seed: 010, eval_steps: 1_000, a: 09}\n"
    )
    spec = read_job_file(path)[0].spec
    assert spec.training.learning_rate == 3e-5
    assert as_the_server_reads(installed, path) == spec


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"], "q_proj", [], [3], 3, True, {"q_proj": 1}])
def test_both_take_the_word_all_linear_or_a_list_of_names(installed, targets):
    job = manifest(lora={"targetModules": targets})
    remote = installed.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(job), check=False)
    if targets in ("all-linear", ["q_proj"]):
        assert "created" in remote
        assert parse_job(job).spec.lora.target_modules in ([targets], targets)
    else:
        assert "spec.lora.targetModules" in remote
        with pytest.raises(BadInput, match=r"spec\.lora\.targetModules"):
            parse_job(job)


def with_a_checkpoint(cluster, job, **status):
    """The controller cannot read such a time, and so leaves the status alone."""
    cluster.apply(job := merged(job, {"spec": {"suspend": True}}))
    edition = {"locked": True, "startOver": 0}
    status = {"attempt": 1, "step": 0, "batchSize": 8, "edition": edition, "startTime": "0000-01-01T00:00:00Z"} | status
    patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
    cluster.kubectl("patch", "ftj", job["metadata"]["name"], *patch)
    return job


def tried(cluster, job, edit):
    return cluster.apply(merged(job, {"spec": edit}), "--dry-run=server", check=False)


FIXED = [
    {
        "method": "classification",
        "model": {"name": "b", "revision": "b", "dtype": "bfloat16", "masterWeights": False, "quantization": "4bit"}
        | {"trustRemoteCode": True, "chatTemplate": "b", "addTokens": ["b"], "problemType": "regression"},
        "lora": {"r": 2, "alpha": 2, "dropout": 0, "args": {"use_dora": True}},
        "dataset": {"train": None, "mix": [{"train": "b"}], "maxRows": 2, "columns": {"text": "b"}, "encoding": "b"}
        | {"shuffle": False, "eval": None, "evalFraction": 0.5},
        "training": {"batchSize": 2, "maxLength": 2, "learningRate": 2, "keepBest": False, "patience": 2},
        "storage": {"claimName": "b", "size": "2Gi", "storageClassName": "b", "accessModes": ["ReadWriteMany"]}
        | {"outputPath": "b"},
        "distributed": {"nodes": 2},
    },
    {"lora": {"targetModules": ["q_proj"]}, "resources": {"limits": {"nvidia.com/gpu": 2}}},
    {"lora": None, "training": {"args": {"seed": 2}}, "method": "grpo", "rewards": ["a.py:b"]},
]


def test_both_refuse_each_field_that_checkpoints_depend_on_and_only_once_there_is_one(cluster):
    training = {"args": {"seed": 1, "optim": "sgd"}, "keepBest": True}
    job = manifest("edited", lora={}, dataset={"eval": "e"}, training=training, distributed={"strategy": "fsdp"})
    cluster.apply(merged(job, {"spec": {"suspend": True}}))
    assert all("configured" in tried(cluster, job, edit) for edit in FIXED)

    job, named = with_a_checkpoint(cluster, job), set()
    for edit in FIXED:
        answer = tried(cluster, job, edit)
        refusals = refused_edits(parse_job(job).spec, parse_job(merged(job, {"spec": edit})).spec)
        refusals = [each.replace("args.seed", "args") for each in refusals]
        assert ([each for each in refusals if each not in answer], answer.count("Forbidden")) == ([], len(refusals))
        named |= {each.partition(":")[0] for each in refusals}
        assert "configured" in tried(cluster, job, edit | {"startOver": 1})
    assert named == {rule.field for rule in EDIT_RULES}

    free = {"saveSteps": 2, "keepCheckpoints": 3, "epochs": 0.5, "maxSteps": 2, "tokenBudget": 9, "microBatchSize": 1}
    assert "configured" in tried(cluster, job, {"training": free, "storage": {"adopt": True}, "retry": 1})
    cluster.apply(merged(job, {"spec": {"startOver": 1}}))
    assert UNSEEN_START_RULE.message in tried(cluster, job, {})


def test_both_let_a_job_that_has_succeeded_only_grow(cluster):
    job = with_a_checkpoint(cluster, manifest("grown"), phase="Succeeded", step=10)
    for training, count in (({"maxSteps": 9}, 1), ({"epochs": 0.5}, 1), ({"maxSteps": 11}, 0), ({"epochs": 2}, 0)):
        after = parse_job(merged(job, {"spec": {"training": training}})).spec
        refusals = refused_edits(parse_job(job).spec, after, Status(phase="Succeeded", step=10))
        assert len(refusals) == count
        assert next(iter(refusals), "configured") in tried(cluster, job, {"training": training})


@pytest.mark.parametrize("case", MOVES)
def test_both_let_the_same_jobs_move_to_other_ranks(cluster, case):
    spec, edit, is_allowed = MOVES[case]
    answer = tried(cluster, with_a_checkpoint(cluster, manifest(f"moved-{case}", **spec)), edit)
    assert ("configured" in answer, "tied to how they were sharded" in answer) == (is_allowed, not is_allowed)


def test_a_job_of_an_earlier_release_cannot_move_until_its_batch_size_is_recorded(cluster):
    def set_status(**status):
        patch = json.dumps({"status": status})
        cluster.kubectl("patch", "ftj", "earlier", "--subresource=status", "--type=merge", "-p", patch)

    job = manifest("earlier", suspend=True)
    cluster.apply(job)
    set_status(attempt=1, startTime="0000-01-01T00:00:00Z")  # the controller cannot read that, and so records nothing
    moved = merged(job, {"spec": {"distributed": {"nodes": 2}}})
    assert UPGRADE_RULE.message in cluster.apply(moved, check=False)
    set_status(batchSize=8)
    assert "configured" in cluster.apply(moved)
    cluster.kubectl("delete", "ftj", "earlier")


def test_an_edit_cannot_bring_in_millibytes_but_kubernetes_own_form_of_a_size_passes(cluster):
    job = manifest("sized", suspend=True)
    cluster.apply(job)
    cluster.kubectl("wait", "ftj/sized", "--for=condition=Suspended", "--timeout=30s")
    assert "thousandths of a byte" in tried(cluster, job, {"resources": {"limits": {"memory": "1300m"}}})
    assert "configured" in tried(cluster, job, {"resources": {"limits": {"memory": "1288490188800m", "cpu": "1300m"}}})


def test_kubectl_explains_a_field(installed):
    assert "Rows in one optimizer step" in installed.kubectl("explain", "ftj.spec.training.batchSize")
