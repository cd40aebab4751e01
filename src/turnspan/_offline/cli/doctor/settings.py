"""The settings and variables in force, fit to paste into a bug report."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from turnspan import _settings
from turnspan._base.errors import nearest
from turnspan._base.faults import forget_warnings, logger
from turnspan._deliver.otlp import sdk_options, targets
from turnspan._deliver.otlp.masking import split_headers, without_credentials
from turnspan._settings import Settings
from turnspan._text.redact import MASK, is_secret_key

_FILE_ENDINGS = ("_CERTIFICATE", "_CLIENT_KEY")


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
        return ",".join(f"{key}={MASK}" if key else MASK for key, _ in split_headers(value))
    if name.endswith("_ENDPOINT"):
        return without_credentials(value)
    if name.endswith(_FILE_ENDINGS):
        return MASK if "-----" in value else value  # a key pasted in place of its path
    return MASK if is_secret_key(name) else value


def warnings() -> list[str]:
    """Sentences about variables that are mistyped, malformed, or name no file."""
    known = [_settings.variable(field.name) for field in fields(Settings)]
    found = []
    for name, value in sorted(os.environ.items()):
        if name.startswith(_settings.PREFIX) and name not in known:
            found.append(f"{name} is not a setting, and is ignored.{nearest(name, known)}")
        elif name[:5] == "OTEL_" and name.endswith("_HEADERS") and "" in dict(split_headers(value)):
            found.append(targets.NOT_A_HEADER.format(name))
        elif name[:5] == "OTEL_" and name.endswith(_FILE_ENDINGS) and value and not os.path.exists(value):
            found.append(f"{name} names no file.")
    return found


@contextlib.contextmanager
def caught_warnings() -> Iterator[list[str]]:
    """Collect, in place of logging, the warnings that a traced program would give."""
    caught: list[str] = []

    def catch(record: logging.LogRecord) -> bool:
        caught.append(record.getMessage().removeprefix("turnspan: "))
        return False

    forget_warnings()
    logger.addFilter(catch)
    try:
        yield caught
    finally:
        logger.removeFilter(catch)


def read_standard_variables() -> None:
    """Read the variables as a traced program would, for the warnings that it gives."""
    if targets.is_exported("traces"):
        sdk_options.queue_options()
        sdk_options.sampler()
        sdk_options.span_limits()
    if targets.is_exported("metrics"):
        sdk_options.metric_options()
    if targets.endpoint("metrics") is not None:
        targets.connection("metrics")
