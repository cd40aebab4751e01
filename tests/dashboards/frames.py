"""Data frames in the shapes that Grafana's data sources give to a panel."""

import re

NOW = 1_800_000_000_000  # 2027-01-15 08:00:00 UTC, in milliseconds
TYPES = {str: "string", int: "number", float: "number", bool: "boolean"}


def field(name, kind, values, **config):
    return {"name": name, "type": kind, "values": list(values), "config": config}


def prometheus_tables(panel, results):
    """A frame for each query, as `transformDFToTable` in @grafana/prometheus makes them.

    `results` has a list of (labels, value) for each query. A label has a column only if some series
    has it, so a query with no result has none.
    """
    targets = panel["targets"]
    if results == [[]]:
        return [{"refId": targets[0]["refId"], "fields": []}]
    frames = []
    for target, series in zip(targets, results, strict=True):
        assert (target["format"], target["instant"]) == ("table", True)
        series = [(_stand_in_labels(target["expr"]) | labels, value) for labels, value in series]
        names = dict.fromkeys(name for labels, _ in series for name in sorted(labels))
        value_name = f"Value #{target['refId']}" if len(targets) > 1 else "Value"
        fields = [
            field("Time", "time", [NOW] * len(series)),
            *(
                field(name, "string", [labels.get(name, "") for labels, _ in series], filterable=True)
                for name in names
            ),
            field(value_name, "number", [value for _, value in series]),
        ]
        frames.append({"refId": target["refId"], "fields": fields})
    return frames


def _stand_in_labels(query):
    """The value that the query's outer label_replace gives to a series that lacks the label."""
    return dict(re.findall(r', "(\w+)", "([^"]+)", "\1", ""\)$', query))


def tempo_spans(spans):
    """The frame of `transformSpanSearchResponse` in grafana-tempo-datasource 13.1.3.

    A span is (trace id, span id, seconds after NOW, attributes). An attribute has a column only if
    some span has it.
    """
    trace_ids, span_ids, seconds, attributes = zip(*spans, strict=True) if spans else [()] * 4
    types = {key: TYPES[type(value)] for pairs in attributes for key, value in pairs.items()}
    to_trace = {
        "datasourceUid": "tempo",
        "datasourceName": "Tempo",
        "query": {"query": "${__data.fields.traceIdHidden}", "queryType": "traceql"},
        "panelsState": {"trace": {"spanId": "${__value.raw}"}},
    }
    link = {"title": "Span: ${__value.raw}", "internal": to_trace}
    fields = [
        field("traceIdHidden", "string", trace_ids, custom={"hideFrom": {"viz": True}}),
        field("traceService", "string", ["shop"] * len(spans), displayNameFromDS="Trace Service"),
        field("traceName", "string", ["invoke_agent"] * len(spans), displayNameFromDS="Trace Name"),
        field("spanID", "string", span_ids, displayNameFromDS="Span ID", unit="string", links=[link]),
        field("time", "time", [NOW + 1000 * second for second in seconds], displayNameFromDS="Start time"),
        field("name", "string", [""] * len(spans), displayNameFromDS="Name"),
        *(
            field(key, types[key], [pairs.get(key) for pairs in attributes], displayNameFromDS=key)
            for key in sorted(types)
        ),
        field("duration", "number", [1e6] * len(spans), displayNameFromDS="Duration", unit="ns"),
    ]
    return [{"name": "Spans", "refId": "A", "fields": fields}]


def tempo_instant(label, values):
    """A frame for each series, as `TransformInstantMetricsResponse` in that data source makes them.

    Tempo lists the series by label, even after topk. The data source puts a label's value in quotes.
    """
    return [
        {
            "name": name,
            "refId": name,
            "fields": [
                field("time", "time", [NOW]),
                field("value", "number", [value], displayName=name) | {"labels": {label: f'"{name}"'}},
            ],
        }
        for name, value in sorted(values.items())
    ]
