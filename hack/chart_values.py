"""The schema of the chart's values, with which Helm refuses a misspelt or mistyped one."""

import json
from typing import Any

from monitoring.alerts import ALERTS

Schema = dict[str, Any]

SWITCH, AUTO, TEXT = {"type": "boolean"}, {"enum": ["auto", True, False]}, {"type": "string"}
OBJECT, OBJECTS = {"type": "object"}, {"type": "array", "items": {"type": "object"}}
TEXTS = {"type": "object", "additionalProperties": TEXT}
URL = {"type": "string", "pattern": r"^(https?://[^\s{}#]+)?$"}


def _section(**properties: object) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _monitoring() -> Schema:
    return _section(
        labels=TEXTS,
        podMonitors=_section(enabled=AUTO, interval=TEXT | {"pattern": "^[1-9][0-9]*[sm]$"}),
        prometheusRule=_section(enabled=AUTO),
        alerts=_section(
            disabled={"type": "array", "items": {"enum": [alert.name for alert in ALERTS]}},
            labels=TEXTS | {"propertyNames": {"pattern": "^[a-zA-Z_][a-zA-Z0-9_]*$"}},
            runbookUrl=URL,
        ),
        grafana=_section(
            namespace=TEXT,
            url=URL,
            datasourceUid=TEXT | {"pattern": "^[a-zA-Z0-9_-]{1,40}$"},
            dashboards=_section(enabled=SWITCH, labels=TEXTS, annotations=TEXTS),
            alerts=_section(
                enabled=SWITCH, labels=TEXTS, folder=TEXT | {"minLength": 1}, orgId={"type": "integer", "minimum": 1}
            ),
        ),
    )


def values_schema() -> str:
    namespace = TEXT | {"pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}
    variable = _section(name=TEXT, value=TEXT, valueFrom=OBJECT) | {"required": ["name"]}
    values = {
        "image": _section(
            registry=TEXT | {"minLength": 1},
            tag={"type": ["string", "number"]},
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets=OBJECTS,
        ),
        "namespaces": {"type": "array", "items": namespace, "uniqueItems": True},
        "userRoles": SWITCH,
        "networkPolicy": _section(enabled=SWITCH, prometheus=OBJECTS),
        "controller": _section(resources=OBJECT, nodeSelector=OBJECT, tolerations=OBJECTS, priorityClassName=TEXT),
        "trainer": _section(image=TEXT, env={"type": "array", "items": variable}, podSecurityContext=OBJECT),
        "guard": _section(resources=OBJECT),
        "monitoring": _monitoring(),
    }
    # The top level stays open: a parent chart adds `global`, and often a switch of its own.
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated from hack/chart_values.py by `make generate`.",
        "type": "object",
        "properties": values,
    }
    return json.dumps(schema, indent=1) + "\n"
