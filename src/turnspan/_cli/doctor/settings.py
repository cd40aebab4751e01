"""The settings and variables in force, fit to paste into a bug report."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from turnspan import _settings
from turnspan._settings import Settings
from turnspan._text.redact import MASK, Redactor, is_secret_key

_SHORTEST_SECRET = 4  # a shorter one would be found inside ordinary words
_FILE_ENDINGS = ("_CERTIFICATE", "_CLIENT_KEY")
_IN_URL = re.compile(r"(?<=//)[^\s?]*(?=@)|^[^\s/]*(?=@)|(?<=\?)\S+")


def settings_in_force(settings: Settings) -> dict[str, Any]:
    """The settings as JSON values, with nothing secret in them."""
    shown = {field.name: _plain(getattr(settings, field.name)) for field in fields(settings)}
    # As the setting is written: a rule with no threshold is just on.
    shown["flags"] = {rule: limit if 0 < limit < math.inf else True for rule, limit in settings.flags.items()}
    # A pattern may spell out the very secret that it masks.
    return shown | {"redact_patterns": [MASK for _ in settings.redact_patterns]}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, frozenset | set):
        return sorted(map(_plain, value))
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if is_dataclass(value) and type(value).__module__.startswith("turnspan."):
        given = (field.name for field in fields(value) if field.init)
        return {name: _plain(item) for name in given if (item := getattr(value, name)) not in (None, ())}
    named = value if hasattr(value, "__qualname__") else type(value)  # its repr could hold anything
    return f"{named.__module__}:{named.__qualname__}"


def otel_variables() -> dict[str, str]:
    """The `OTEL_*` variables that are set, with their secrets masked."""
    return {name: _shown(name, value) for name, value in sorted(os.environ.items()) if name[:5] == "OTEL_"}


def _shown(name: str, value: str) -> str:
    if name.endswith("_HEADERS"):
        return ",".join(f"{key}={MASK}" if key else MASK for key, _ in _headers(value))
    if name.endswith("_ENDPOINT"):
        return without_credentials(value)
    if name.endswith(_FILE_ENDINGS):
        return MASK if "-----" in value else value  # a key pasted in place of its path
    return MASK if is_secret_key(name) else value


def without_credentials(url: str) -> str:
    """Mask a URL's user, password and query."""
    return _IN_URL.sub(MASK, url)


def _headers(text: str) -> list[tuple[str, str]]:
    """Split a list of headers into pairs. A part that is not name=value gets no name: it may be secret."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    pairs = [re.fullmatch(r"([\w.-]+)\s*=\s*([^=].*)", part) for part in parts]
    return [(pair[1], pair[2]) if pair else ("", part) for part, pair in zip(parts, pairs, strict=True)]


def warnings() -> list[str]:
    """Sentences about variables that are mistyped, malformed, or name no file."""
    known = [_settings.variable(field.name) for field in fields(Settings)]
    found = []
    for name, value in sorted(os.environ.items()):
        if name.startswith(_settings.PREFIX) and name not in known:
            found.append(f"{name} is not a setting, and is ignored.{_settings.nearest(name, known)}")
        elif name[:5] == "OTEL_" and name.endswith("_HEADERS") and "" in dict(_headers(value)):
            found.append(f"{name} has a part that is not name=value, which is not sent.")
        elif name[:5] == "OTEL_" and name.endswith(_FILE_ENDINGS) and value and not os.path.exists(value):
            found.append(f"{name} names no file.")
    return found


def hide_secrets(text: str) -> str:
    """Mask the variables' secrets in text from elsewhere: a server or an error may quote what was sent."""
    secrets = set()
    for name, value in os.environ.items():
        if name[:5] == "OTEL_" and name.endswith("_HEADERS"):
            secrets |= {secret for _, secret in _headers(value)}
        elif name[:5] == "OTEL_" and name.endswith("_ENDPOINT"):
            secrets |= {re.split("[:=]", p)[-1] for found in _IN_URL.findall(value) for p in found.split("&")}
        elif name == _settings.variable("redact_patterns"):
            secrets |= {value, repr(value.strip())[1:-1]}
    secrets |= {word for secret in secrets for word in unquote(secret).split()[-1:]}
    secrets |= {repr(unquote(secret))[1:-1] for secret in secrets if not unquote(secret).isprintable()}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return Redactor({"secrets"})(text)
