"""Why the endpoint did not take the test span, in plain words."""

import os
import socket
import ssl
from urllib.parse import urlsplit

from turnspan._deliver.otlp.targets import Connection
from turnspan._deliver.otlp.transport import Response

_SECONDS = 2.0
_HTTP2_SETTINGS = b"\x04"  # the type of the frame that a gRPC server sends first, unasked
_BUNDLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_USUAL_PORTS = {"grpc": 4317, "http/protobuf": 4318}
_SWITCH = {
    "grpc": "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or use the gRPC port, usually 4317.",
    "http/protobuf": "Set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use the HTTP port, usually 4318.",
}
_WRONG_PATH = (
    "The usual path is /v1/traces: it is added to OTEL_EXPORTER_OTLP_ENDPOINT, while "
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is used as it is. A backend's web page is often on another port."
)


def diagnose(response: Response, connection: Connection) -> str:
    """Say what is probably wrong, and what to change."""
    protocol = connection.protocol
    if response.kind == "rejected":
        return "The endpoint speaks OTLP, but rejected the span."
    if response.kind == "too_large":
        return "The endpoint refused even one small span as too large. Raise its limit on a request's size."
    if response.kind == "page":
        return f"A web page answered, so the port or the path is wrong. {_WRONG_PATH}"
    if response.kind == "proxy":
        return "The proxy could not be used. Check HTTP_PROXY and HTTPS_PROXY, or put the host in NO_PROXY."
    if response.status in (401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"):
        return (
            "The endpoint wants credentials, or refused the ones sent. Set OTEL_EXPORTER_OTLP_HEADERS to "
            "name=value pairs with commas between, such as authorization=Bearer%20TOKEN."
        )
    if response.status in (404, 405):
        return f"The server has no OTLP receiver at this path. {_WRONG_PATH}"
    if response.status == "UNIMPLEMENTED":
        return f"The server takes no traces over gRPC on this port. {_SWITCH[protocol]}"
    if response.status in (429, 502, 503, 504, "RESOURCE_EXHAUSTED"):
        return "The endpoint is overloaded, over its quota, or cannot reach what is behind it."
    if isinstance(response.status, int) and response.status < 400:
        return "The endpoint redirects, which an exporter may not follow. Use the address that it gives."
    # Some TLS servers answer plain HTTP with a 400.
    if response.kind == "unanswered" or response.status == 400:
        if found := _look_at_port(connection.endpoint, protocol, connection.uses_tls):
            return found
        if response.kind == "unanswered":
            return "The port is open, but the span got no answer. See the detail, and the server's log."
    return "The server answered with an error. See the detail, and the server's log."


def _look_at_port(endpoint: str, protocol: str, uses_tls: bool) -> str | None:
    """Connect to the port and say what is amiss, if anything. Client libraries word it in many ways."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        host, port = url.hostname, url.port or (443 if uses_tls or protocol == "grpc" else 80)
    except ValueError:
        host = None
    if not host:
        return "The endpoint is not a host and a port. It should look like http://localhost:4318."
    try:
        speaks = _what_it_speaks(host, port)
    except (socket.gaierror, UnicodeError):
        return f"The name {host} was not found. Check its spelling; a container's name works only beside it."
    except ConnectionRefusedError:
        return (
            f"The connection was refused: nothing listens on port {port} of {host}. Start the collector, "
            f"or correct the port, which for {protocol} is usually {_USUAL_PORTS[protocol]}."
        )
    except OSError:
        return f"Port {port} of {host} cannot be reached. Check the address, and any firewall on the way."
    return _mismatch(speaks, port, protocol, uses_tls)


def _mismatch(speaks: str | None, port: int, protocol: str, uses_tls: bool) -> str | None:
    """Advice for a port that speaks another protocol than the settings say, or None."""
    advice = []
    if speaks == "tls" and not uses_tls:
        advice.append("The port speaks TLS. Start the endpoint with https://.")
    elif speaks == "tls":
        advice.append(
            "The port speaks TLS, but the connection failed. The certificate must be current and name this "
            "host. For a private authority, set OTEL_EXPORTER_OTLP_CERTIFICATE to its PEM file. For mutual "
            "TLS, set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY."
        )
        if protocol != "grpc" and (bundles := [name for name in _BUNDLES if os.environ.get(name)]):
            advice.append(f"{bundles[0]} is set, and is used when OTEL_EXPORTER_OTLP_CERTIFICATE is not.")
    elif speaks and uses_tls:
        advice.append("The port does not speak TLS. Start the endpoint with http://.")
    if speaks in _USUAL_PORTS and speaks != protocol:
        spoken = "gRPC" if speaks == "grpc" else "HTTP"
        advice.append(f"The port speaks {spoken}, but the protocol is {protocol}. {_SWITCH[protocol]}")
    elif speaks == "tls" and port in _USUAL_PORTS.values() and port != _USUAL_PORTS[protocol]:
        advice.append(f"Port {port} is usually for the other protocol. {_SWITCH[protocol]}")
    return " ".join(advice) or None


def _what_it_speaks(host: str, port: int) -> str | None:
    """Find out if the port speaks `tls` or an OTLP protocol, sending no header of the user's.

    None if it speaks neither. Raises if it cannot connect.
    """
    with socket.create_connection((host, port), _SECONDS) as connection:
        try:
            ssl.create_default_context().wrap_socket(connection, server_hostname=host).close()
            return "tls"
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError) or "ALERT" in str(error):
                return "tls"
    with socket.create_connection((host, port), _SECONDS) as connection:
        if _read(connection, _SECONDS / 2)[3:4] == _HTTP2_SETTINGS:
            return "grpc"
        answer = _read(connection, _SECONDS, after=b"HEAD / HTTP/1.0\r\n\r\n")
    if answer[3:4] == _HTTP2_SETTINGS:
        return "grpc"
    return "http/protobuf" if answer.startswith(b"HTTP/") else None


def _read(connection: socket.socket, seconds: float, after: bytes = b"") -> bytes:
    connection.settimeout(seconds)
    try:
        connection.sendall(after)
        return connection.recv(16)
    except OSError:
        return b""
