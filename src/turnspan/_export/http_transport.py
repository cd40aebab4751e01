"""OTLP over HTTP, in protobuf."""

import contextlib
import gzip
import zlib
from collections.abc import Callable
from typing import Any

import requests
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from turnspan._export.otlp import Connection
from turnspan._export.transport import Response, first_cause, read_answer
from turnspan._version import VERSION

_RETRYABLE = (429, 502, 503, 504)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_ANSWERS: dict[str, Any] = {"traces": ExportTraceServiceResponse, "metrics": ExportMetricsServiceResponse}


class HttpTransport:
    """A `Transport` that posts each request through one `requests` session."""

    def __init__(self, connection: Connection, *, follows_redirects: bool) -> None:
        self._connection = connection
        self._session: requests.Session = connection.credentials or requests.Session()
        headers = {"content-type": "application/x-protobuf", "user-agent": f"turnspan/{VERSION}"}
        if connection.compression in _COMPRESSORS:
            headers["content-encoding"] = connection.compression
        certificate, key = connection.client_certificate, connection.client_key
        self._options: dict[str, Any] = {
            "headers": headers | connection.headers,
            "verify": connection.certificate or None,
            "cert": (certificate, key) if certificate and key else certificate or None,
            "allow_redirects": follows_redirects,
            "stream": True,  # so that the status is known even if the rest of the answer is cut off
        }

    def send(self, request: Any, timeout: float) -> Response:
        body = request.SerializeToString()
        if (compress := _COMPRESSORS.get(self._connection.compression)) is not None:
            body = compress(body)
        try:
            return self._read(self._post(body, timeout))
        except (OSError, ValueError) as error:
            return Response(
                "proxy" if isinstance(error, requests.exceptions.ProxyError) else "unanswered",
                first_cause(error),
                is_retryable=isinstance(error, requests.ConnectionError | requests.Timeout),
            )

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes, timeout: float) -> requests.Response:
        try:
            return self._session.post(self._connection.endpoint, body, timeout=timeout, **self._options)
        except requests.ConnectionError as error:
            if isinstance(error, requests.Timeout):
                raise
        # The server may have closed a kept connection just as it was used.
        return self._session.post(self._connection.endpoint, body, timeout=timeout, **self._options)

    def _read(self, answer: requests.Response) -> Response:
        status, content_type = answer.status_code, answer.headers.get("Content-Type", "")
        content = b""
        with contextlib.suppress(OSError):
            content = answer.content
        if status >= 300:
            said = _reason(content, content_type)
            detail = f"HTTP {status} {answer.reason} {answer.headers.get('Location', said)}".strip()
            if status == 413:
                return Response("too_large", detail, status)
            return Response("status", detail, status, status in _RETRYABLE, _retry_after(answer))
        if answer.history and answer.request.method != "POST":
            first = answer.history[0].status_code
            return Response("status", f"HTTP {first}, a redirect that leaves the data behind", first)
        if content_type.startswith("text/html") and content.lstrip().startswith(b"<"):
            return Response("page", f"HTTP {status} with {content_type}")
        message = _ANSWERS[self._connection.signal]
        with contextlib.suppress(DecodeError, json_format.ParseError, ValueError, TypeError):
            if content.startswith(b"{"):
                return read_answer(json_format.Parse(content, message(), ignore_unknown_fields=True))
            return read_answer(message.FromString(content))
        return Response("accepted")


def _reason(content: bytes, content_type: str) -> str:
    """What the body of a refusal says."""
    if content_type.startswith("application/x-protobuf"):
        with contextlib.suppress(DecodeError):
            return str(Status.FromString(content).message)
    is_text = content_type.startswith(("text/plain", "application/json"))
    return content.decode(errors="replace") if is_text else ""


def _retry_after(answer: requests.Response) -> float | None:
    try:
        return Retry().parse_retry_after(answer.headers["Retry-After"])
    except (KeyError, InvalidHeader, ValueError, OverflowError):
        return None
