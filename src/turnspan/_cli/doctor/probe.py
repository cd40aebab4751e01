"""One test span through the exporter that a traced program uses, and what came back."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any, NoReturn

import requests
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from turnspan._export import otlp
from turnspan._export.resource import make_resource
from turnspan._export.spans import new_id
from turnspan._model import names
from turnspan._patching import Patches
from turnspan._version import VERSION


@dataclass(frozen=True)
class Reply:
    """`kind` is accepted, rejected, page, status (an HTTP or gRPC one), proxy, or unanswered."""

    kind: str
    detail: str = ""
    status: int | str | None = None


class _Replied(BaseException):
    """Ends the export at its first attempt. An exporter would catch an Exception and try again."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def make_span(now: int) -> ReadableSpan:
    context = SpanContext(new_id(128), new_id(64), False, TraceFlags(TraceFlags.SAMPLED))
    return ReadableSpan(
        "turnspan doctor",
        context,
        resource=make_resource("turnspan"),
        instrumentation_scope=InstrumentationScope(names.SCOPE, VERSION),
        start_time=now - 1_000_000,
        end_time=now,
    )


def send(span: ReadableSpan) -> tuple[Reply, bool]:
    """The reply, and whether TLS was used. An exporter tells only success or failure, so we listen in."""
    with contextlib.ExitStack() as stack:
        # The exporters' warnings quote headers.
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        exporter: Any = otlp.span_exporter()
        stack.callback(exporter.shutdown)
        patches = Patches()
        stack.callback(patches.undo)
        uses_tls = not str(otlp.endpoint()).lower().startswith("http://")
        if otlp.protocol() == "grpc":
            # A variable can overrule the scheme. Older exporters do not keep what they chose.
            uses_tls = not getattr(exporter, "_insecure", not uses_tls)
            _listen_to_grpc(patches, exporter._client)
        else:
            _listen_to_http(patches)
        try:
            exporter.export([span])
        except _Replied as replied:
            return replied.reply, uses_tls
        return Reply("unanswered", "the exporter sent nothing"), uses_tls


def _listen_to_http(patches: Patches) -> None:
    original = requests.Session.request

    def request(*arguments: Any, **options: Any) -> NoReturn:
        options["allow_redirects"] = False
        try:
            response = original(*arguments, **options)
        except (OSError, ValueError) as error:
            kind = "proxy" if isinstance(error, requests.exceptions.ProxyError) else "unanswered"
            raise _Replied(Reply(kind, _first_cause(error))) from None
        raise _Replied(_http_reply(response))

    patches.replace(requests.Session, "request", request)


def _first_cause(error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return f"{type(error).__name__}: {error}"


def _http_reply(response: requests.Response) -> Reply:
    content_type = response.headers.get("Content-Type", "")
    if response.status_code >= 300:
        said = response.text if content_type.startswith(("text/plain", "application/json")) else ""
        detail = f"HTTP {response.status_code} {response.reason} {response.headers.get('Location', said)}"
        return Reply("status", detail.strip(), response.status_code)
    if content_type.startswith("text/html") and response.content:
        return Reply("page", f"HTTP {response.status_code} with {content_type}")
    with contextlib.suppress(DecodeError):  # some backends answer in JSON
        return _otlp_reply(ExportTraceServiceResponse.FromString(response.content))
    return Reply("accepted")


def _listen_to_grpc(patches: Patches, stub: Any) -> None:
    import grpc  # type: ignore[import-untyped, unused-ignore]

    original = stub.Export

    def export(*arguments: Any, **options: Any) -> NoReturn:
        try:
            response = original(*arguments, **options)
        except grpc.RpcError as error:
            code = error.code().name
            kind = "unanswered" if code in ("UNAVAILABLE", "DEADLINE_EXCEEDED") else "status"
            raise _Replied(Reply(kind, f"gRPC {code}: {error.details()}", code)) from None
        except (TypeError, ValueError) as error:  # a header that gRPC cannot carry
            raise _Replied(Reply("unanswered", _first_cause(error))) from None
        raise _Replied(_otlp_reply(response))

    patches.replace(stub, "Export", export)


def _otlp_reply(response: ExportTraceServiceResponse) -> Reply:
    partial = response.partial_success
    return Reply("rejected" if partial.rejected_spans else "accepted", partial.error_message)
