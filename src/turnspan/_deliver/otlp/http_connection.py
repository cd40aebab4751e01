"""Posting over HTTP/1.1 on a socket of our own.

A program's mocks, recorders and tracers patch requests, urllib3, httpx and `http.client`. Through those,
an export would be blocked, counted as the program's call, or written into a cassette with its key.
"""

import base64
import contextlib
import os
import socket
import ssl
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import certifi
import h11
import requests.utils

from turnspan._deliver.otlp.targets import Connection

MOST_ANSWER_BYTES = 1024 * 1024
_ANSWERING = (h11.SEND_RESPONSE, h11.SEND_BODY)


class Answer(NamedTuple):
    """An HTTP response. Its headers are looked up in lower case, and its content may be cut short."""

    status: int
    reason: str
    headers: Mapping[str, str]
    content: bytes


class ProxyError(OSError):
    """The proxy could not be reached, or would not make a tunnel."""


def proxy_for(url: str) -> SplitResult | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for an address."""
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None


def login(url: SplitResult, header: str) -> dict[str, str]:
    """The header for the user and password in an address, if it has them."""
    if url.username is None:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}").encode()
    return {header: f"Basic {base64.b64encode(pair).decode()}"}


def _authority(url: SplitResult) -> str:
    host = (url.hostname or "").encode("idna").decode()
    return (f"[{host}]" if ":" in host else host) + ("" if url.port is None else f":{url.port}")


class HttpConnection:
    """Keeps a socket open to the server that it last posted to."""

    def __init__(self, settings: Connection) -> None:
        self._socket: socket.socket | None = None
        self._settings = settings
        self._server: object = None
        self._http = h11.Connection(h11.CLIENT)

    def post(
        self, address: str, proxy: SplitResult | None, headers: dict[str, str], body: bytes, timeout: float
    ) -> Answer:
        """Send one request. Raises `OSError` if no answer comes, and `ValueError` at a bad address."""
        url = urlsplit(requests.utils.requote_uri(address))
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("the address must start with http:// or https:// and a host")
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = {"host": _authority(url), **headers, "content-length": str(len(body))}
        if proxy is not None and url.scheme == "http":
            target = f"http://{_authority(url)}{target}"
            headers |= login(proxy, "proxy-authorization")
        request = h11.Request(method="POST", target=target, headers=list(headers.items()))
        try:
            if self._socket is not None and self._server == (url[:2], proxy):
                # The server may have closed it since it was last used.
                with contextlib.suppress(ConnectionError, ssl.SSLError):
                    return self._exchange(request, body)
            self._connect(url, proxy, timeout)
            return self._exchange(request, body)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        opened, self._socket = self._socket, None
        if opened is not None:
            opened.close()

    __del__ = close

    def _connect(self, url: SplitResult, proxy: SplitResult | None, timeout: float) -> None:
        self.close()
        self._server, is_secure = (url[:2], proxy), url.scheme == "https"
        port = url.port or (443 if is_secure else 80)
        if proxy is None:
            self._socket = socket.create_connection((url.hostname, port), timeout)
        else:
            try:
                self._socket = socket.create_connection((proxy.hostname, proxy.port or 80), timeout)
                if is_secure:
                    self._open_tunnel(_authority(url) + ("" if url.port else f":{port}"), proxy)
            except OSError as error:
                raise ProxyError from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_secure:
            self._socket = self._tls().wrap_socket(self._socket, server_hostname=url.hostname)
        self._http = h11.Connection(h11.CLIENT)

    def _open_tunnel(self, target: str, proxy: SplitResult) -> None:
        self._http = h11.Connection(h11.CLIENT)
        headers = {"host": target, **login(proxy, "proxy-authorization")}
        answer = self._exchange(h11.Request(method="CONNECT", target=target, headers=[*headers.items()]), b"")
        if answer.status >= 300:
            raise OSError(f"the proxy answered HTTP {answer.status} {answer.reason}")

    def _tls(self) -> ssl.SSLContext:
        settings = self._settings
        named = (settings.certificate, *map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")))
        trusted = next(filter(None, named), None) or certifi.where()
        file, folder = (None, trusted) if os.path.isdir(trusted) else (trusted, None)
        context = ssl.create_default_context(cafile=file, capath=folder)
        if settings.client_certificate:
            # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(settings.client_certificate, settings.client_key or None, password="")
        return context

    def _exchange(self, request: h11.Request, body: bytes) -> Answer:
        http, head, content = self._http, None, b""
        assert self._socket is not None
        parts = (http.send(event) or b"" for event in (request, h11.Data(body), h11.EndOfMessage()))
        # A server may refuse a large request, and hang up, before it has read it all.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            self._socket.sendall(b"".join(parts))
        try:
            while http.their_state in _ANSWERING and len(content) < MOST_ANSWER_BYTES:
                if (event := http.next_event()) is h11.NEED_DATA:
                    http.receive_data(self._socket.recv(65536))
                elif isinstance(event, h11.Response):
                    head = event
                elif isinstance(event, h11.Data):
                    content += event.data
        except h11.RemoteProtocolError:
            pass
        except OSError:
            if head is None:  # otherwise the status is known, which is what matters
                raise
        if head is None:
            raise ConnectionError("the server closed the connection, or did not answer in HTTP")
        if http.our_state is http.their_state is h11.DONE:
            http.start_next_cycle()
        elif http.their_state is not h11.SWITCHED_PROTOCOL:
            self.close()
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Answer(head.status_code, head.reason.decode("latin-1"), headers, content)
