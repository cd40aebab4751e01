"""What the standard `OTEL_*` variables say about exporting. A signal is "traces" or "metrics"."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from turnspan._base.errors import UsageError
from turnspan._base.faults import warn_once
from turnspan._deliver.otlp import variables

NOT_A_URL = "{} must be a URL that starts with http:// or https://, so it is ignored."
NOT_A_HEADER = "{} has a part that is not name=value, which is not sent."

_DEFAULT_ENDPOINTS = {"http/protobuf": "http://localhost:4318", "grpc": "http://localhost:4317"}
_TIMEOUT_SECONDS = 10.0
_EXPORT_TIMEOUTS = {"traces": "OTEL_BSP_EXPORT_TIMEOUT", "metrics": "OTEL_METRIC_EXPORT_TIMEOUT"}
_EXPORTERS = ("otlp", "console", "none")
# Valid choices that we cannot serve. They still say that the signal is not to go out by OTLP.
_OTHER_EXPORTERS = ("zipkin", "prometheus", "logging", "otlp/stdout")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def _variables_set(signal: str, name: str) -> list[str]:
    """The names of the signal's own variable and of the general one, in that order, if they are set."""
    both = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return [variable for variable in both if variables.text(variable)]


def _text(signal: str, name: str) -> str:
    return next(map(variables.text, _variables_set(signal, name)), "")


def _choice(signal: str, name: str, *known: str) -> str | None:
    values = (variables.choice(variable, known) for variable in _variables_set(signal, name))
    return next(filter(None, values), None)


def protocol(signal: str = "traces") -> str:
    """`http/protobuf` or `grpc`."""
    return _choice(signal, "PROTOCOL", *_DEFAULT_ENDPOINTS) or "http/protobuf"


def _exporters(signal: str) -> list[str]:
    """The exporters that are asked for by name. Empty if the choice is left to us."""
    if variables.choice("OTEL_SDK_DISABLED", ("true", "false")) == "true":
        return ["none"]
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    words = variables.text(variable).lower().replace(",", " ").split()
    if unknown := ",".join(word for word in words if word not in _EXPORTERS):
        warn_once(variable, f"{variable} accepts otlp, console or none, so {unknown!r} is not used.")
    return ["none"] if "none" in words else [word for word in words if word in _EXPORTERS + _OTHER_EXPORTERS]


def is_switched_off(signal: str = "traces") -> bool:
    """Whether a variable asks for the signal to go nowhere."""
    return "none" in _exporters(signal)


def is_printed(signal: str = "traces") -> bool:
    """Whether a variable asks for the signal on standard output."""
    return "console" in _exporters(signal)


def rules_out_otlp(signal: str = "traces") -> bool:
    """Whether a variable chooses the signal's exporters, and OTLP is not among them."""
    exporters = _exporters(signal)
    return bool(exporters) and "otlp" not in exporters


def is_exported(signal: str = "traces") -> bool:
    """Whether the variables give the signal anywhere to go."""
    return is_printed(signal) or endpoint(signal) is not None


def endpoint(signal: str = "traces") -> str | None:
    """Where the signal goes, or None if no variable asks for OTLP."""
    if rules_out_otlp(signal):
        return None
    for variable in _variables_set(signal, "ENDPOINT"):
        value = variables.text(variable)
        if protocol(signal) == "grpc":
            return value
        if value.lower().startswith(("http://", "https://")):
            return value if signal.upper() in variable else f"{value.rstrip('/')}/v1/{signal}"
        warn_once(variable, NOT_A_URL.format(variable))
    if not _exporters(signal):
        return None
    chosen = protocol(signal)
    return _DEFAULT_ENDPOINTS[chosen] + ("" if chosen == "grpc" else f"/v1/{signal}")


@dataclass(frozen=True)
class Connection:
    """How to reach the backend of one signal. The certificates and the key are paths of PEM files."""

    signal: str
    protocol: str
    endpoint: str
    uses_tls: bool
    timeout: float  # in seconds, for one attempt
    compression: str
    certificate: str
    client_certificate: str
    client_key: str
    headers: dict[str, str] = field(repr=False)
    credentials: Any = field(repr=False)  # a plug-in's `requests.Session` or `grpc.ChannelCredentials`


def connection(signal: str = "traces") -> Connection:
    """Read the variables for a signal that has an endpoint."""
    chosen, address = protocol(signal), endpoint(signal)
    if address is None:
        raise UsageError("there is nowhere to send to; set OTEL_EXPORTER_OTLP_ENDPOINT")
    return Connection(
        signal=signal,
        protocol=chosen,
        endpoint=address,
        uses_tls=_uses_tls(signal, address),
        timeout=min(_timeout(signal), variables.timeout(_EXPORT_TIMEOUTS[signal])),
        compression=_choice(signal, "COMPRESSION", "gzip", "deflate", "none") or "none",
        certificate=_text(signal, "CERTIFICATE"),
        client_certificate=_text(signal, "CLIENT_CERTIFICATE"),
        client_key=_text(signal, "CLIENT_KEY"),
        headers=_headers(signal),
        credentials=_plugin_credentials(signal),
    )


def _uses_tls(signal: str, address: str) -> bool:
    """The address's scheme decides. Only a gRPC address can be without one."""
    if address.lower().startswith(("http://", "https://")):
        return address.lower().startswith("https://")
    return _choice(signal, "INSECURE", "true", "false") != "true"


def _timeout(signal: str) -> float:
    """The specification counts milliseconds and Python's SDK seconds, so the size tells which is meant."""
    for variable in _variables_set(signal, "TIMEOUT"):
        if (value := variables.number(variable, "a number of seconds")) is not None:
            return (value / 1000 if value >= 1000 else value) or variables.FOREVER_SECONDS
    return _TIMEOUT_SECONDS


def _headers(signal: str) -> dict[str, str]:
    """Read the name=value pairs. The SDK's parser would log a malformed one, secret and all."""
    headers = {}
    for variable in _variables_set(signal, "HEADERS")[:1]:
        for part in filter(str.strip, variables.text(variable).split(",")):
            name, equals, value = (unquote(piece).strip() for piece in part.partition("="))
            if equals and _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable():
                headers[name.lower()] = value
            else:
                warn_once(variable, NOT_A_HEADER.format(variable))
    return headers


def _plugin_credentials(signal: str) -> Any:
    """Load the credential provider that a variable names, as Google Cloud's set-up does."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if protocol(signal) == 'grpc' else 'HTTP'}"
    for variable in (f"{prefix}_{signal.upper()}_CREDENTIAL_PROVIDER", f"{prefix}_CREDENTIAL_PROVIDER"):
        if name := variables.text(variable):
            from importlib.metadata import entry_points

            for plugin in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
                try:
                    return plugin.load()()
                except Exception as error:
                    raise UsageError(f"{variable} names a provider that failed: {error}") from None
            variables.ignore(variable, "the name of an installed credential provider")
    return None
