"""One test span through the transport that a traced program uses, and what came back."""

import contextlib

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from turnspan._base.version import VERSION
from turnspan._deliver.otlp import targets
from turnspan._deliver.otlp.batches import encode
from turnspan._deliver.otlp.client import open_transport
from turnspan._deliver.otlp.transport import Response
from turnspan._deliver.resource import make_resource
from turnspan._deliver.spans import new_id
from turnspan._model import names


def make_span(now: int) -> ReadableSpan:
    """Make a finished span that ended at `now`, in nanoseconds."""
    context = SpanContext(new_id(128), new_id(64), False, TraceFlags(TraceFlags.SAMPLED))
    return ReadableSpan(
        "turnspan doctor",
        context,
        resource=make_resource("turnspan"),
        instrumentation_scope=InstrumentationScope(names.SCOPE, VERSION),
        start_time=now - 1_000_000,
        end_time=now,
    )


def send(span: ReadableSpan) -> tuple[Response, targets.Connection]:
    """Send the span, with no backing off and no redirect. Give the response and the connection used."""
    connection = targets.connection()
    with contextlib.closing(open_transport(connection, follows_redirects=False)) as transport:
        return transport.send(encode([span]), connection.timeout), connection
