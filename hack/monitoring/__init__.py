"""The source of the chart's alerts and dashboards."""
