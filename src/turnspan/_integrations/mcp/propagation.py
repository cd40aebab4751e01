"""Taking a trace from an MCP client to its server, in the request's `_meta`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._deliver import sdk_compat
from turnspan._runs import active, scope

# Not the global propagator, which would also hand the program's baggage to someone else's server.
_PROPAGATOR = TraceContextTextMapPropagator()
_MCP_SCOPE = "mcp-python-sdk"


def with_trace(meta: Any) -> Any:
    """A copy of a request's `meta` that names the tool's span. One that names a span already is kept."""
    call = scope.live().tool
    if call is None or not (meta is None or (isinstance(meta, dict) and "traceparent" not in meta)):
        return meta
    span, ids = call.span.span, call.span.ids
    if not span.get_span_context().is_valid and call.run.writer.capture.has_journal:
        # Only the journal has the span. Unless it is marked as sampled, the server would export nothing.
        sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
        span = trace.NonRecordingSpan(trace.SpanContext(ids.trace_id, ids.span_id, False, sampled))
    entries: dict[str, str] = {}
    _PROPAGATOR.inject(entries, trace.set_span_in_context(span))
    return entries | (meta or {}) if entries else meta


class _SpanlessTracer(trace.Tracer):
    """Makes no spans, but puts in force the parent that it is given, so that a trace goes on through it."""

    def start_span(self, name: str, context: Context | None = None, *args: Any, **kwargs: Any) -> trace.Span:
        return trace.NonRecordingSpan(trace.get_current_span(context).get_span_context())

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, name: str, context: Context | None = None, *args: Any, **kwargs: Any
    ) -> Iterator[trace.Span]:
        token = None if context is None else otel_context.attach(context)
        try:
            yield self.start_span(name)
        finally:
            if token is not None:
                otel_context.detach(token)


def _leave_out_own_spans(patches: Patches, module: Any) -> None:
    """Keep mcp 2's spans off our provider: they repeat the tool's, and quote errors unredacted."""
    sdk_compat.replace_proxy_tracer(patches, _MCP_SCOPE, _SpanlessTracer())


class _InCallersTrace:
    """A server's handler of tool calls, run under the span that the request names."""

    def __init__(self, handler: Any) -> None:
        self.__wrapped__ = handler

    async def __call__(self, request: Any) -> Any:
        token = None
        with contained("reading an MCP request's trace"):
            meta = getattr(request.params.meta, "model_extra", None) or {}
            entries = {key: value for key, value in meta.items() if type(value) is str}
            if active.runtime is not None and "traceparent" in entries:
                token = otel_context.attach(_PROPAGATOR.extract(entries, otel_context.get_current()))
        try:
            return await self.__wrapped__(request)
        finally:
            if token is not None:
                otel_context.detach(token)


def _patch_server(patches: Patches, module: Any) -> None:
    if not hasattr(module.Server, "call_tool"):
        return  # mcp 2, which reads the trace itself
    original = module.Server.run

    @patches.replacing(module.Server, "run")
    async def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contained("patching an MCP server"):
            from mcp.types import CallToolRequest

            handler = self.request_handlers.get(CallToolRequest)
            if handler is not None and not isinstance(handler, _InCallersTrace):
                self.request_handlers[CallToolRequest] = _InCallersTrace(handler)
        return await original(self, *args, **kwargs)


def install(patches: Patches) -> None:
    """Have the work of a server in this process join its caller's trace."""
    when_imported(patches, "mcp.shared.jsonrpc_dispatcher", _leave_out_own_spans)  # only mcp 2 has it
    when_imported(patches, "mcp.server.lowlevel.server", _patch_server)
