"""Asking Tempo or Jaeger for a trace. No message here quotes a header, a password or a reply."""

from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import SplitResult, urljoin, urlsplit

import requests

from turnspan._base.errors import UsageError
from turnspan._offline.journal.importing.documents import refuse_if_too_large

# Where to ask, and the statuses that mean "not here". Both backends answer the first. The second is
# Jaeger's stable API, where older versions answer 500 for a trace that they lack.
_TRACE_PATHS = {"/api/traces/": (404,), "/api/v3/traces/": (404, 500)}
_WAIT_SECONDS = 60
_MOST_REDIRECTS = 5


def fetch_trace(base: SplitResult, name: str, trace_id: int, headers: Mapping[str, str]) -> bytes:
    """Return the backend's JSON for one trace. Errors call the backend `name`."""
    with requests.Session() as session:
        session.headers.update({"Accept": "application/json"})
        session.headers.update(headers)
        if "Authorization" in session.headers:
            session.auth = lambda request: request  # or else a .netrc file would replace that header
        try:
            for path, absent in _TRACE_PATHS.items():
                url = base._replace(path=f"{base.path}{path}{trace_id:032x}").geturl()
                with _get(session, url, name) as response:
                    # Jaeger answers a path that it does not know with its web page.
                    is_page = response.ok and "html" in response.headers.get("Content-Type", "")
                    if response.status_code not in absent and not is_page:
                        return _body(response, name)
        except UsageError:
            raise
        except (requests.RequestException, ValueError) as error:
            raise UsageError(f"cannot fetch from {name}: {_cause(error)}") from None
    if is_page:
        raise UsageError(
            f"{name} answered with a web page, not with trace {trace_id:032x}. "
            "Check the address, and give any login with --header"
        )
    raise UsageError(f"{name} has no trace {trace_id:032x}, or is not the query address of Tempo or Jaeger")


def _get(session: requests.Session, url: str, name: str) -> requests.Response:
    """Follow redirects only within one server. The library would pass most headers on to another."""
    server = _server(url)
    for _ in range(_MOST_REDIRECTS):
        response = session.get(url, stream=True, allow_redirects=False, timeout=_WAIT_SECONDS)
        if not response.is_redirect:
            return response
        response.close()
        url = urljoin(url, response.headers["Location"])
        if _server(url) != server:
            other = "{}://{}:{}".format(*_server(url))
            raise UsageError(
                f"{name} redirects to {other}, which was not asked. If that is the backend, "
                "give its address; if it is a login page, give the login with --header"
            )
    raise requests.TooManyRedirects


def _server(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _body(response: requests.Response, name: str) -> bytes:
    status = response.status_code
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise UsageError(f"{name} refused the login (HTTP {status}); give it with --header 'Name: value'")
    if status == HTTPStatus.UNPROCESSABLE_ENTITY:
        raise UsageError(
            f"{name} answered with HTTP {status}, as Tempo does for a trace over its size limit; "
            "raise max_bytes_per_trace in Tempo's overrides"
        )
    if not response.ok:
        raise UsageError(f"{name} answered with HTTP {status}")
    body = bytearray()
    for chunk in response.iter_content(1 << 16):
        body += chunk
        refuse_if_too_large(len(body), name)
    return bytes(body)


def _cause(error: Exception) -> str:
    """Name the failure in our own words, as the library's quote the whole address."""
    causes = (
        (requests.Timeout, f"it gave no answer in {_WAIT_SECONDS} seconds"),
        (requests.exceptions.SSLError, "TLS failed; REQUESTS_CA_BUNDLE can name a private authority's file"),
        (requests.exceptions.ProxyError, "the proxy failed"),
        (requests.ConnectionError, "the connection failed"),
        (requests.TooManyRedirects, "it redirects in a circle"),
        (ValueError, "the address is not valid"),
    )
    return next((cause for kind, cause in causes if isinstance(error, kind)), "its answer broke off")
