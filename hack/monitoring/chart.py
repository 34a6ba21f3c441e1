"""The chart's files. Its templates read them as data, so Helm never sees the braces of Prometheus or Grafana.

They are JSON so that a data source's uid stays a string, whatever the chart puts in its place.
"""

import json
from typing import Any

from monitoring import dashboards, rules
from monitoring.alerts import ALERTS

NOTICE = "Generated from hack/monitoring by `make generate`."


def _json(body: object) -> str:
    return json.dumps(body, indent=1) + "\n"


def _section(**properties: object) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _values_schema() -> dict[str, Any]:
    switch, auto = {"type": "boolean"}, {"enum": ["auto", True, False]}
    texts = {"type": "object", "additionalProperties": {"type": "string"}}
    duration = {"type": "string", "pattern": "^[1-9][0-9]*[sm]$"}
    url = {"type": "string", "pattern": r"^(https?://[^\s{}#]+)?$"}
    monitoring = _section(
        labels=texts,
        podMonitors=_section(enabled=auto, interval=duration),
        prometheusRule=_section(enabled=auto),
        alerts=_section(
            disabled={"type": "array", "items": {"enum": [alert.name for alert in ALERTS]}},
            labels=texts | {"propertyNames": {"pattern": "^[a-zA-Z_][a-zA-Z0-9_]*$"}},
            runbookUrl=url,
        ),
        grafana=_section(
            namespace={"type": "string"},
            url=url,
            datasourceUid={"type": "string", "pattern": "^[a-zA-Z0-9_-]{1,40}$"},
            dashboards=_section(enabled=switch, labels=texts, annotations=texts),
            alerts=_section(
                enabled=switch,
                labels=texts,
                folder={"type": "string", "minLength": 1},
                orgId={"type": "integer", "minimum": 1},
            ),
        ),
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": NOTICE,
        "type": "object",
        "properties": {"monitoring": monitoring},
    }


def chart_files() -> dict[str, str]:
    boards = (dashboards.all_jobs(), dashboards.one_job())
    return {
        "values.schema.json": _json(_values_schema()),
        "files/alerts/prometheus.json": _json(rules.prometheus_group()),
        "files/alerts/grafana.json": _json(rules.grafana_group()),
        **{f"files/dashboards/{board.uid}.json": _json(rules.plain(board)) for board in boards},
    }
