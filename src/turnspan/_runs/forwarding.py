"""A stand-in for the current span, so that other instrumentation nests under the open turn."""

from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._deliver.delegating import DelegatingSpan
from turnspan._runs.run import Run


class ForwardingSpan(DelegatingSpan):
    """The current span inside an agent. It stands for the open turn's span, or else the run's."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def target(self) -> trace.Span:
        return self.run.writer.started_span(self.run.state.turn).span


class WaitingSpan(DelegatingSpan):
    """The current span inside a framework's agent. Until that has a run, it stands for the span outside."""

    def __init__(self, find_run: Callable[[], Run | None], outer: Context) -> None:
        self._find_run, self._outer = find_run, outer

    @property
    def target(self) -> trace.Span:
        run = self._find_run()
        return trace.get_current_span(self._outer) if run is None or run.ended else ForwardingSpan(run).target


def with_real_span(context: Context) -> Context:
    """Replace a `ForwardingSpan` in `context` by what it stands for, or by nothing if its run has ended."""
    span = trace.get_current_span(context)
    if isinstance(span, WaitingSpan):
        return with_real_span(trace.set_span_in_context(span.target, context))
    if not isinstance(span, ForwardingSpan):
        return context
    return span.run.outer if span.run.ended else trace.set_span_in_context(span.target, context)
