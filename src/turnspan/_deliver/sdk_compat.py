"""Every use of a private OpenTelemetry name. Each says why there is no public way, and has a fallback."""

import os
from collections.abc import Callable
from typing import Any

from opentelemetry import context, metrics, trace

from turnspan._base.faults import warn_once
from turnspan._base.patching import Patches

_PROXY_FIELDS = ("_instrumenting_module_name", "_instrumenting_library_version", "_schema_url")
_SUPPRESSION_KEY = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
_LENGTH_VARIABLES = ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")

_tracer_by_scope: dict[str, trace.Tracer] = {}
_no_op_wrappers: list[Callable[[trace.Tracer, str], trace.Tracer]] = []


def route_proxy_tracers(
    patches: Patches, tracer_for: Callable[[str, str | None, str | None], trace.Tracer | None]
) -> None:
    """While no global provider is set, send other libraries' spans to `tracer_for(name, version, schema)`.

    The public way is to set the global provider, but that can be done only once, and the application
    could no longer set its own. Fallback: a warning, and only our own spans are exported.
    """
    original = vars(trace.ProxyTracer).get("_tracer")
    sample = trace.ProxyTracer(__name__)
    if not (isinstance(original, property) and all(hasattr(sample, name) for name in _PROXY_FIELDS)):
        warn_once(
            "proxy tracers", "spans of other instrumentation need a global TracerProvider to be exported."
        )
        return

    def resolve(proxy: trace.ProxyTracer) -> Any:
        tracer = original.__get__(proxy)
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            scope = [getattr(proxy, name) for name in _PROXY_FIELDS]
            tracer = _tracer_by_scope.get(scope[0]) or tracer_for(*scope) or tracer
        if _no_op_wrappers and isinstance(tracer, trace.NoOpTracer):
            return _no_op_wrappers[-1](tracer, proxy._instrumenting_module_name)
        return tracer

    patches.replace(trace.ProxyTracer, "_tracer", property(resolve))


def replace_proxy_tracer(patches: Patches, scope: str, tracer: trace.Tracer) -> None:
    """Give one library this tracer, wherever the spans of the others are routed."""
    _tracer_by_scope[scope] = tracer
    patches.on_undo(lambda: _tracer_by_scope.pop(scope, None))
    route_proxy_tracers(patches, lambda *_: None)


def wrap_no_op_tracers(patches: Patches, wrap: Callable[[trace.Tracer, str], trace.Tracer]) -> None:
    """Give `wrap(tracer, name)` to each library whose spans `route_proxy_tracers` sends nowhere."""
    _no_op_wrappers.append(wrap)
    patches.on_undo(lambda: _no_op_wrappers.remove(wrap))


def library_of(tracer: object) -> str:
    """The name that a tracer of the SDK was asked for by.

    Its public `instrumentation_info` is deprecated. Fallback: that.
    """
    scope = getattr(tracer, "_instrumentation_scope", None) or getattr(tracer, "instrumentation_info", None)
    return str(getattr(scope, "name", ""))


def is_placeholder(provider: object) -> bool:
    """Whether this is what the API hands out until the application sets a global provider.

    The class for metrics is private, so it is known by its package, where the only other provider is the
    no-op one. Fallback: a placeholder from elsewhere is used as if it were the application's provider.
    """
    if isinstance(provider, metrics.MeterProvider):
        is_from_api = type(provider).__module__.startswith(metrics.__name__)
        return is_from_api and not isinstance(provider, metrics.NoOpMeterProvider)
    return isinstance(provider, trace.ProxyTracerProvider)


def attribute_length_limit(provider: object) -> int | None:
    """The length at which the provider cuts an attribute, which would break JSON that we had not cut first.

    A provider takes its limits but does not show them. Fallback: the standard variables.
    """
    limits = getattr(provider, "_span_limits", None)
    limit = getattr(limits, "max_span_attribute_length", "unknown")
    if limit is None or type(limit) is int:
        return limit
    values = (os.environ.get(name, "").strip() for name in _LENGTH_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def is_instrumentation_suppressed() -> bool:
    """Whether someone has set the key that `suppress_instrumentation` sets."""
    return bool(context.get_value(_SUPPRESSION_KEY))


def suppress_instrumentation() -> None:
    """Keep HTTP and gRPC instrumentation from tracing this thread, where each export would make a span.

    The API keeps the key private. Fallback: the plain key, which instrumentation also reads.
    """
    context.attach(context.set_value(_SUPPRESSION_KEY, True))


class IgnoresForks:
    """A mixin for a provider of ours, which a forked child never uses. Its place is before the SDK's class.

    The SDK detects the resource again in each child, on a thread pool. Under gevent that lets the parent's
    greenlets run on in the child of `subprocess`, which is a fork. An SDK without this method is unaffected.
    """

    def _handle_fork(self) -> None:
        """Do nothing."""
