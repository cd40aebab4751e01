"""Starting and ending one run's spans, on the provider and on the sinks alike."""

import os
import random
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Literal

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, Tracer

from turnspan._base.faults import contained, report
from turnspan._model import hashing, names
from turnspan._model.entries import Attributes, Entry, Sink, SpanData, SpanRole
from turnspan._text.fit import Budget

# Not the shared generator: a program that seeds it must get the same numbers with us as without.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


# The id that our provider gives its next span, where the journal has chosen one already.
chosen_span_id = ContextVar("turnspan.chosen_span_id", default=0)


def new_id(bits: int) -> int:
    """Make a random trace or span id, which is never zero."""
    return _random.getrandbits(bits) or 1


class _JournalSpan(NonRecordingSpan):
    """A span that only the sinks get. Its `ids` are kept out of its context, which requests would carry."""

    def __init__(self, outer: SpanContext, ids: SpanContext) -> None:
        super().__init__(outer)
        self.ids = ids


class OpenSpan:
    """A span that has started: the provider's `span`, its `ids`, and the `data` that the sinks will get."""

    __slots__ = ("context", "data", "ids", "span", "written")

    def __init__(
        self, span: Span, ids: SpanContext, outer: Context, data: SpanData, written: Attributes
    ) -> None:
        self.written = written  # the attributes that we have put on the provider's span
        self.span = span
        self.ids = ids
        self.data = data
        self.context = trace.set_span_in_context(span, outer)  # in which this span is the current one


# Tells our provider's gate which parts of the span that is ending have been sanitized already.
ending_span: ContextVar[OpenSpan | None] = ContextVar("turnspan.ending_span", default=None)


class RunTracer:
    """Starts and ends one run's spans on a tracer, and hands their data to the sinks."""

    __slots__ = ("_run_id", "_sinks", "_tracer", "budget", "chain_head", "common")

    def __init__(
        self,
        tracer: Tracer,
        sinks: Sequence[Sink],
        budget: Budget,
        run_id: str,
        common: Attributes,
    ) -> None:
        self._tracer = tracer
        self._sinks = sinks
        self._run_id = run_id
        self.common = common  # on every span
        self.budget = budget
        self.chain_head: str | None = None

    def start(
        self,
        role: SpanRole,
        name: str,
        parent: OpenSpan | Context,
        attributes: Attributes,
        start: int,
    ) -> OpenSpan:
        """Start a span under one of ours, or under the span in a trace context. Times are in nanoseconds."""
        attributes.update(self.common)
        kind = SpanKind.CLIENT if role == "chat" else SpanKind.INTERNAL
        if isinstance(parent, OpenSpan):
            context, trace_id, parent_id = parent.context, parent.data.trace_id, parent.data.span_id
        else:
            above = trace.get_current_span(parent)
            outer = above.get_span_context()
            if isinstance(above, _JournalSpan) and not outer.is_valid:
                outer = above.ids
            context, trace_id, parent_id = parent, outer.trace_id, outer.span_id
        given = dict(attributes)
        try:
            span = self._tracer.start_span(name, context, kind, given, start_time=start)
            ids = span.get_span_context()
        except Exception as error:
            report("span processor", error)
            span, ids = trace.INVALID_SPAN, trace.INVALID_SPAN_CONTEXT
        if not ids.is_valid or ids.span_id == parent_id:
            # A no-op provider makes no ids, and the journal needs them.
            ids = SpanContext(trace_id or new_id(128), new_id(64), is_remote=False)
            span = _JournalSpan(trace.get_current_span(context).get_span_context(), ids)
        data = SpanData(role, name, ids.trace_id, ids.span_id, parent_id or None, start, 0, None, attributes)
        return OpenSpan(span, ids, context, data, given)

    def end(self, opened: OpenSpan, end: int, *, chained: bool = False) -> SpanData:
        """Write the span's data to it and end it. `chained` links it into the run's chain of hashes."""
        span, data = opened.span, opened.data
        data.end = end = max(end, data.start)
        attributes = data.attributes
        attributes.update(self.common)
        try:
            if chained:
                attributes[names.CHAIN_PREV] = self.chain_head or hashing.chain_start(self._run_id)
                attributes[names.CHAIN_HASH] = self.chain_head = hashing.chain_link(data)
            if span.is_recording():
                # Content last: if the provider has a low limit on attributes, the numbers stay.
                given = opened.written
                exported = {key: value for key, value in attributes.items() if given.get(key) is not value}
                exported |= self.budget.spend(data)
                span.set_attributes(exported)
                opened.written = given | exported
                if data.role != "run" and getattr(span, "name", None) != data.name:
                    span.update_name(data.name)
                for event in data.events:
                    span.add_event(event.name, self.budget.spend_on_event(event.attributes), event.time)
                if data.error is not None:
                    span.set_status(StatusCode.ERROR, self.budget.spend_on_text(data.error) or None)
        except Exception as error:
            report("writing a span", error)
        token = ending_span.set(opened)
        try:
            span.end(end)
        except Exception as error:
            report("span processor", error)
        finally:
            ending_span.reset(token)
        return data

    def announce(self, run: OpenSpan, caller: list[SpanData]) -> None:
        """Tell the sinks that the run has started, and from which turn of another run."""
        if self._sinks:
            data = run.data
            ids = (data.trace_id, data.span_id, data.parent_id)
            copy = SpanData("run", data.name, *ids, data.start, attributes=dict(data.attributes))
            self._write(Entry("start", self._run_id, [copy], caller=caller))

    def publish(
        self, kind: Literal["start", "action", "turn", "end"], spans: list[SpanData], turn: int | None = None
    ) -> None:
        """Write one entry to every sink. One that fails does not stop the others."""
        if self._sinks:
            self._write(Entry(kind, self._run_id, spans, turn))

    def _write(self, entry: Entry) -> None:
        for sink in self._sinks:
            with contained(type(sink).__name__):
                sink.write(entry)
