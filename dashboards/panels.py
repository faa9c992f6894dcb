"""Builds each kind of panel. A dashboard is 24 grid columns wide."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import heatmap, stat, table, timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")

SHARE, SECONDS, COUNT, PER_S, BYTES, BYTES_PER_S = "percentunit", "s", "short", "cps", "bytes", "binBps"
"""Grafana's names for the units."""

Panel = heatmap.Panel | stat.Panel | table.Panel | timeseries.Panel
_P = TypeVar("_P", heatmap.Panel, stat.Panel, table.Panel, timeseries.Panel)


class Column(NamedTuple):
    title: str
    unit: str
    query: str


def _framed(panel: _P, title: str, about: str, width: int, height: int) -> _P:
    return panel.title(title).description(about).datasource(SOURCE).span(width).height(height)


def _query(number: int, expression: str) -> Dataquery:
    return Dataquery().ref_id(ascii_uppercase[number]).datasource(SOURCE).expr(expression)


def figure(title: str, about: str, unit: str, query: str, width: int = 4) -> stat.Panel:
    """One number, as of the end of the time range."""
    return (
        _framed(stat.Panel(), title, about, width, 4)
        .unit(unit)
        .no_value("-")
        .color_mode(common.BigValueColorMode.NONE)
        .graph_mode(common.BigValueGraphMode.NONE)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_query(0, query).instant())
    )


def graph(title: str, about: str, unit: str, lines: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    """`lines` has a query for each legend."""
    legend = options.VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    tooltip = options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING)
    return (
        _framed(timeseries.Panel(), title, about, width, 8)
        .unit(unit)
        .min(0)
        .color_scheme(FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.placement(common.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
        .targets([_query(n, query).range().legend_format(name) for n, (name, query) in enumerate(lines.items())])
    )


def _heat_map(title: str, about: str, width: int, query: Dataquery) -> heatmap.Panel:
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").fill("dark-orange")
    return (
        _framed(heatmap.Panel(), title, about, width, 8)
        .calculate(False)
        .color(colours.scale(HeatmapColorScale.EXPONENTIAL).exponent(0.5).steps(64))
        .mode(common.TooltipDisplayMode.SINGLE)
        .show_legend()
        .max_data_points(120)
        .with_target(query.range())
    )


def latencies(title: str, about: str, selector: str, width: int = 12) -> heatmap.Panel:
    """A heat map of the calls' durations."""
    buckets = f"sum by (le) (rate(ebpf_trace_call_duration_seconds_bucket{{{selector}}}[$__rate_interval]))"
    return (
        _heat_map(title, about, width, _query(0, buckets).format(PromQueryFormat.HEATMAP).legend_format("{{le}}"))
        .y_axis(heatmap.YAxisConfig().unit(SECONDS))
        .rows_frame(heatmap.RowsHeatmapOptions().layout(common.HeatmapCellLayout.LE))
        .cell_values(heatmap.CellValues().unit(PER_S))
    )


def stripes(title: str, about: str, label: str, query: str, width: int = 12) -> heatmap.Panel:
    """A heat map of shares, with a row for each value of the label."""
    return (
        _heat_map(title, about, width, _query(0, query).legend_format(f"{{{{{label}}}}}"))
        .rows_frame(heatmap.RowsHeatmapOptions().layout(common.HeatmapCellLayout.UNKNOWN))
        .filter_values(heatmap.FilterValueRange().le(-1))  # The default leaves out a share of 0.
        .cell_values(heatmap.CellValues().unit(SHARE))
    )


def listing(title: str, about: str, *columns: Column, width: int = 24, least_first: bool = False) -> table.Panel:
    """A table with a row for each set of labels, sorted by the first column. All queries must have the same labels."""
    # Grafana names the values by their query only when there are several.
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if columns[1:] else ["Value"]
    names = {value: column.title for value, column in zip(values, columns, strict=True)}
    tidy = {"excludeByName": {"Time": True}, "renameByName": names}
    panel = (
        _framed(table.Panel(), title, about, width, 8)
        .targets([_query(n, each.query).instant().format(PromQueryFormat.TABLE) for n, each in enumerate(columns)])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=tidy))
        .sort_by([options.TableSortByFieldState().display_name(columns[0].title).desc(not least_first)])
        .filterable(True)
    )
    for column in columns:
        panel.override_by_name(column.title, [model.DynamicConfigValue(id_val="unit", value=column.unit)])
    return panel
