"""Reports of real runs."""

from importlib.metadata import version

import pytest

from support import faulty, tiny
from support.folders import report
from support.jobs import script_spec
from support.local import LocalJob
from tuneguard.report.comparison import compare
from tuneguard.report.memory_charts import memory_charts
from tuneguard.report.run import read_run

SCRIPT_TRAINING = {"learningRate": None, "args": None}


def test_a_planted_cost_shows_at_equal_slices_and_each_failure_is_marked(tmp_path, tiny_model):
    fault = """
    if FIRST and args[0].shape[1] == 200: torch.empty(2**60, dtype=torch.uint8)
    if FIRST and args[0].shape[1] == 101: os.abort()
    if args[0].shape[1] == 800 and not KEPT: KEPT.append(torch.ones(64 * 2**20, dtype=torch.uint8))
    """
    models = {"before": tiny_model, "after": faulty.faulty_model(tiny_model, tmp_path / "faulty", fault)}
    for name, model in models.items():
        (folder := tmp_path / name).mkdir()
        tiny.write_rows(folder / "train.jsonl", tiny.token_rows([16, 16, 100, 100, 101, 16, 16, 900]))
        LocalJob(folder, model).run(
            model=faulty.remote(model),
            training={
                "batchSize": 2,
                "saveSteps": 2,
                "maxLength": 800,
                "tokenBudget": 800,
                "args": {"hub_token": "open-sesame", "activation_checkpointing": True},  # alike after a failure too
            },
            recovery={"rehearse": False},
        )
    before, after = tmp_path / "before/out", tmp_path / "after/out"
    page = report(before, after)

    assert "B needs more memory than A. For the largest slice that both ran, 1 x 800 tokens" in page.text
    assert f"model.name {models['before']} {models['after']}" in page.text
    assert "8 rows: median 16 tokens, 99th percentile 900, longest 900. Longer than maxLength: 1 row." in page.text
    assert "100.0% of the tokens that ran were the data's own" in page.text
    assert f"transformers {version('transformers')}" in page.text
    assert "sesame" not in page.html + "".join(path.read_text() for path in after.glob("facts/*"))
    run = read_run(after)
    assert sorted(rule.style for rule in memory_charts(run)[0].rules) == ["other", "recovered"]
    assert (run.options["lr_scheduler_type"], run.options["hub_token"]) == ("linear", "[hidden]")
    comparison = compare(read_run(before), run)
    assert (list(run.traces), run.device[:3], comparison.versions, comparison.options) == ([1, 2], "CPU", [], [])
    assert (comparison.pairs[0].after - comparison.pairs[0].before) / 2**20 == pytest.approx(64, abs=16)


def test_an_unchanged_script_has_host_memory_and_versions(job):
    (job.folder / "train.py").write_text("import os, time; time.sleep(1.2); exit('no entry for ' + os.environ['PIN'])")
    env = [{"name": "PIN", "value": "open-sesame"}]
    job.run(expect=1, **script_spec(training=SCRIPT_TRAINING, env=env, recovery={"maxAttempts": 1}))
    page = report(job.output)
    assert [chart.title for chart in memory_charts(read_run(job.output))] == ["Host memory"]
    assert "Versions Python 3." in page.text
    assert "no entry for [hidden]" in page.text
    assert "sesame" not in page.html + (job.output / "facts/attempt-1.json").read_text()


def test_facts_that_cannot_be_written_do_not_fail_the_job(job):
    tiny.write_rows(job.folder / "train.jsonl", tiny.token_rows([16]))
    job.output.mkdir()
    (job.output / "facts").touch()
    job.run()
    assert job.logs.count("The report will lack some facts of this attempt (FileExistsError).") == 1
    assert "The versions were not recorded" in report(job.output).text


def test_a_scripts_large_data_set_is_sampled_and_a_users_own_class_is_not_read():
    from types import SimpleNamespace

    from datasets import Dataset

    from tuneguard_trainer.engine.facts import script_lengths

    data = Dataset.from_dict({"input_ids": [[1] * (3 if n < 4000 else 70) for n in range(6000)]})
    found = script_lengths(SimpleNamespace(train_dataset=data, args=SimpleNamespace(max_length=65)))
    assert (found.sampled_from, found.median, found.longest) == (6000, 3, 70)
    assert [(each.above, each.up_to, each.rows) for each in found.bins] == [(2, 3, 3333), (65, 72, 1667)]
    assert script_lengths(SimpleNamespace(train_dataset=iter([]))) is None


@pytest.mark.exhaustive
def test_a_script_on_two_ranks_reports_its_trainers_options_and_rows(job):
    (job.folder / "train.py").write_text(f"""
import datasets, transformers, tuneguard_trainer
rows = datasets.Dataset.from_dict(dict.fromkeys(["input_ids", "labels"], [[5] * 12] * 8))
args = transformers.TrainingArguments("t", use_cpu=True, per_device_train_batch_size=2, hub_token="open-sesame")
model = transformers.AutoModelForCausalLM.from_pretrained({str(job.model)!r})
tuneguard_trainer.train(transformers.Trainer(model, args, train_dataset=rows))
""")
    job.run(**script_spec(training=SCRIPT_TRAINING, distributed={"processesPerNode": 2}))
    page = report(job.output)
    assert "8 rows, as the script's trainer holds them: median 12 tokens" in page.text
    assert "per_device_train_batch_size 2" in page.text
    assert "on the fullest of 2 ranks" in page.text
    assert "sesame" not in page.html
