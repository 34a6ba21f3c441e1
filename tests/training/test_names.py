"""Every field, flag and command that a message, an alert or a page names exists."""

import ast
import dataclasses
import json
import re
from functools import cache
from pathlib import Path

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

from tuneguard.api.crd import job_schema
from tuneguard.api.plan import Plan
from tuneguard.cli.main import app

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/tuneguard"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_TYPES = {"json", "jsonl", "md", "py", "yaml", "safetensors", "bin", "html", "pt"}
# Names that belong to other programs.
FOREIGN_WORDS = {
    "vGPU",
    "vLLM",
    "cuDNN",
    "cuBLAS",
    "kB",
    "camelCase",
    "appVersion",
    "oldSelf",
    "maxItems",
    "singleProcessOOMKill",
    "healthCheckExprs",
    "inProgress",
    "maxLimitRequestRatio",
}
POD_FIELDS = {"emptyDir", "hostPath", "runAsUser", "secretRef"}
FOREIGN_FLAGS = {
    "--master_port",
    "--shm-size",
    "--reset-then-reuse-values",
    "--api-key",
    "--server-side",
    "--api-versions",
}


def sentences(path):
    """A module's strings that are written for people. A pattern for another program's message is not."""
    strings = (node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant))
    return [
        each for each in strings if isinstance(each, str) and " " in each and not re.search(r"\\|\(\?|\(self", each)
    ]


def without_markup(text):
    return re.sub(r"{[{%].*?[%}]}|<.*?>", " ", text, flags=re.DOTALL)


def prose(value, key=""):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else ((key, each) for each in value)
        return [text for name, each in pairs for text in prose(each, name)]
    is_prose = key in ("summary", "description", "title", "content") and isinstance(value, str)
    return [without_markup(value)] if is_prose else []


def comments(path):
    return re.findall(r"(?:^| )# (.*)", path.read_text(), re.MULTILINE)


def texts():
    sources = [path for each in ("operator", "trainer-image") for path in (ROOT / each).rglob("*.py")]
    found = {path: sentences(path) for path in sources if path.parent.name != "logs" or path.stem == "advice"}
    found |= {path: prose(json.loads(path.read_text())) for path in CHART.glob("files/*/*.json")}
    found |= {path: comments(path) for path in (CHART / "values.yaml", *ROOT.glob("examples/**/*.yaml"))}
    templates = [CHART / "templates/NOTES.txt", *ROOT.glob("operator/tuneguard/report/templates/*.html")]
    found |= {path: [without_markup(path.read_text())] for path in templates}
    found |= {path: [path.read_text()] for path in PAGES}
    from tuneguard.logs.signs import SIGNS

    found[ROOT / "operator/tuneguard/logs/signs.py"] = [sign.advice for sign in SIGNS if sign.advice]
    return {str(path.relative_to(ROOT)): "\n".join(each) for path, each in found.items()}


@cache
def schemas():
    """By the word that a dotted path can start with."""
    job, values = job_schema()["properties"], json.loads((CHART / "values.schema.json").read_text())["properties"]
    sections = {name: each for name, each in job["spec"]["properties"].items() if "properties" in each}
    monitoring = values["monitoring"]["properties"]
    charts = {name: each for name, each in (monitoring | values).items() if "properties" in each and name != "trainer"}
    return charts | sections | {"spec": job["spec"], "status": job["status"]}


@cache
def trainer_options():
    import trl

    configs = (trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.GRPOConfig)
    return {field.name for each in configs for field in dataclasses.fields(each)}


def lora_options():
    from peft import LoraConfig

    return {field.name for field in dataclasses.fields(LoraConfig)}


def has_path(path):
    first, *rest = path.split(".")
    node = schemas()[first]
    for before, name in zip([first, *rest], rest, strict=False):
        node = node.get("items", node)
        if before == "args":
            return name in (lora_options() if "lora" in (first, *rest) else trainer_options())
        if node.get("type") == "object" and "properties" not in node:  # it is passed on as written
            return True
        if (node := node.get("properties", {}).get(name)) is None:
            return False
    return True


def paths_in(value, prefix):
    if not isinstance(value, dict) or not value:
        return [prefix]
    return [path for name, each in value.items() for path in paths_in(each, f"{prefix}.{name}")]


@cache
def known_words():
    from tuneguard_trainer.checkpoints.store import Manifest
    from tuneguard_trainer.checks.validation import Survey

    def keys(value):
        if isinstance(value, dict):
            return {*value.get("properties", ()), *map(str, value.get("enum", ())), *keys(list(value.values()))}
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    own = [job_schema(), *(each.model_json_schema() for each in (Plan, Manifest, Survey))]
    own.append(json.loads((CHART / "values.schema.json").read_text()))
    diagnosis = json.loads(CliRunner().invoke(app, ["diagnose", "-", "--json"], input="Killed\n").stdout)
    return keys(own) | diagnosis.keys() | FOREIGN_WORDS | POD_FIELDS


@cache
def commands():
    """Each of the project's own, with its flags."""
    group = typer.main.get_command(app)
    found = {f"tuneguard {name}": each for name, each in group.commands.items()}
    flags = {name: {flag for each in command.params for flag in each.opts} for name, command in found.items()}
    modules = (each for each in ROOT.glob("benchmarks/*.py") if "typer.run(main)" in each.read_text())
    for main in (*ROOT.glob("benchmarks/*/__main__.py"), *ROOT.glob("hack/*/__main__.py"), *modules):
        tree = ast.parse(main.read_text())
        (function,) = (each for each in tree.body if getattr(each, "name", "") == "main")
        named = {"--" + each.arg.replace("_", "-") for each in function.args.args}
        module = ".".join(main.relative_to(ROOT).with_suffix("").parts[:2])
        flags[f"-m {module}"] = named | set(re.findall(r'"(--[a-z-]+)"', main.read_text()))
    flags["-m hack.gpu_host"] |= flags["-m benchmarks.hand_tuning"]  # which it passes on
    return flags


def missing_fields(text):
    starts = "|".join(schemas())
    paths = re.findall(rf"(?<![\w./-])(?:{starts})(?:\.[a-zA-Z]\w*)+(?![\w(/])", text.replace("[]", ""))
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        paths += [
            path for each in yaml.safe_load_all(block) if "spec" in each for path in paths_in(each["spec"], "spec")
        ]
    yield from (path for path in paths if path.rpartition(".")[2] not in FILE_TYPES and not has_path(path))
    yield from set(re.findall(r"(?<![\w/.-])[a-z]+(?:[A-Z][a-zA-Z0-9]*)+(?![\w(/])", text)) - known_words()


def missing_commands(text, is_page):
    text = text.replace("\\\n", " ")
    blocks = [line for block in re.findall(r"```\w*\n(.*?)```", text, re.DOTALL) for line in block.splitlines()]
    code = [line.partition(" # ")[0] for line in (*blocks, *re.findall(r"`([^`\n]+)`", text))]
    makefile, every_flag = (ROOT / "Makefile").read_text(), set().union(*commands().values(), {"--version"})
    for line in code:
        for name, rest in re.findall(r"((?:^|(?<=bin/))tuneguard [a-z]+|-m (?:benchmarks|hack)\.\w+)(.*)", line):
            yield from set(re.findall(r"--[\w-]+", rest)) - commands()[name] if name in commands() else [name]
        for words in re.findall(r"(?:^| )make ((?:[\w-]+(?:=(?:'.*?'|\S*))? ?)+)", line):
            for word in re.findall(r"([\w-]+)(=(?:'.*?'|\S*))?", words):
                if not re.search(rf"\$\({word[0]}\)" if word[1] else rf"^{word[0]}:", makefile, re.MULTILINE):
                    yield f"make {word[0]}"
        for path in re.findall(r"(?<![\w./-])(?:tests|hack|benchmarks|examples|charts)/[\w./-]*", line):
            if not (ROOT / path).exists():
                yield path
    alone = [line for line in code if line.startswith("--")] if is_page else [text]
    yield from (
        {flag for line in alone for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", line)} - every_flag - FOREIGN_FLAGS
    )


def missing(text, is_page=False):
    return sorted({*missing_fields(text), *missing_commands(text, is_page)})


def test_all_that_is_named_exists():
    found = {name: missing(text, name.endswith((".md", ".txt", ".html"))) for name, text in texts().items()}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Lower training.tokenLimit.", "training.tokenLimit"),
        ("Set training.args.warmup_stepz to 5", "training.args.warmup_stepz"),
        ("See `status.attempts[].remedie`", "status.attempts.remedie"),
        ("Raise `controller.memory`", "controller.memory"),
        ("The remedy shrinkBatch", "shrinkBatch"),
        ("```yaml\nspec:\n  lora: {rank: 8}\n```", "spec.lora.rank"),
        ("Run `tuneguard resume DIR`", "tuneguard resume"),
        ("Run `tuneguard plan job.yaml --output DIR`", "--output"),
        ("Give --gpu-memory", "--gpu-memory"),
        ("```sh\nmake bundle\n```", "make bundle"),
        ("`make push DRIVER=12`", "make DRIVER"),
        ("`tests/gpu/test_absent.py`", "tests/gpu/test_absent.py"),
    ],
)
def test_a_name_that_does_not_exist_is_found(text, name):
    assert name in missing(text)


def test_every_link_between_pages_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    links = [
        (page, *each) for page in PAGES for each in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [((page.parent / path) if path else page, anchor) for page, path, anchor in links]
    assert targets
    assert [(path.name, at) for path, at in targets if not path.exists() or (at and at not in anchors(path))] == []
