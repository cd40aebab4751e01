"""A span that hands every call on to another."""

from typing import Any

from opentelemetry import trace


class DelegatingSpan(trace.Span):
    """Base for a span that stands for `target`, which may change or be made late."""

    @property
    def target(self) -> trace.Span:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def end(self, end_time: int | None = None) -> None:
        """Do nothing: the run ends its own spans."""

    def get_span_context(self) -> trace.SpanContext:
        return self.target.get_span_context()

    def is_recording(self) -> bool:
        return self.target.is_recording()

    def set_attributes(self, attributes: Any) -> None:
        self.target.set_attributes(attributes)

    def set_attribute(self, key: str, value: Any) -> None:
        self.target.set_attribute(key, value)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        self.target.add_event(*args, **kwargs)

    def add_link(self, *args: Any, **kwargs: Any) -> None:
        self.target.add_link(*args, **kwargs)

    def update_name(self, name: str) -> None:
        self.target.update_name(name)

    def set_status(self, *args: Any, **kwargs: Any) -> None:
        self.target.set_status(*args, **kwargs)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        self.target.record_exception(*args, **kwargs)
