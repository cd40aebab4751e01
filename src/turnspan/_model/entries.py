"""Finished spans as plain data, for everything that is not an OpenTelemetry provider."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

AttributeValue = str | bool | int | float | Sequence[str]
Attributes = dict[str, AttributeValue]
SpanRole = Literal["run", "turn", "chat", "tool"]

LATE = "late"  # the `react.call.outcome` of the span that says how a tool ended after its timeout


@dataclass(slots=True)
class Event:
    """An event on a span."""

    name: str
    time: int
    attributes: Attributes


@dataclass(slots=True)
class SpanData:
    """One span. All of its text has been sanitized and obeys the `content` setting."""

    role: SpanRole
    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    start: int  # nanoseconds since the epoch
    end: int = 0  # 0 while the span is open
    error: str | None = None  # the status text of a failed span, which may be empty
    # Numbers, names and hashes, exactly as exported.
    attributes: Attributes = field(default_factory=dict)
    # Attribute name -> the whole of its content: a string, or a list for the `gen_ai.*` messages,
    # instructions and tool definitions. `fit.fit` gives the value that a backend gets.
    content: dict[str, Any] = field(default_factory=dict)
    # JSON values that only the journal keeps, because reproducing or auditing a run needs them.
    evidence: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    # Its tool definitions as exported, by size limit. Spans with the same definitions share this.
    fitted_tools: dict[int, str] | None = field(default=None, compare=False, repr=False)


@dataclass(slots=True)
class Entry:
    """A step in a run's life. It is handed over once and must not be changed.

    start:  the run span, still open.
    action: one wrapped tool's span, as its call begins (still open) or ends. A later entry repeats it.
    turn:   the turn span, then every chat and tool span under it, in the order they ended.
    end:    the run span, then the chat and tool spans that belong to no turn's entry.
    """

    kind: Literal["start", "action", "turn", "end"]
    run_id: str
    spans: list[SpanData]
    turn: int | None = None  # of an action: the index of the turn that it began in, if any
    # Of a nested run's start: the open turn that began it, then that turn's calls so far. Never stored.
    caller: Sequence[SpanData] = ()


class Sink(Protocol):
    """Gets the entries of every run, sampled or not, on the agent's own thread."""

    def write(self, entry: Entry) -> None: ...

    def flush(self, timeout: float) -> bool:
        """True if everything written so far was stored in time."""

    def close(self, timeout: float) -> None: ...
