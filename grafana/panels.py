"""The kinds of panel, variable and page that the dashboards are made of."""

from collections.abc import Mapping, Sequence

import promql
from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, table, tempo, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions, StackingConfig, VizLegendOptions
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.tempo import MetricsQueryType, SearchTableType

PROMETHEUS = common.DataSourceRef(type_val="prometheus", uid="prometheus")
TEMPO = common.DataSourceRef(type_val="tempo", uid="tempo")
TAG = "turnspan"
MOST_TRACES = 100
MOST_SPANS_IN_A_TRACE = 100  # all that a stock Tempo allows

Panel = stat.Panel | timeseries.Panel | table.Panel | bargauge.Panel
Variable = dashboard.QueryVariable | dashboard.TextBoxVariable | dashboard.CustomVariable


def page(name: str, title: str, variables: Sequence[Variable], panels: Sequence[Panel]) -> model.Dashboard:
    others = _link("turnspan").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    builder = (
        dashboard.Dashboard(title)
        .uid(f"{TAG}-{name}")
        .tags([TAG])
        .time("now-1h", "now")
        .refresh("1m")
        .link(others.keep_time(True).include_vars(True))
        .variables([*_service_and_agent(), *variables])
    )
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number))
    return builder.build()


def _lookup(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def _chooser(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        _lookup(name, label, query)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def _service_and_agent() -> list[dashboard.QueryVariable]:
    return [
        _chooser("service", "Service", "label_values(react_turns_total, job)").regex("/([^/]*)$/"),
        _chooser("agent", "Agent", f"label_values(react_turns_total{{{promql.SERVICE}}}, {promql.AGENT})"),
    ]


def tag_menus(reach: str) -> list[dashboard.QueryVariable]:
    """A menu of the tags that label the metrics, and one of the chosen tag's values."""
    return [
        _lookup("metric_tag", "Tag", "label_names(react_runs_total)")
        .regex("/^react_tag_(.+)$/")
        .allow_custom_value(False)
        .description("The tags that the `metric_tags` setting names."),
        _chooser(
            "metric_tag_value",
            "Tag value",
            f"label_values(react_runs_total{{{promql.SERVICE}}}, {promql.TAG})",
        ).description(reach),
    ]


def text_box(name: str, label: str, description: str) -> dashboard.TextBoxVariable:
    return dashboard.TextBoxVariable(name).label(label).description(description).default_value("")


def menu(name: str, label: str, choices: Sequence[str], description: str) -> dashboard.CustomVariable:
    """The first choice is the default."""
    options = [model.VariableOption(text=choice, value=choice) for choice in choices]
    return (
        dashboard.CustomVariable(name)
        .label(label)
        .description(description)
        .values(",".join(choices))
        .options(options)
        .current(options[0])
    )


def _link(title: str) -> dashboard.DashboardLink:
    # The SDK's default placement folds the link into a menu.
    return dashboard.DashboardLink(title).placement(None)


def _query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(PROMETHEUS).ref_id(name).expr(expression)


def _newest() -> ReduceDataOptions:
    return ReduceDataOptions().calcs(["lastNotNull"])


def _blue() -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")


def number(title: str, expression: str, unit: str = "short", *, width: int = 4, note: str = "") -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(note)
        .datasource(PROMETHEUS)
        .with_target(_query(expression).instant())
        .reduce_options(_newest())
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_mode(common.BigValueColorMode.NONE)
        .unit(unit)
        .span(width)
        .height(4)
    )


def _graph(title: str, unit: str, queries: Sequence[prometheus.Dataquery], width: int) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(title)
        .datasource(PROMETHEUS)
        .targets([query.range() for query in queries])
        .interval("1m")
        .max_data_points(120)
        .legend(VizLegendOptions().show_legend(True).placement(common.LegendPlacement.BOTTOM))
        .unit(unit)
        .min(0)
        .span(width)
        .height(8)
    )


def bars(title: str, series: Mapping[str, str], unit: str = "short", *, width: int = 12) -> timeseries.Panel:
    """Stacked bars, one for each step. `series` maps a legend to its query."""
    queries = [
        _query(expression, name).legend_format(legend)
        for name, (legend, expression) in zip("ABCDE", series.items(), strict=False)
    ]
    return (
        _graph(title, unit, queries, width)
        .draw_style(common.GraphDrawStyle.BARS)
        .bar_alignment(common.BarAlignment.BEFORE)
        .fill_opacity(80)
        .stacking(StackingConfig().mode(common.StackingMode.NORMAL))
    )


def percentiles(title: str, histogram: str, scope: str = promql.CHOSEN) -> timeseries.Panel:
    queries = [
        _query(promql.percentile(percent, histogram, promql.STEP, scope=scope), f"p{percent}")
        .legend_format(f"p{percent}")
        .exemplar(percent == 99)
        for percent in (50, 95, 99)
    ]
    return (
        _graph(title, "s", queries, 12)
        .description("Estimated from buckets. A diamond is one measurement, and opens its trace.")
        .show_points(common.VisibilityMode.ALWAYS)
    )


def distribution(title: str, histogram: str, note: str) -> bargauge.Panel:
    query = _query(promql.total(f"{histogram}_bucket", by="le")).legend_format("{{le}}")
    return (
        bargauge.Panel()
        .title(title)
        .description(note)
        .datasource(PROMETHEUS)
        .with_target(query.instant().format(PromQueryFormat.HEATMAP))
        .reduce_options(_newest())
        .orientation(common.VizOrientation.VERTICAL)
        .color_scheme(_blue())
        .min(0)
        .span(12)
        .height(8)
    )


def _columns(
    titles: Mapping[str, str], sort_by: str, *, descending: bool
) -> list[model.DataTransformerConfig]:
    """Keep only these fields, in this order, under these titles."""
    order = {field: place for place, field in enumerate(titles)}
    return [
        model.DataTransformerConfig(
            id_val="filterFieldsByName", options={"include": {"names": list(titles)}}
        ),
        model.DataTransformerConfig(
            id_val="organize", options={"indexByName": order, "renameByName": dict(titles)}
        ),
        model.DataTransformerConfig(
            id_val="sortBy", options={"sort": [{"field": sort_by, "desc": descending}]}
        ),
    ]


def breakdown(
    title: str, labels: Mapping[str, str], values: Mapping[str, tuple[str, str]], *, width: int = 12
) -> table.Panel:
    """A row for each set of `labels`. `values` maps a column's title to its query and unit."""
    panel = table.Panel().title(title).datasource(PROMETHEUS).span(width).height(8)
    titles = dict(labels)
    for name, (column, (expression, unit)) in zip("ABCDE", values.items(), strict=False):
        panel.with_target(_query(expression, name).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(column, [model.DynamicConfigValue(id_val="unit", value=unit)])
        titles[f"Value #{name}" if len(values) > 1 else "Value"] = column
    merge = model.DataTransformerConfig(id_val="merge", options={})
    return panel.transformations([merge, *_columns(titles, next(iter(values)), descending=True)])


def _traceql(query: str) -> tempo.Dataquery:
    return tempo.Dataquery().datasource(TEMPO).ref_id("A").query_type("traceql").query(query)


def ranking(
    title: str, query: str, columns: tuple[str, str], unit: str, *, link: str, note: str
) -> table.Panel:
    """A row for each series, largest first. `columns` are the titles of its name and its value."""
    name, value = columns
    to_rows = model.DataTransformerConfig(id_val="reduce", options={"reducers": ["max"]})
    links = [{"title": "Show its turns", "url": link}]
    return (
        table.Panel()
        .title(title)
        .description(note)
        .datasource(TEMPO)
        .with_target(_traceql(query).metrics_query_type(MetricsQueryType.INSTANT))
        .transformations([to_rows, *_columns({"Field": name, "Max": value}, value, descending=True)])
        .override_by_name(name, [model.DynamicConfigValue(id_val="links", value=links)])
        .override_by_name(value, [model.DynamicConfigValue(id_val="unit", value=unit)])
        .span(12)
        .height(8)
    )


def spans(title: str, search: str, columns: Mapping[str, str], *, height: int, note: str) -> table.Panel:
    """A row for each span that `search` finds, with the attributes in `columns`.

    The data source links "Span ID" to the trace, through the hidden column of trace ids.
    It cannot show an array attribute, so none may be searched or selected.
    """
    query = f"{search}\n| select({', '.join(f'span.{attribute}' for attribute in columns)})"
    target = _traceql(query).table_type(SearchTableType.SPANS).limit(MOST_TRACES).spss(MOST_SPANS_IN_A_TRACE)
    titles = {"Start time": "Start time", "Span ID": "Open", **columns, "traceIdHidden": "traceIdHidden"}
    return (
        table.Panel()
        .title(title)
        .description(
            f"{note} It shows up to {MOST_SPANS_IN_A_TRACE} rows from each of {MOST_TRACES} traces, "
            "so narrow the filters or the time range when there are more."
        )
        .datasource(TEMPO)
        .with_target(target)
        .transformations(_columns(titles, "Start time", descending=False))
        .filterable(True)
        .inspect(True)
        .span(24)
        .height(height)
    )
