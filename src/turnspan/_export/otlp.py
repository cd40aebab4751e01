"""What the standard `OTEL_*` variables say about exporting. A signal is "traces" or "metrics"."""

import os
from dataclasses import dataclass, field
from typing import Any

from turnspan._errors import UsageError
from turnspan._faults import warn_once

_DEFAULT_ENDPOINTS = {"http/protobuf": "http://localhost:4318", "grpc": "http://localhost:4317"}
_TIMEOUT_SECONDS = 10.0
_LONGEST_TIMEOUT_SECONDS = 86_400.0  # a socket refuses an infinite one


def _variable(signal: str, name: str) -> tuple[str, str]:
    """The name and value of the signal's own variable if it is set, else of the general one."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    chosen = own if os.environ.get(own, "").strip() else general
    return chosen, os.environ.get(chosen, "").strip()


def protocol(signal: str = "traces") -> str:
    """`http/protobuf` or `grpc`."""
    variable, value = _variable(signal, "PROTOCOL")
    chosen = value.lower() or "http/protobuf"
    if chosen not in _DEFAULT_ENDPOINTS:
        raise UsageError(f"{variable} cannot be {value!r}. It accepts http/protobuf or grpc.")
    return chosen


def _exporters(signal: str) -> list[str]:
    return os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().replace(",", " ").split()


def is_switched_off(signal: str = "traces") -> bool:
    """Whether a variable asks for the signal to go nowhere."""
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or "none" in _exporters(signal)


def endpoint(signal: str = "traces") -> str | None:
    """Where the signal goes, or None if no variable asks for OTLP."""
    variable, value = _variable(signal, "ENDPOINT")
    if is_switched_off(signal) or not (value or "otlp" in _exporters(signal)):
        return None
    value = value or _DEFAULT_ENDPOINTS[protocol(signal)]
    if protocol(signal) == "grpc":
        return value
    if not value.lower().startswith(("http://", "https://")):
        raise UsageError(f"{variable} must be a URL that starts with http:// or https://.")
    return value if signal.upper() in variable else f"{value.rstrip('/')}/v1/{signal}"


@dataclass(frozen=True)
class Connection:
    """How to reach the backend of one signal. The certificates and the key are paths of PEM files."""

    signal: str
    protocol: str
    endpoint: str
    uses_tls: bool
    timeout: float  # in seconds, for an export with all its retries
    compression: str
    certificate: str
    client_certificate: str
    client_key: str
    headers: dict[str, str] = field(repr=False)
    credentials: Any = field(repr=False)  # a plug-in's `requests.Session` or `grpc.ChannelCredentials`


def connection(signal: str = "traces") -> Connection:
    """Read the variables for a signal that has an endpoint."""
    from opentelemetry.util.re import parse_env_headers

    chosen, address = protocol(signal), endpoint(signal)
    if address is None:
        raise UsageError("there is nowhere to send to; set OTEL_EXPORTER_OTLP_ENDPOINT")
    return Connection(
        signal=signal,
        protocol=chosen,
        endpoint=address,
        uses_tls=_uses_tls(signal, address),
        timeout=_timeout(signal),
        compression=_compression(signal),
        certificate=_variable(signal, "CERTIFICATE")[1],
        client_certificate=_variable(signal, "CLIENT_CERTIFICATE")[1],
        client_key=_variable(signal, "CLIENT_KEY")[1],
        headers=dict(parse_env_headers(_variable(signal, "HEADERS")[1], liberal=True)),
        credentials=_plugin_credentials(signal),
    )


def _uses_tls(signal: str, address: str) -> bool:
    if address.lower().startswith("https://"):
        return True
    if protocol(signal) == "grpc" and (insecure := _variable(signal, "INSECURE")[1]):
        return insecure.lower() != "true"
    return not address.lower().startswith("http://")


def _timeout(signal: str) -> float:
    variable, value = _variable(signal, "TIMEOUT")
    try:
        seconds = float(value or _TIMEOUT_SECONDS)
    except ValueError:
        seconds = 0
    if seconds > 0:
        return min(seconds, _LONGEST_TIMEOUT_SECONDS)
    warn_once(variable, f"{variable} must be a number of seconds above 0, so {value!r} is ignored.")
    return _TIMEOUT_SECONDS


def _compression(signal: str) -> str:
    variable, value = _variable(signal, "COMPRESSION")
    if (chosen := value.lower() or "none") in ("none", "gzip", "deflate"):
        return chosen
    warn_once(variable, f"{variable} accepts gzip, deflate or none, so {value!r} is ignored.")
    return "none"


def _plugin_credentials(signal: str) -> Any:
    """Load the credential provider that a variable names, as Google Cloud's set-up does."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if protocol(signal) == 'grpc' else 'HTTP'}"
    for variable in (f"{prefix}_{signal.upper()}_CREDENTIAL_PROVIDER", f"{prefix}_CREDENTIAL_PROVIDER"):
        if name := os.environ.get(variable, "").strip():
            from importlib.metadata import entry_points

            for plugin in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
                try:
                    return plugin.load()()
                except Exception as error:
                    raise UsageError(f"{variable} names a provider that failed: {error}") from None
            raise UsageError(f"{variable} cannot be {name!r}: no such credential provider is installed.")
    return None


def interval(variable: str, default_milliseconds: float) -> float:
    """Read a variable in milliseconds, and give seconds. As in the SDK, a bad value leaves the default."""
    try:
        return max(float(os.environ.get(variable) or default_milliseconds), 1.0) / 1000
    except ValueError:
        return default_milliseconds / 1000
