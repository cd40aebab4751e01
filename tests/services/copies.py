"""Many runs made from one that a program really sent, by giving its spans new ids."""

import hashlib

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

BATCH_BYTES = 2**20


def copy_of(span, trace):
    """The span as a part of the trace with this name. The name alone decides the trace's id."""

    def renamed(old_id):
        return old_id and hashlib.sha256(trace.encode() + old_id).digest()[:8]

    copy = Span()
    copy.CopyFrom(span)
    copy.trace_id = hashlib.sha256(trace.encode()).digest()[:16]
    copy.span_id = renamed(span.span_id)
    copy.parent_span_id = renamed(span.parent_span_id)
    return copy


def batches(spans, template):
    """Encoded requests that hold the spans, with the resource and scope of the encoded `template`."""
    request = ExportTraceServiceRequest.FromString(template)
    held = request.resource_spans[0].scope_spans[0].spans
    del held[:]
    size = 0
    for span in spans:
        held.append(span)
        size += span.ByteSize()
        if size >= BATCH_BYTES:
            yield request.SerializeToString()
            del held[:]
            size = 0
    if held:
        yield request.SerializeToString()
