"""Finished spans as OTLP requests: small enough for a backend, and with nothing that cannot be encoded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import SpanFlags
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from turnspan._text.sanitizer import fix_surrogates

BATCH_BYTES = 3 * 1024 * 1024  # gRPC servers refuse a message over 4 MiB
BATCH_SPANS = 512
_LOCAL = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


def span_bytes(span: ReadableSpan) -> int:
    """Estimate a span's encoded size. It errs on the high side, and costs far less than encoding."""
    size = 256 + _attribute_bytes(span.attributes) + len(span.status.description or "") * 4
    return size + sum(64 + _attribute_bytes(event.attributes) for event in span.events)


def _attribute_bytes(attributes: Mapping[str, Any] | None) -> int:
    size = 0
    for value in as_dict(attributes).values():
        size += 64
        if type(value) is str:
            size += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif type(value) not in (int, float, bool):
            size += len(str(value).encode(errors="replace"))
    return size


def as_dict(attributes: Any) -> Mapping[str, Any]:
    """The attributes as a dict, which is much quicker to iterate than the SDK's mapping."""
    return attributes.copy() if attributes else {}


def split(
    spans: Iterable[ReadableSpan], most_bytes: int = BATCH_BYTES, most_spans: int = BATCH_SPANS
) -> Iterator[list[ReadableSpan]]:
    """Split spans, in order, into lists that each fit one request."""
    batch: list[ReadableSpan] = []
    total = 0
    for span in spans:
        size = span_bytes(span)
        if batch and (total + size > most_bytes or len(batch) >= most_spans):
            yield batch
            batch, total = [], 0
        batch.append(span)
        total += size
    if batch:
        yield batch


def encode(batch: Sequence[ReadableSpan]) -> Any:
    """Make the `ExportTraceServiceRequest` that the SDK's encoder would, in place and so without its copies.

    Other code's text has not passed our sanitizer, and one lone surrogate in it would lose the batch.
    """
    origins: dict[Any, dict[Any, list[ReadableSpan]]] = {}
    for (resource, scope), spans in groupby(batch, lambda span: (span.resource, span.instrumentation_scope)):
        origins.setdefault(resource, {}).setdefault(scope, []).extend(spans)
    request = ExportTraceServiceRequest()
    for resource, scopes in origins.items():
        group = request.resource_spans.add(resource={}, schema_url=resource.schema_url)
        _add_pairs(group.resource.attributes, as_dict(resource.attributes))
        for scope, members in scopes.items():
            scoped = group.scope_spans.add(scope={}, schema_url=scope and scope.schema_url)
            if scope is not None:
                scoped.scope.name, scoped.scope.version = scope.name or "", scope.version or ""
                _add_pairs(scoped.scope.attributes, as_dict(scope.attributes))
            for span in members:
                _add_span(scoped.spans, span)
    return request


def _add_span(spans: Any, span: Any) -> None:
    context, parent, status = span.context, span.parent, span.status
    encoded = _add_with_ids(spans, context, span.attributes, span.dropped_attributes)
    encoded.name, encoded.kind = fix_surrogates(span.name), span.kind.value + 1  # OTLP's 0 is "unspecified"
    encoded.start_time_unix_nano, encoded.end_time_unix_nano = span.start_time or 0, span.end_time or 0
    encoded.dropped_events_count, encoded.dropped_links_count = span.dropped_events, span.dropped_links
    encoded.status.code = status.status_code.value
    encoded.status.message = fix_surrogates(status.description or "")
    encoded.flags = _REMOTE if parent and parent.is_remote else _LOCAL
    if parent:
        encoded.parent_span_id = parent.span_id.to_bytes(8)
    if context.trace_state:
        encoded.trace_state = context.trace_state.to_header()
    for event in span.events:
        added = encoded.events.add(name=fix_surrogates(event.name), time_unix_nano=event.timestamp)
        added.dropped_attributes_count = event.dropped_attributes
        _add_pairs(added.attributes, as_dict(event.attributes))
    for link in span.links:
        added = _add_with_ids(encoded.links, link.context, link.attributes, link.dropped_attributes)
        added.flags = _REMOTE if link.context.is_remote else _LOCAL


def _add_with_ids(messages: Any, context: SpanContext, attributes: Any, dropped: int) -> Any:
    """Add a span or a link, with the fields that both have."""
    added = messages.add(trace_id=context.trace_id.to_bytes(16), span_id=context.span_id.to_bytes(8))
    added.dropped_attributes_count = dropped
    _add_pairs(added.attributes, as_dict(attributes))
    return added


def _add_pairs(pairs: Any, attributes: Mapping[Any, Any]) -> None:
    for key, value in attributes.items():
        pair = pairs.add()
        pair.key = fix_surrogates(str(key))
        _set_value(pair.value, value)


def _set_value(target: Any, value: Any) -> None:
    if isinstance(value, str):
        target.string_value = fix_surrogates(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, bytes):
        target.bytes_value = value
    elif isinstance(value, Sequence):
        target.array_value.SetInParent()
        for item in value:
            _set_value(target.array_value.values.add(), item)
    elif isinstance(value, Mapping):
        target.kvlist_value.SetInParent()
        _add_pairs(target.kvlist_value.values, value)
    elif value is None:
        target.SetInParent()
    else:  # such as an integer that 64 bits cannot hold
        target.string_value = fix_surrogates(str(value))
