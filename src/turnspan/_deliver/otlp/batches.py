"""Finished spans as OTLP requests: small enough for a backend, and with nothing that cannot be encoded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, Status

from turnspan._text.sanitizer import fix_surrogates

BATCH_BYTES = 3 * 1024 * 1024  # gRPC servers refuse a message over 4 MiB
BATCH_SPANS = 512


def span_bytes(span: ReadableSpan) -> int:
    """Estimate a span's encoded size. It errs on the high side, and costs far less than encoding."""
    size = 256 + _attribute_bytes(span.attributes) + len(span.status.description or "") * 4
    return size + sum(64 + _attribute_bytes(event.attributes) for event in span.events)


def _attribute_bytes(attributes: Mapping[str, Any] | None) -> int:
    size = 0
    for value in _plain(attributes).values():
        size += 64
        if type(value) is str:
            size += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif type(value) not in (int, float, bool):
            size += len(str(value).encode(errors="replace"))
    return size


def _plain(attributes: Any) -> Mapping[str, Any]:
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
    """Make the `ExportTraceServiceRequest` for a batch.

    Other code's text has not passed our sanitizer, and one lone surrogate in it would lose the batch.
    """
    return encode_spans([span if _is_encodable(span) else _mended(span) for span in batch])


def _is_encodable(span: ReadableSpan) -> bool:
    attributes = _plain(span.attributes)
    # Nearly all are ASCII or small, and are passed without a call.
    parts: list[Any] = [
        value
        for value in (span.name, span.status.description, *attributes, *attributes.values())
        if not (value.isascii() if type(value) is str else type(value) is int and 0 <= value < 2**62)
    ]
    parts += [(event.name, event.attributes) for event in span.events]
    parts += [link.attributes for link in span.links]
    return _is_sound(parts)


def _is_sound(value: Any) -> bool:
    if value is None or type(value) in (float, bool):
        return True
    if isinstance(value, str):
        return value.isascii() or fix_surrogates(value) is value
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    if isinstance(value, list | tuple):
        return all(map(_is_sound, value))
    return not isinstance(value, Mapping) or (_is_sound(list(value)) and _is_sound(list(value.values())))


def _mend(value: Any) -> Any:
    """Replace lone surrogates, and spell out an integer that OTLP's 64 bits cannot hold."""
    if isinstance(value, Mapping):
        return {_mend(key): _mend(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_mend, value))
    return value if _is_sound(value) else fix_surrogates(str(value))


def _mended(span: ReadableSpan) -> ReadableSpan:
    return ReadableSpan(
        _mend(span.name),
        span.context,
        span.parent,
        span.resource,
        _mend(span.attributes),
        [Event(_mend(event.name), _mend(event.attributes), event.timestamp) for event in span.events],
        [Link(link.context, _mend(link.attributes)) for link in span.links],
        kind=span.kind,
        status=Status(span.status.status_code, _mend(span.status.description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
