"""The alerts in Prometheus's format and in Grafana's. The chart's templates add what depends on values."""

import json
from typing import Any

from grafana_foundation_sdk.builders import alerting, expr, prometheus
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.alerting import RelativeTimeRange
from grafana_foundation_sdk.models.common import DataSourceRef

from monitoring.alerts import ALERTS, Alert

GROUP = "tuneguard"
# Grafana takes multiples of 10 s.
INTERVAL = "20s"
DATASOURCE_UID = "__DATASOURCE_UID__"
"""The chart replaces it."""
EXPRESSIONS = "__expr__"


def plain(model: object) -> Any:
    return json.loads(JSONEncoder().encode(model))


def _annotations(alert: Alert, value: str) -> dict[str, str]:
    return {
        "summary": alert.summary,
        "description": alert.description.replace("VALUE", value),
        "runbook": f"docs/runbooks.md#{alert.name.lower()}",
    }


def prometheus_group() -> dict[str, Any]:
    rules = [
        {
            "alert": alert.name,
            "expr": alert.expression,
            "for": alert.pending,
            "labels": {"severity": alert.severity},
            "annotations": _annotations(alert, ".Value"),
        }
        for alert in ALERTS
    ]
    return {"name": GROUP, "interval": INTERVAL, "rules": rules}


def _grafana_rule(alert: Alert) -> dict[str, Any]:
    source = DataSourceRef(type_val="prometheus", uid=DATASOURCE_UID)
    query = prometheus.Dataquery().ref_id("A").datasource(source).expr(alert.expression).instant()
    # Prometheus fires for every series that comes back. Grafana needs a condition, and this one holds for all.
    any_value = expr.ExprTypeThresholdConditionsEvaluator().type("gt").params([-1])
    condition = (
        expr.TypeThreshold()
        .ref_id("B")
        .datasource(DataSourceRef(type_val=EXPRESSIONS, uid=EXPRESSIONS))
        .expression("A")
        .conditions([expr.ExprTypeThresholdConditions().evaluator(any_value)])
    )
    rule = (
        alerting.Rule(alert.name)
        .uid(alert.name.lower())
        .with_query(
            alerting.Query("A")
            .datasource_uid(DATASOURCE_UID)
            .relative_time_range(RelativeTimeRange(from_val=600, to=0))
            .model(query)
        )
        .with_query(alerting.Query("B").datasource_uid(EXPRESSIONS).model(condition))
        .condition("B")
        .for_val(alert.pending)
        .no_data_state("OK")  # no series is the healthy state
        .exec_err_state("Error")
        .labels({"severity": alert.severity})
        .annotations(_annotations(alert, ".Values.A.Value"))
    )
    # The SDK models the HTTP API. In a provisioning file, the group holds these.
    return {key: value for key, value in plain(rule.build()).items() if key not in ("folderUID", "orgID", "ruleGroup")}


def grafana_group() -> dict[str, Any]:
    return {"name": GROUP, "interval": INTERVAL, "rules": [_grafana_rule(alert) for alert in ALERTS]}
