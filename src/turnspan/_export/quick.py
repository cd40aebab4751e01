"""Turn, chat and tool spans that skip the SDK's bookkeeping, where the provider is our own.

There, no processor but ours can see a span before it ends. One that the program writes to, or that
has events or a status, becomes an SDK span with the same id at that moment.
"""

import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, Status

from turnspan._export.delegating import DelegatingSpan
from turnspan._export.spans import new_id
from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._version import VERSION

_UNSET = Status()


class PrivateIds(IdGenerator):
    """The stock one draws from `random`, and so changes the numbers of a program that seeds it."""

    def __init__(self) -> None:
        self.promised = threading.local()

    def generate_span_id(self) -> int:
        return vars(self.promised).pop("span_id", None) or new_id(64)

    def generate_trace_id(self) -> int:
        return new_id(128)


class QuickSpans:
    def __init__(
        self, provider: TracerProvider, ids: PrivateIds, deliver: Callable[[ReadableSpan], None]
    ) -> None:
        self.tracer = provider.get_tracer(names.SCOPE, VERSION)
        self.scope = InstrumentationScope(names.SCOPE, VERSION)
        self.resource = provider.resource
        self.ids = ids
        self.deliver = deliver

    @staticmethod
    def suit(provider: TracerProvider) -> bool:
        """The stock samplers give a span its parent's verdict, and the stock limits are above our needs."""
        limits: Any = provider._span_limits
        return (
            type(provider.sampler).__module__ == "opentelemetry.sdk.trace.sampling"
            and limits.max_span_attribute_length is None
            and (limits.max_span_attributes is None or limits.max_span_attributes >= 128)
        )

    def start(self, name: str, parent: SpanContext, kind: SpanKind, start: int) -> "QuickSpan":
        return QuickSpan(self, name, parent, kind, start)


class QuickSpan(DelegatingSpan):
    def __init__(self, maker: QuickSpans, name: str, parent: SpanContext, kind: SpanKind, start: int) -> None:
        self._maker, self._name, self._parent, self._kind, self._start = maker, name, parent, kind, start
        self._ids = SpanContext(parent.trace_id, new_id(64), False, parent.trace_flags, parent.trace_state)
        self._made: dict[None, trace.Span] = {}  # `setdefault` settles a race with no lock

    @property
    def target(self) -> trace.Span:
        if not self._made:
            self._maker.ids.promised.span_id = self._ids.span_id
            context = trace.set_span_in_context(NonRecordingSpan(self._parent))
            span = self._maker.tracer.start_span(self._name, context, self._kind, start_time=self._start)
            self._made.setdefault(None, span)
        return self._made[None]

    def get_span_context(self) -> SpanContext:
        return self._ids

    def is_recording(self) -> bool:
        return not self._made or self.target.is_recording()

    def end_quickly(self, data: SpanData, attributes: Attributes) -> bool:
        """False if it has to be ended as an SDK span."""
        ended = trace.INVALID_SPAN
        if data.events or data.error is not None or self._made.setdefault(None, ended) is not ended:
            return False
        maker = self._maker
        maker.deliver(
            ReadableSpan(
                data.name,
                self._ids,
                self._parent,
                maker.resource,
                attributes,
                kind=self._kind,
                status=_UNSET,
                start_time=data.start,
                end_time=data.end,
                instrumentation_scope=maker.scope,
            )
        )
        return True
