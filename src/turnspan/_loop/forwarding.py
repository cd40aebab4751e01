"""A stand-in for the current span, so that other instrumentation nests under the open turn."""

from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._export.delegating import DelegatingSpan

if TYPE_CHECKING:
    from turnspan._loop.run import Run


class ForwardingSpan(DelegatingSpan):
    def __init__(self, run: "Run") -> None:
        self.run = run

    @property
    def target(self) -> trace.Span:
        turn = self.run.turn
        return (self.run.span if turn is None else turn.span).span


def settled(context: Context) -> Context:
    """`context` with a real span in it. A thread may have outlived the run that started it."""
    span = trace.get_current_span(context)
    if not isinstance(span, ForwardingSpan):
        return context
    return span.run.outer if span.run.ended else trace.set_span_in_context(span.target, context)
