"""Builds the CustomResourceDefinition from the models and the rules."""

from typing import Any

from tuneguard.api.edits import ALL_EDIT_RULES, EditRule, ServerRule
from tuneguard.api.job import GROUP, KIND, PLURAL, VERSION, FineTuneJob
from tuneguard.api.owned_args import OWNED_ARGS
from tuneguard.api.rules import RULES, Rule

Schema = dict[str, Any]

_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Step", "integer", ".status.step", 0),
    ("Of", "integer", ".status.totalSteps", 0),
    ("Loss", "number", ".status.loss", 0),
    ("Attempt", "integer", ".status.attempt", 0),
    ("Last cause", "string", ".status.lastCause", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Message", "string", ".status.message", 1),
]


def _structural(node: Schema, definitions: Schema, defaults: bool) -> Schema:
    """Rewrites pydantic's JSON Schema in the subset that Kubernetes takes: no references, unions or nulls."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
        if "properties" in node and node.get("default"):
            node["default"] = {}  # its fields bring their own defaults
    node.pop("title", None)
    if not defaults or node.get("default") is None:
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True
    values = node.pop("additionalProperties", False)
    if values is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        node["additionalProperties"] = _structural(values, definitions, defaults)
    if "items" in node:
        node["items"] = _structural(node["items"], definitions, defaults)
    if "properties" in node:
        node["properties"] = {key: _structural(each, definitions, defaults) for key, each in node["properties"].items()}
    return node


def job_schema() -> Schema:
    source = FineTuneJob.model_json_schema()
    spec = _structural(source["properties"]["spec"], source["$defs"], defaults=True)
    status = _structural(source["properties"]["status"], source["$defs"], defaults=False)
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    # CEL sees only declared fields, so an option must be declared before it can be refused.
    spec["properties"]["training"]["properties"]["args"]["properties"] = {
        option: {"type": kind, "description": f"Refused: {reason}."}
        | ({"x-kubernetes-preserve-unknown-fields": True} if kind == "object" else {})
        for option, (kind, reason) in OWNED_ARGS.items()
    } | {
        "beta": {"type": "number", "description": "For dpo, kto and grpo: how close the model stays to its reference."},
        "optim": {"type": "string", "description": "The optimizer, by its name in transformers."},
    }
    rules: list[Rule | EditRule | ServerRule] = [*RULES, *ALL_EDIT_RULES]
    return {
        "type": "object",
        "description": source["description"],
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": {"type": "string", "maxLength": 253}}},
            "spec": spec,
            "status": status,
        },
        "x-kubernetes-validations": [
            {"rule": rule.cel, "fieldPath": f".{rule.field}", "reason": "FieldValueForbidden", "message": rule.message}
            for rule in rules
        ],
    }


def custom_resource_definition() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the definition would delete every job, so `helm uninstall` leaves it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["ftj"]},
            "versions": [version],
        },
    }
