"""A quicker way to the same OTLP message.

The stock encoder builds two messages for each attribute and copies them upward, which is a third
of all that a turn costs. Filling them in place gives the same spans; a test holds the two together.
"""

import sys
from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.trace import StatusCode

from turnspan._model import names

# Attributes whose values recur from span to span, and so are encoded once for each batch.
_RECURRING = frozenset(
    {
        names.OPERATION,
        names.AGENT_NAME,
        names.CONVERSATION_ID,
        names.RUN_ID,
        names.TURN_OUTCOME,
        names.ACTION_NAME,
        names.PROMPT_HASH,
        names.PROMPT_SOURCE,
        names.TOOLS_HASH,
        names.PERMISSIONS_VERDICT,
        names.PROVIDER,
        names.SERVER_ADDRESS,
        names.REQUEST_MODEL,
        names.RESPONSE_MODEL,
        names.OPENAI_API_TYPE,
        names.OPENAI_SERVICE_TIER,
        names.OPENAI_FINGERPRINT,
        names.TOOL_NAME,
        names.TOOL_VERSION,
    }
)


class _Fragments(dict[tuple[str, str], bytes]):
    def __missing__(self, pair: tuple[str, str]) -> bytes:
        message = Span()
        message.attributes.add(key=pair[0]).value.string_value = pair[1]
        self[pair] = message.SerializeToString()
        return self[pair]


class Batch(list[ReadableSpan]):
    """Spans of one provider of ours. Any other list is left to the stock encoder."""


def use_for(exporter: SpanExporter) -> None:
    """The exporters take no encoder as an argument, so it is replaced in their module."""
    module: Any = sys.modules[type(exporter).__module__]
    if getattr(module, "encode_spans", None) is encode_spans:
        module.encode_spans = encode


def _is_plain(span: ReadableSpan) -> bool:
    scope, parent = span.instrumentation_scope, span.parent
    return (
        scope is not None
        and scope.name == names.SCOPE
        and parent is not None
        and not (
            parent.is_remote
            or span.context.trace_state
            or span._events
            or span._links
            or span.dropped_attributes
        )
        and span.status.status_code is StatusCode.UNSET
    )


def encode(spans: Sequence[ReadableSpan]) -> Any:
    if type(spans) is not Batch:
        return encode_spans(spans)
    groups: dict[Any, list[ReadableSpan]] = {}
    others = []
    for span in spans:
        if _is_plain(span):
            groups.setdefault((span.kind, span.context.trace_flags), []).append(span)
        else:
            others.append(span)
    # The first of each group shows what the stock encoder makes of the fields that its spans share.
    request = encode_spans([group[0] for group in groups.values()] + others)
    if groups:
        fragments = _Fragments()
        encoded = request.resource_spans[0].scope_spans[0].spans
        for position, group in enumerate(groups.values()):
            kind, flags = encoded[position].kind, encoded[position].flags
            for span in group[1:]:
                try:
                    _fill(encoded.add(kind=kind, flags=flags), span, fragments)
                except (TypeError, ValueError):  # a value that the program set on our span
                    encoded[-1].CopyFrom(encode_spans([span]).resource_spans[0].scope_spans[0].spans[0])
    return request


def _fill(message: Any, span: Any, fragments: _Fragments) -> None:
    context = span.context
    message.trace_id = context.trace_id.to_bytes(16)
    message.span_id = context.span_id.to_bytes(8)
    message.parent_span_id = span.parent.span_id.to_bytes(8)
    message.name = span.name
    message.start_time_unix_nano, message.end_time_unix_nano = span.start_time, span.end_time
    message.status.SetInParent()
    add, recurring = message.attributes.add, []
    for key, value in getattr(span._attributes, "_dict", span._attributes).items():
        kind = type(value)
        if kind is str and key in _RECURRING:
            recurring.append(fragments[key, value])
            continue
        pair = add()
        pair.key = key
        if kind is str:
            pair.value.string_value = value
        elif kind is int:
            pair.value.int_value = value
        elif kind is float:
            pair.value.double_value = value
        elif kind is bool:
            pair.value.bool_value = value
        elif kind is tuple and value:
            add_item = pair.value.array_value.values.add
            for item in value:
                if type(item) is not str:
                    raise TypeError
                add_item().string_value = item
        else:
            raise TypeError
    message.MergeFromString(b"".join(recurring))
