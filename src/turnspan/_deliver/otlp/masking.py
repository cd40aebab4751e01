"""Keeping the secrets of the standard variables out of what we print and log."""

import os
import re
from urllib.parse import unquote

from turnspan import _settings
from turnspan._text.redact import MASK, Redactor

_SHORTEST_SECRET = 4  # a shorter one would be found inside ordinary words
_IN_URL = re.compile(r"(?<=//)[^\s?]*(?=@)|^[^\s/]*(?=@)|(?<=\?)\S+")


def without_credentials(url: str) -> str:
    """Mask a URL's user, password and query."""
    return _IN_URL.sub(MASK, url)


def split_headers(text: str) -> list[tuple[str, str]]:
    """Split a list of headers into pairs. A part that is not name=value gets no name: it may be secret."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    pairs = [re.fullmatch(r"([\w.-]+)\s*=\s*([^=].*)", part) for part in parts]
    return [(pair[1], pair[2]) if pair else ("", part) for part, pair in zip(parts, pairs, strict=True)]


def hide_secrets(text: str) -> str:
    """Mask the variables' secrets in text from elsewhere: a server or an error may quote what was sent."""
    secrets = set()
    for name, value in os.environ.items():
        if name[:5] == "OTEL_" and name.endswith("_HEADERS"):
            secrets |= {secret for _, secret in split_headers(value)}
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
