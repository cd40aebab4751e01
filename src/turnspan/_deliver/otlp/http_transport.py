"""OTLP over HTTP, in protobuf."""

import contextlib
import gzip
import ssl
import zlib
from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin, urlsplit

import h11
import requests
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from turnspan._base.version import VERSION
from turnspan._deliver.otlp.http_connection import (
    MOST_ANSWER_BYTES,
    Answer,
    HttpConnection,
    ProxyError,
    login,
    proxy_for,
)
from turnspan._deliver.otlp.targets import Connection
from turnspan._deliver.otlp.transport import Response, first_cause, read_answer

_RETRYABLE = (429, 502, 503, 504)
_REDIRECTS = (307, 308)  # other redirects drop the request's body
_MOST_REDIRECTS = 5
_BAD_SETTINGS = (FileNotFoundError, ValueError, h11.LocalProtocolError)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_ANSWERS: dict[str, Any] = {"traces": ExportTraceServiceResponse, "metrics": ExportMetricsServiceResponse}


class HttpTransport:
    """A `Transport` that posts each request. Its login comes from the variables alone, never `.netrc`."""

    def __init__(self, connection: Connection, *, follows_redirects: bool) -> None:
        self._connection = connection
        self._redirects = _MOST_REDIRECTS if follows_redirects else 0
        self._http = HttpConnection(connection)
        self._session: requests.Session | None = connection.credentials
        self._headers = {"content-type": "application/x-protobuf", "user-agent": f"turnspan/{VERSION}"}
        if connection.compression in _COMPRESSORS:
            self._headers["content-encoding"] = connection.compression

    def send(self, request: Any, timeout: float) -> Response:
        body = request.SerializeToString()
        if (compress := _COMPRESSORS.get(self._connection.compression)) is not None:
            body = compress(body)
        try:
            answer = self._post(url := self._connection.endpoint, body, timeout)
            for _ in range(self._redirects):
                if answer.status in _REDIRECTS and "location" in answer.headers:
                    answer = self._post(url := urljoin(url, answer.headers["location"]), body, timeout)
            return self._read(answer)
        except (OSError, *_BAD_SETTINGS) as error:
            at_proxy = isinstance(error, ProxyError | requests.exceptions.ProxyError)
            is_retryable = not isinstance(error, _BAD_SETTINGS) or isinstance(error, ssl.SSLError)
            return Response("proxy" if at_proxy else "unanswered", first_cause(error), None, is_retryable)

    def close(self) -> None:
        self._http.close()
        if self._session is not None:
            self._session.close()

    def _post(self, url: str, body: bytes, timeout: float) -> Answer:
        connection, headers, proxy = self._connection, self._headers, proxy_for(url)
        given, target = urlsplit(connection.endpoint), urlsplit(url)
        # A redirect must not take the key to another host, or out of TLS.
        if target.hostname == given.hostname and target.scheme in (given.scheme, "https"):
            headers = headers | login(given, "authorization") | connection.headers
        if connection.credentials is None and (proxy is None or proxy.scheme == "http"):
            return self._http.post(url, proxy, headers, body, timeout)
        # Only requests can use a credential provider's session, or a proxy that speaks SOCKS or TLS.
        self._session = session = self._session or requests.Session()
        certificate, key = connection.client_certificate, connection.client_key
        with session.post(
            url,
            body,
            headers=headers,
            auth=session.auth or (lambda request: request),  # without one, it would read `.netrc`
            timeout=timeout,
            allow_redirects=False,
            stream=True,
            verify=connection.certificate or None,
            cert=(certificate, key) if certificate and key else certificate or None,
        ) as answer:
            content = b""
            with contextlib.suppress(requests.RequestException):  # the status is known, which is what matters
                for chunk in answer.iter_content(65536):
                    if len(content := content + chunk) >= MOST_ANSWER_BYTES:
                        break
            return Answer(answer.status_code, answer.reason, answer.headers, content)

    def _read(self, answer: Answer) -> Response:
        status, content, content_type = answer.status, answer.content, answer.headers.get("content-type", "")
        if status >= 300:
            said = _reason(content, content_type)
            detail = f"HTTP {status} {answer.reason} {answer.headers.get('location', said)}".strip()
            if status == 413:
                return Response("too_large", detail, status)
            return Response("status", detail, status, status in _RETRYABLE, _retry_after(answer))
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


def _retry_after(answer: Answer) -> float | None:
    try:
        return Retry().parse_retry_after(answer.headers["retry-after"])
    except (KeyError, InvalidHeader, ValueError, OverflowError):
        return None
