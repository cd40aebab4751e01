"""What the two OTLP protocols have in common: one attempt to send, and what came of it."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Response:
    """What came of one attempt.

    `rejected` is OTLP's partial success, `page` a web page in place of an OTLP answer, `status` an HTTP
    or gRPC error, and `proxy` a proxy that could not be used. `detail` may quote a header that was sent.
    """

    kind: Literal["accepted", "rejected", "too_large", "page", "status", "proxy", "unanswered"]
    detail: str = ""
    status: int | str | None = None
    is_retryable: bool = False
    retry_after: float | None = None  # in seconds, if the server said
    rejected: int = 0  # spans or data points, in a partial success

    @property
    def is_final(self) -> bool:
        """Whether the backend has judged the spans themselves, so that sending them later would not help."""
        return self.kind in ("accepted", "rejected", "too_large")

    def lost(self, sent: int) -> int:
        """How many of the `sent` spans did not arrive."""
        return {"accepted": 0, "rejected": min(self.rejected, sent)}.get(self.kind, sent)


class Transport(Protocol):
    """A connection to an OTLP backend, for one signal. It neither retries nor logs."""

    def send(self, request: Any, timeout: float) -> Response:
        """Send an `Export...ServiceRequest` once."""

    def close(self) -> None: ...


def read_answer(answer: Any) -> Response:
    """Read an `Export...ServiceResponse` of either signal."""
    partial = answer.partial_success
    rejected = getattr(partial, "rejected_spans", 0) or getattr(partial, "rejected_data_points", 0)
    return Response("rejected" if rejected > 0 else "accepted", partial.error_message, rejected=rejected)


def first_cause(error: BaseException) -> str:
    """Describe the innermost exception, which says more than the client library's wrappers do."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return f"{type(error).__name__}: {error}"
