"""Noticing that other instrumentation has wrapped a client's method."""

import re
from typing import Any

_TRACING_MODULE = re.compile(r"telemetry|instrument|trac(?:e|ing)|langfuse|logfire|openlit|agentops")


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
