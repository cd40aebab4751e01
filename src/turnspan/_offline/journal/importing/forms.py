"""The two shapes in which spans are saved: OTLP's JSON, under any wrapper, and Jaeger's own."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from turnspan._deliver.journal.layout import Record
from turnspan._model.entries import Event

_HEX = re.compile(r"[0-9a-fA-F]{1,32}")
_LATEST = 2**63 - 1  # what the index can hold
_OTLP_ERROR = (2, "STATUS_CODE_ERROR")
_JAEGER_TYPES: dict[str, type] = {"int64": int, "float64": float}
# Jaeger keeps a span's kind, status and scope as tags.
_JAEGER_OWN_TAG = re.compile(r"error|span\.kind|(?:otel|internal|w3c)\..*")


@dataclass(frozen=True, slots=True)
class Origin:
    """The process that made a span, and the version of the library that it used."""

    resource: Record = field(default_factory=dict)
    version: str | None = None


@dataclass(slots=True)
class SavedSpan:
    """A span as a backend gave it. An id or a time that it lacks is 0."""

    name: str
    trace_id: int
    span_id: int
    parent_id: int
    start: int
    end: int
    error: str | None
    attributes: Record
    events: list[Event]
    origin: Origin


def spans_in(document: Any) -> Iterator[SavedSpan]:
    """Yield the spans in a JSON document. One of the wrong shape raises one of `layout.MALFORMED`."""
    return _walk(document, Origin(), {})


def _walk(node: Any, origin: Origin, processes: Record) -> Iterator[SavedSpan]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item, origin, processes)
    elif not isinstance(node, dict):
        return
    elif "spanID" in node:
        yield _jaeger_span(node, processes)
    elif "spanId" in node:
        yield _otlp_span(node, origin)
    else:
        if isinstance(resource := node.get("resource"), dict):
            origin = Origin(_otlp_attributes(resource))
        if isinstance(scope := node.get("scope") or node.get("instrumentationLibrary"), dict):
            origin = Origin(origin.resource, scope.get("version"))
        yield from _walk(list(node.values()), origin, node.get("processes") or processes)


def _id(written: str | None) -> int:
    """Read an id in hex, or in base64 as Tempo writes it, where its padding tells it from hex."""
    if not written:
        return 0
    if _HEX.fullmatch(written):
        return int(written, 16)
    raw = base64.b64decode(written.replace("-", "+").replace("_", "/"), validate=True)
    if len(raw) not in (8, 16):
        raise ValueError("an id has the wrong length")
    return int.from_bytes(raw)


def _time(written: Any, unit: int = 1) -> int:
    nanoseconds = int(written or 0) * unit
    if not 0 <= nanoseconds <= _LATEST:
        raise ValueError("a time is out of range")
    return nanoseconds


def _otlp_span(span: Record, origin: Origin) -> SavedSpan:
    status = span.get("status") or {}
    return SavedSpan(
        name=str(span.get("name", "")),
        trace_id=_id(span.get("traceId")),
        span_id=_id(span["spanId"]),
        parent_id=_id(span.get("parentSpanId")),
        start=_time(span.get("startTimeUnixNano")),
        end=_time(span.get("endTimeUnixNano")),
        error=str(status.get("message", "")) if status.get("code") in _OTLP_ERROR else None,
        attributes=_otlp_attributes(span),
        events=[
            Event(str(event.get("name", "")), _time(event.get("timeUnixNano")), _otlp_attributes(event))
            for event in span.get("events") or ()
        ],
        origin=origin,
    )


def _otlp_attributes(owner: Record) -> Record:
    return {str(pair["key"]): _otlp_value(pair.get("value") or {}) for pair in owner.get("attributes") or ()}


def _otlp_value(value: Record) -> Any:
    if "arrayValue" in value:
        return [_otlp_value(item) for item in value["arrayValue"].get("values") or ()]
    if "intValue" in value:
        return int(value["intValue"])
    if "doubleValue" in value:
        return float(value["doubleValue"])
    return next(iter(value.values()), "")


def _jaeger_span(span: Record, processes: Record) -> SavedSpan:
    tags = _jaeger_tags(span.get("tags"))
    process = span.get("process") or processes.get(span.get("processID", "")) or {}
    resource = _jaeger_tags(process.get("tags"))
    if "serviceName" in process:
        resource["service.name"] = process["serviceName"]
    parents = (link["spanID"] for link in span.get("references") or () if link.get("refType") == "CHILD_OF")
    failed = tags.get("otel.status_code") == "ERROR" or str(tags.get("error")).lower() == "true"
    start = _time(span.get("startTime"), 1000)
    return SavedSpan(
        name=str(span.get("operationName", "")),
        trace_id=_id(span.get("traceID")),
        span_id=_id(span["spanID"]),
        parent_id=_id(next(parents, span.get("parentSpanID"))),
        start=start,
        end=_time(start + _time(span.get("duration"), 1000)),
        error=str(tags.get("otel.status_description", tags.get("error.message", ""))) if failed else None,
        attributes={key: value for key, value in tags.items() if not _JAEGER_OWN_TAG.fullmatch(key)},
        events=[_jaeger_event(log) for log in span.get("logs") or ()],
        origin=Origin(resource, tags.get("otel.scope.version") or tags.get("otel.library.version")),
    )


def _jaeger_tags(tags: list[Record] | None) -> Record:
    return {
        str(tag["key"]): kind(tag["value"])
        if (kind := _JAEGER_TYPES.get(tag.get("type", "")))
        else tag["value"]
        for tag in tags or ()
    }


def _jaeger_event(log: Record) -> Event:
    fields = _jaeger_tags(log.get("fields"))
    return Event(str(fields.pop("event", "")), _time(log.get("timestamp"), 1000), fields)
