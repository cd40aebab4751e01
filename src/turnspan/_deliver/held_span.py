"""Another library's span, kept where we can read it until it ends."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Status, StatusCode

from turnspan._deliver.delegating import DelegatingSpan


class HeldSpan(DelegatingSpan):
    """Remembers what is written to it, and passes that on to the provider's span, if it has one."""

    def __init__(self, name: str, attributes: Mapping[str, Any] | None) -> None:
        self.name, self.attributes = name, dict(attributes or {})
        self.real: trace.Span | None = None
        self.start_time, self.is_open = time.time_ns(), True
        self.status = Status()
        self.error: BaseException | None = None
        self.held_events: list[tuple[str, Any, int]] = []

    @property
    def target(self) -> trace.Span:
        return self.real or trace.INVALID_SPAN

    # An application's processor may look at a span's parent only if that is a `ReadableSpan`.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real or self)

    def is_recording(self) -> bool:
        return self.is_open

    def set_attributes(self, attributes: Any) -> None:
        self.attributes.update(attributes)
        self.target.set_attributes(attributes)

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self.held_events.append((name, attributes, timestamp or time.time_ns()))
        self.target.add_event(name, attributes, timestamp)

    def update_name(self, name: str) -> None:
        self.name = name
        self.target.update_name(name)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self.status = status if isinstance(status, Status) else Status(status, description)
        self.target.set_status(status, description)

    def record_exception(self, exception: BaseException, *args: Any, **kwargs: Any) -> None:
        self.error = exception
        self.target.record_exception(exception, *args, **kwargs)

    def export(self, start: Callable[..., trace.Span], end_time: int | None) -> None:
        """Write it all to the span that `start` makes, and end that."""
        span = start(self.name, attributes=self.attributes, start_time=self.start_time)
        for event in self.held_events:
            span.add_event(*event)
        if self.error is not None:
            span.record_exception(self.error)
        span.set_status(self.status)
        span.end(end_time)
