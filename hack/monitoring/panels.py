"""The kinds of panel that the dashboards are made of."""

from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from monitoring.rules import DATASOURCE_UID

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

_DASHED = DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})
_RED = DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"})


class Column(NamedTuple):
    title: str
    expression: str
    unit: str = "none"


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(SOURCE).expr(expression)


def graph(title: str, description: str, unit: str, lines: dict[str, str], width: int = 12) -> timeseries.Panel:
    """`lines` maps a legend to its query. Limits are drawn red and dashed, and forecasts dashed."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .span(width)
        .height(8)
        .unit(unit)
        .axis_soft_min(0)
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
        .targets([_query(index, lines[name]).range().legend_format(name) for index, name in enumerate(lines)])
        # A job's name has no comma, so these match no legend that is made of one.
        .override_by_regexp("/^limit,.*/", [_DASHED, _RED])
        .override_by_regexp("/^forecast,.*/", [_DASHED])
    )


def number(title: str, description: str, expression: str, unit: str = "none", label: str | None = None) -> stat.Panel:
    """With `label`, it shows that label's text in place of the value."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .span(4)
        .height(4)
        .unit(unit)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color("text"))
        .graph_mode(options.BigValueGraphMode.NONE)
        .text_mode(options.BigValueTextMode.NAME if label else options.BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_query(0, expression).instant().legend_format(f"{{{{{label}}}}}" if label else title))
    )


def listing(title: str, description: str, labels: dict[str, str], rows: str, *columns: Column) -> table.Panel:
    """A row for each series of `rows`, with its `labels` under their titles. The columns are joined to it by label."""
    values = {f"Value #{ascii_uppercase[index]}": column.title for index, column in enumerate(columns, 1)}
    titles = labels | values
    layout = {
        "excludeByName": {"Time": True, "Value": True, "Value #A": True},
        "indexByName": {name: index for index, name in enumerate(titles)},
        "renameByName": titles,
    }
    queries = [rows, *(column.expression for column in columns)]
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .span(24)
        .height(10 if columns else 5)
        .filterable(True)
        .targets([_query(*each).instant().format(PromQueryFormat.TABLE) for each in enumerate(queries)])
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=layout))
    )
    for column in columns:
        panel.override_by_name(column.title, [DynamicConfigValue("unit", column.unit)])
    return panel


def datasource_variable() -> dashboard.DatasourceVariable:
    chosen = VariableOption(text=DATASOURCE_UID, value=DATASOURCE_UID)
    return dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus").current(chosen)


def label_variable(label: str, title: str, selector: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .allow_custom_value(False)
    )


def marks(name: str, colour: str, title: str, expression: str) -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(SOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(expression)
        .step("15s")
        .title_format(title)
        .text_format("Cause: {{cause}}. Remedy: {{remedy}}.")
        .tag_keys("cause,remedy")
    )
