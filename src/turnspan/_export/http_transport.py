"""OTLP over HTTP, in protobuf."""

import contextlib
import gzip
import zlib
from collections.abc import Callable
from typing import Any

import requests
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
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
        if status >= 300:
            said = answer.text if content_type.startswith(("text/plain", "application/json")) else ""
            detail = f"HTTP {status} {answer.reason} {answer.headers.get('Location', said)}".strip()
            return Response("status", detail, status, status in _RETRYABLE, _retry_after(answer))
        if content_type.startswith("text/html") and answer.content:
            return Response("page", f"HTTP {status} with {content_type}")
        with contextlib.suppress(DecodeError):  # some backends answer in JSON
            return read_answer(_ANSWERS[self._connection.signal].FromString(answer.content))
        return Response("accepted")


def _retry_after(answer: requests.Response) -> float | None:
    try:
        return Retry().parse_retry_after(answer.headers["Retry-After"])
    except (KeyError, InvalidHeader):
        return None
