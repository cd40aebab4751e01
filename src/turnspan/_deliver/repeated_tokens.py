"""Keeping a model call's tokens off other libraries' spans, since our own span for the call has them.

A span that has ended cannot be changed, and a processor cannot hold one back from the others. So a span that
is open around one of our calls, or starts inside it, is given setters that pass over token counts. Calls that
we do not trace keep theirs, and so do spans on any other provider.
"""

import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, cast

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span

from turnspan._base.faults import contained, warn_once
from turnspan._model import names

_USAGE = ("gen_ai.usage.", "llm.token_count.", "llm.usage.", "llm.cost.", "operation.cost")
_MODEL_KEYS = (names.REQUEST_MODEL, "llm.system")
_MOST_OPEN_SPANS = 32

_OUR_CALL = otel_context.create_key("turnspan.call")
# Not only the current span and its ancestors: many tracers never make their span the current one.
_started_here: ContextVar[tuple["weakref.ref[Span]", ...]] = ContextVar("turnspan.other_spans", default=())


def count_only_on(ours: trace.Span, context: Context) -> Context:
    """Make `ours` the one span that has the tokens of a request. Gives the context to send it in."""
    current = trace.get_current_span()
    if _started_here.get() or isinstance(current, Span):
        with contained("looking for other tracers"):
            for span in (*_open_here(), current):
                if _is_beside(span, ours):
                    leave_out_usage(span)
            if ours.is_recording() and (source := _other_scope(current)) and not _is_beside(current, ours):
                _warn_if_for_a_model(current, source)
    return otel_context.set_value(_OUR_CALL, ours, context)


def note_start(span: trace.Span, context: Context | None) -> None:
    """Follow a span that another library has started. That has no effect until we trace a call."""
    if _is_beside(span, otel_context.get_value(_OUR_CALL, context)):
        leave_out_usage(span)
    elif _other_scope(span) is not None:
        _started_here.set(tuple(map(weakref.ref, [*_open_here(), cast("Span", span)][-_MOST_OPEN_SPANS:])))


def _open_here() -> list[Span]:
    return [span for held in _started_here.get() if (span := held()) is not None and span.is_recording()]


def _other_scope(span: object) -> str | None:
    """The name of the library that made a span, unless it is one of ours or records nothing."""
    name = span.instrumentation_scope.name if isinstance(span, Span) and span.instrumentation_scope else None
    return None if name == names.SCOPE else name


def _is_beside(span: Any, ours: Any) -> bool:
    """Whether it is another library's span on the provider of `ours`, which is still open."""
    if _other_scope(span) is None or ours is None or not ours.is_recording():
        return False
    return span.resource is getattr(ours, "resource", None)


def leave_out_usage(span: Any) -> None:
    """Have a span of the SDK pass over token counts from here on."""
    if "set_attributes" in vars(span):
        return
    set_all = weakref.WeakMethod(span.set_attributes)  # no cycle, so the span is freed when it ends

    def set_attributes(attributes: Mapping[str, Any]) -> None:
        if (original := set_all()) is not None:
            original({key: value for key, value in attributes.items() if not str(key).startswith(_USAGE)})

    span.set_attributes = set_attributes
    span.set_attribute = lambda key, value: set_attributes({key: value})


def _warn_if_for_a_model(span: Any, source: str) -> None:
    if any(key in span.attributes for key in _MODEL_KEYS):
        warn_once(
            "another tracer",
            f"{source} also traces model calls, on another tracer provider. A backend that gets both will "
            "count their tokens twice, so give both the same provider.",
        )
