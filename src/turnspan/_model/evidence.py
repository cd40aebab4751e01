"""The keys of a span's `evidence`: JSON values that only the journal keeps, for replay and audit.

The names are part of the stored format, so they never change. Any key may be absent, since most are
written only when all content is recorded.
"""

from dataclasses import dataclass
from typing import Any, Generic, NotRequired, TypedDict, TypeVar

from turnspan._model.entries import SpanData

T = TypeVar("T")


@dataclass(frozen=True)
class EvidenceKey(Generic[T]):
    """One stored key, and the type of the value under it."""

    name: str

    def read(self, span: SpanData) -> T | None:
        """Return the span's value for this key, or None if it has none."""
        value: T | None = span.evidence.get(self.name)
        return value

    def write(self, span: SpanData, value: T) -> None:
        """Store `value` on the span. Any text in it must be sanitized already."""
        span.evidence[self.name] = value


class Carried(TypedDict, total=False):
    """What a request repeated from the one before it, which its span therefore leaves out."""

    messages: list[list[int]]  # stretches of [position, position in the earlier request, length]
    instructions: bool
    tools: bool


class ResultForm(TypedDict):
    """How to turn the recorded text of a tool's result back into the value that it returned."""

    type: NotRequired[str]  # the name of its class; absent, like `is_text`, if a generator raised
    is_text: NotRequired[bool]  # False if the recorded text is JSON
    exact: bool  # False if the record would not decode to an equal value
    pieces: NotRequired[list[Any]]  # the items that a generator gave


class RaisedException(TypedDict):
    """An exception, in enough detail to raise one like it."""

    module: str
    type: str  # the qualified name of its class
    message: str
    arguments: NotRequired[list[Any]]
    status: NotRequired[Any]  # the HTTP status of a client's error
    body: NotRequired[Any]  # the response's body, likewise
    attributes: NotRequired[dict[str, Any]]


# On a run span

# The argument of an `@agent` that its first request holds: the question, without the loop's template.
QUESTION = EvidenceKey[str]("question")


# On a turn span

# The text of the prompt, on the first turn that uses it.
PROMPT = EvidenceKey[str]("prompt")
# What the rules saw and no attribute says. `facts.signals` makes it.
SIGNALS = EvidenceKey[dict[str, Any]]("signals")
# For each action that no wrapper took, what had wrapped a tool of its name: "code", targets, or nothing.
WRAPPED_BY = EvidenceKey[dict[str, list[str]]]("wrapped_by")

# On a chat span

# The name of the wire format, or `FUNCTION_API`.
API = EvidenceKey[str]("api")
FUNCTION_API = "function"  # a function wrapped with `llm` that called no client
# The request's body, less its messages, instructions and tools.
PARAMETERS = EvidenceKey[dict[str, Any]]("parameters")
# "grown" or "rewritten", when the request did more than add messages to the one before it.
SHAPE = EvidenceKey[str]("shape")
CARRIED = EvidenceKey[Carried]("carried")
# The "messages", "instructions" and "tools" that a client sent from inside an `llm` function.
SENT = EvidenceKey[dict[str, Any]]("sent")
# True for a side request, such as a summary, which the next request does not build on.
ASIDE = EvidenceKey[bool]("aside")
# The body of a small embedding or reranking, as JSON. Its REPLY is as `vectors.packed` gives it.
QUERY = EvidenceKey[str]("query")
# The reply in its wire format. For `FUNCTION_API`: "result", "exact", and "pieces" if it was streamed.
REPLY = EvidenceKey[Any]("reply")
# The only key of a REPLY whose HTTP status was no success. Under it are "status", "headers" and "text".
HTTP_ERROR = "http_error"
# What the call was billed for, as `Charge.encoded` gives it. It has no content, so it is always written.
CHARGE = EvidenceKey[dict[str, Any]]("charge")
# What the model call raised.
ERROR = EvidenceKey[RaisedException]("error")

# On a tool span

# True if the call came through a wrapped dispatcher.
DISPATCHED = EvidenceKey[bool]("dispatched")
# True if only a framework's hook saw the call, so that a replay cannot stand in for it.
WATCHED = EvidenceKey[bool]("watched")
RESULT = EvidenceKey[ResultForm]("result")
# What the tool raised.
EXCEPTION = EvidenceKey[RaisedException]("exception")

# On a run or a tool span

# The name of the integration that declared the run, or wrapped the tool.
FRAMEWORK = EvidenceKey[str]("framework")

# On a chat or a tool span

# "coroutine", "generator" or "async_generator", when a plain function returned one.
DEFERRED = EvidenceKey[str]("deferred")
