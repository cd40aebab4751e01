"""`turnspan doctor`: a verdict, a test span, the settings in force and what is patched."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import platform
import textwrap
import time
from typing import Any

from opentelemetry.trace import NoOpTracerProvider

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._base.version import VERSION
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.otlp import targets
from turnspan._deliver.otlp.masking import hide_secrets, without_credentials
from turnspan._integrations import clients
from turnspan._integrations.concurrency import threads
from turnspan._offline.cli import options
from turnspan._offline.cli.doctor.diagnosis import diagnose
from turnspan._offline.cli.doctor.probe import make_span, send
from turnspan._offline.cli.doctor.settings import (
    caught_warnings,
    otel_variables,
    read_standard_variables,
    settings_in_force,
    warnings,
)
from turnspan._runs.runtime import Runtime
from turnspan._text.redact import Redactor
from turnspan._text.terminal import counted, harmless, one_line

_THREAD_POINTS = ("threading:Thread.start", "concurrent.futures:ThreadPoolExecutor.submit")
_COLUMNS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with caught_warnings() as caught:
        report = _examine()
    for sentence in dict.fromkeys([*warnings(), *map(hide_secrets, caught)]):
        loses_spans = sentence.endswith(targets.NOT_A_URL.format(""))
        report["problems" if loses_spans else "warnings"].append(sentence)
    print(json.dumps(report, indent=2) if arguments.json else harmless("\n".join(_lines(report))))
    return 1 if report["problems"] else 0


def _examine() -> dict[str, Any]:
    """Gather the report, as `--json` prints it."""
    redact = Redactor({"secrets"})
    problems: list[str] = []
    settings = test_span = None
    try:
        loaded = _settings.load({})
        settings = settings_in_force(loaded)
        if loaded.signing_key:
            SigningKey(loaded.signing_key)
    except UsageError as error:
        problems.append(hide_secrets(str(error)))
    patched = _patched()
    problems += [f"{point} could not be patched." for point, state in patched.items() if state == "failed"]
    try:
        read_standard_variables()
        if (endpoint := targets.endpoint()) is not None:
            test_span = _test_span(endpoint, problems)
    except UsageError as error:
        problems.append(hide_secrets(str(error)))
    return {
        "versions": _versions(),
        "settings": settings,
        "variables": {name: redact(value) for name, value in otel_variables().items()},
        "patched": patched,
        "test_span": test_span,
        "warnings": [],
        "problems": problems,
    }


def _versions() -> dict[str, str]:
    versions = {"turnspan": VERSION, "python": platform.python_version()}
    for package in ("opentelemetry-sdk", *clients.libraries()):
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions


def _patched() -> dict[str, str]:
    """Apply the patches for a moment, and say of each whether it took."""
    points = (*clients.patch_points(), *_THREAD_POINTS)
    installed = [point for point in points if importlib.util.find_spec(point.split(":")[0].split(".")[0])]
    before = {point: _resolve(point) for point in installed}
    runtime = Runtime(_settings.Settings(tracer_provider=NoOpTracerProvider()))
    try:
        clients.install(runtime)
        threads.install(runtime)
        return {point: "failed" if _resolve(point) is before[point] else "patched" for point in installed}
    finally:
        runtime.stop(0)


def _resolve(point: str) -> Any:
    try:
        return pkgutil.resolve_name(point)
    except (ImportError, AttributeError):
        return None


def _test_span(endpoint: str, problems: list[str]) -> dict[str, Any]:
    """Send a test span and describe how it went. A failure is added to `problems`."""
    span = make_span(time.time_ns())
    response, connection = send(span)
    if response.kind != "accepted":
        problems.append(hide_secrets(diagnose(response, connection)))
    return {
        "endpoint": Redactor({"secrets"})(without_credentials(endpoint)),
        "protocol": targets.protocol(),
        "service": span.resource.attributes["service.name"],
        "trace_id": f"{span.context.trace_id:032x}",
        "accepted": response.kind == "accepted",
        "detail": one_line(hide_secrets(response.detail), 400),
    }


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [_verdict(report)]
    for label in ("problem", "warning"):
        for sentence in report[f"{label}s"]:
            lines += ["", *_wrapped(f"{label.capitalize()}: {sentence}")]
    if (test := report["test_span"]) is not None:
        facts = {"endpoint": test["endpoint"], "protocol": test["protocol"]}
        if test["accepted"]:
            facts["result"] = f"accepted: look for trace {test['trace_id']} of service {test['service']}"
        else:
            facts["result"] = "not accepted"
        lines += _section("Test span", facts | ({"detail": test["detail"]} if test["detail"] else {}))
    elif not report["problems"]:
        lines += ["", "Test span", *_wrapped(f"  Not sent: {_why_not_sent()}")]
    lines += _section("OpenTelemetry variables", report["variables"] or {"none": ""})
    if report["settings"] is not None:
        settings = {_marked(name): _text(value) for name, value in report["settings"].items()}
        lines += _section("Settings (* from a TURNSPAN_ variable; a program's keywords win)", settings)
    return lines + _section("Versions", report["versions"]) + _section("Patches", report["patched"])


def _verdict(report: dict[str, Any]) -> str:
    found = counted(len(report["problems"]), "problem") if report["problems"] else "No problems"
    if report["warnings"]:
        found += f", {counted(len(report['warnings']), 'warning')}"
    if (test := report["test_span"]) is None:
        return f"{found}. No endpoint was tested."
    return f"{found}. The test span was {'accepted' if test['accepted'] else 'not accepted'}."


def _why_not_sent() -> str:
    if targets.is_switched_off():
        return "OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER switches export off."
    if targets.is_printed():
        return "OTEL_TRACES_EXPORTER sends spans to standard output, and to no endpoint."
    if targets.rules_out_otlp():
        return "OTEL_TRACES_EXPORTER does not name otlp."
    return (
        "OTEL_EXPORTER_OTLP_ENDPOINT is not set. Spans go to the program's own provider if it has one, "
        "and otherwise, by default, to the terminal and the journal in .turnspan."
    )


def _marked(setting: str) -> str:
    return f"{setting} *" if os.environ.get(_settings.variable(setting), "").strip() else setting


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        pairs = (
            f"{k}=({_text(v)})" if isinstance(v, dict | list) else f"{k}={_text(v)}" for k, v in value.items()
        )
        return ", ".join(pairs) or "none"
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    return "not set" if value is None else str(value).removesuffix(".0")


def _section(title: str, rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows)) + 2
    lines = ["", title]
    for name, value in rows.items():
        lines += _wrapped(f"  {name:<{width}}{value}", indent=width + 2)
    return lines


def _wrapped(text: str, indent: int = 2) -> list[str]:
    return textwrap.wrap(
        text, _COLUMNS, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
