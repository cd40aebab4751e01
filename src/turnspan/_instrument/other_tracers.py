"""Noticing that other instrumentation traces the same client."""

import re
from typing import Any

from opentelemetry import trace

from turnspan._export.delegating import DelegatingSpan
from turnspan._faults import warn_once
from turnspan._formats.wire import mapping
from turnspan._model import names

_MODEL_KEYS = (names.REQUEST_MODEL, "llm.system")
_TRACING_MODULE = re.compile(r"telemetry|instrument|trac(?:e|ing)|langfuse|logfire|openlit|agentops")


def _warn(source: str, library: str) -> None:
    warn_once(
        "another tracer",
        f"{source} also traces the {library} client, so a backend that gets both will count its tokens "
        "twice. Remove that instrumentation, or name it in OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
    )


def check_enclosing_span(library: str) -> None:
    """Warn if the current span is another tracer's span for a model call."""
    span = trace.get_current_span()
    if isinstance(span, DelegatingSpan):
        return
    source = getattr(getattr(span, "instrumentation_scope", None), "name", names.SCOPE)
    if source != names.SCOPE and any(key in (getattr(span, "attributes", None) or ()) for key in _MODEL_KEYS):
        _warn(source, library)


def check_wrappers(library: str, *methods: Any) -> None:
    """Warn if another tracer has wrapped one of the methods. Its span may not be the current one."""
    for method in methods:
        if (source := tracer_in(method)) is not None:
            _warn(source, library)
        if library == "anthropic" and _traces_itself(getattr(method, "__self__", None)):
            warn_once(
                "the client's own spans",
                "the anthropic client also traces itself, so a backend that gets both will count its tokens "
                "twice. Set ANTHROPIC_OPEN_TELEMETRY=false, or give the client open_telemetry=False.",
            )


def _traces_itself(client: Any) -> bool:
    """Whether an anthropic client has its own spans on, and a provider of the application's to take them."""
    options = mapping(getattr(client, "open_telemetry", None))
    if not mapping(options.get("traces")).get("enabled"):
        return False
    provider = options.get("tracer_provider") or trace.get_tracer_provider()
    return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def tracer_in(function: Any) -> str | None:
    """The module of another tracer that has wrapped or replaced the function."""
    while function is not None:
        wrapper = getattr(function, "_self_wrapper", function)
        # `__module__` is copied from what is wrapped. The globals tell where the wrapper was written.
        source: str = getattr(wrapper, "__globals__", {}).get("__name__") or type(wrapper).__module__
        if _TRACING_MODULE.search(source) and not source.startswith("turnspan."):
            return source
        function = getattr(function, "__wrapped__", None)
    return None
