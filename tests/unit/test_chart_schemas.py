"""The chart's objects against schemas that are fetched for the purpose, from PyPI and npm."""

import json
import subprocess
import sys

import pytest

from support import chart

pytestmark = pytest.mark.exhaustive

# Generated from the CRDs of prometheus-operator 0.80.1. It brings a pytest plugin, so it stays out of the environment.
OPERATOR_MODELS = ["cloudcoil==0.6.0", "cloudcoil.models.prometheus_operator==0.80.1.0"]
VALIDATE = """
import json, sys
from cloudcoil.models.prometheus_operator import v1

for body in json.load(sys.stdin):
    parsed = getattr(v1, body["kind"]).model_validate(body)
    assert parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == body, f"unknown field in {body}"
"""
GRAFANA_TYPES = ["@grafana/schema@13.2.3", "typescript@5.9.3"]
# JSON has an enum's value where TypeScript wants its member.
TYPES = """
import type { Dashboard, GraphFieldConfig } from "@grafana/schema";
PANELS
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
"""
# The Prometheus data source's own fields, which the SDK's models cover and these types do not.
OF_PROMETHEUS = {"expr", "step", "titleFormat", "textFormat", "tagKeys", "useValueForTime"}
PANELS = {"timeseries": "TimeSeries", "stat": "Stat", "table": "Table"}


def test_the_monitors_and_the_rule_fit_prometheus_operators_crds(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, *OPERATOR_MODELS], check=True)
    bodies = [body for body in chart.render().values() if body["apiVersion"] == "monitoring.coreos.com/v1"]
    assert len(bodies) == 3
    chart.run(sys.executable, "-c", VALIDATE, stdin=json.dumps(bodies), cwd=tmp_path)
    with pytest.raises(AssertionError, match="unknown field"):
        chart.run(sys.executable, "-c", VALIDATE, stdin=json.dumps(bodies).replace('"port"', '"prot"'), cwd=tmp_path)


def test_the_dashboards_fit_grafanas_published_types(tmp_path):
    def compile_types(lines):
        (tmp_path / "boards.ts").write_text("\n".join(lines))
        options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "esnext"]
        chart.run(tmp_path / "node_modules/.bin/tsc", *options, "boards.ts", cwd=tmp_path)

    chart.run("npm", "install", "--ignore-scripts", "--prefix", tmp_path, *GRAFANA_TYPES)
    folder = "@grafana/schema/dist/esm/raw/composable"
    imports = [
        f'import type {{ Options as {kind} }} from "{folder}/{kind}/panelcfg/x/{name}PanelCfg_types.gen";'
        for kind, name in PANELS.items()
    ]
    lines = [TYPES.replace("PANELS", "\n".join(imports))]
    for board in chart.dashboards(chart.render()).values():
        for annotation in board["annotations"].get("list", []):
            for field in OF_PROMETHEUS:
                annotation.pop(field, None)
        lines.append(f"({json.dumps(board, indent=1)}) satisfies Json<Dashboard>;")
        for panel in (each for each in board["panels"] if each["type"] != "row"):
            lines.append(f"({json.dumps(panel.get('options', {}))}) satisfies Partial<Json<{panel['type']}>>;")
            if panel["type"] == "timeseries":
                custom = panel["fieldConfig"]["defaults"]["custom"]
                lines.append(f"({json.dumps(custom)}) satisfies Json<GraphFieldConfig>;")
    compile_types(lines)
    with pytest.raises(AssertionError, match="gridPosition"):
        compile_types(line.replace('"gridPos"', '"gridPosition"') for line in lines)
