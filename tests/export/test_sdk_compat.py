"""Each use of a private OpenTelemetry name works, has a fallback, and is in one module."""

import ast
import contextvars
import re
import sys
from pathlib import Path

import opentelemetry.sdk.trace
import pytest
from opentelemetry import context, metrics, trace
from opentelemetry.instrumentation.utils import is_instrumentation_enabled
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

import turnspan
from turnspan._deliver import sdk_compat

SOURCE = Path(turnspan.__file__).parent


def test_other_libraries_spans_keep_their_scope_and_stop_with_us(traced):
    tracer = trace.get_tracer("web", "2.0")
    span = tracer.start_span("GET /")
    span.end()

    assert (span.instrumentation_scope.name, span.instrumentation_scope.version) == ("web", "2.0")
    assert traced.spans().shape() == ["GET /"]
    turnspan.uninstrument()
    assert not tracer.start_span("GET /").is_recording()


@pytest.mark.parametrize("gone", ["the property", "the fields"])
def test_without_the_proxys_private_names_our_own_spans_still_go(receiver, monkeypatch, caplog, gone):
    if gone == "the property":
        monkeypatch.delattr(trace.ProxyTracer, "_tracer")
    else:
        monkeypatch.setattr(trace.ProxyTracer, "__init__", lambda *_: None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    turnspan.instrument()
    turnspan.tool("echo")(lambda: "hi")()

    assert turnspan.flush()
    assert receiver.spans().shape() == ["execute_tool echo"]
    assert "need a global TracerProvider" in caplog.text


def test_only_the_apis_own_stand_ins_are_placeholders():
    class ProxyTracerProvider(trace.NoOpTracerProvider):
        """A vendor's provider may have this name."""

    chosen = [ProxyTracerProvider(), metrics.NoOpMeterProvider(), MeterProvider(shutdown_on_exit=False)]
    assert sdk_compat.is_placeholder(trace.get_tracer_provider())
    assert sdk_compat.is_placeholder(metrics.get_meter_provider())
    assert not any(map(sdk_compat.is_placeholder, chosen))


def test_the_length_limit_is_the_providers_or_else_the_variables(monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False, span_limits=SpanLimits(max_attribute_length=300))
    assert sdk_compat.attribute_length_limit(provider) == 300

    del provider._span_limits
    assert sdk_compat.attribute_length_limit(provider) is None
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "500")
    assert sdk_compat.attribute_length_limit(provider) == 500


@pytest.mark.parametrize("has_key", [True, False])
def test_instrumentation_is_suppressed(monkeypatch, has_key):
    def is_enabled_afterwards():
        with monkeypatch.context() as patch:
            if not has_key:
                patch.delattr(context, "_SUPPRESS_INSTRUMENTATION_KEY")
            sdk_compat.suppress_instrumentation()
        return is_instrumentation_enabled()

    assert is_instrumentation_enabled()
    assert not contextvars.Context().run(is_enabled_afterwards)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_names_in(path):
    """Private names in imports from OpenTelemetry, and those of its names that are read from any object.

    A name that the file itself gives to an attribute, a function or a class is taken for its own.
    """
    imported, used, own = set(), set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                imported.update(parts if parts[0] == "opentelemetry" else ())
        elif isinstance(node, ast.Attribute):
            owner = node.value.id if isinstance(node.value, ast.Name) else None
            if owner not in sys.stdlib_module_names - {"trace"}:
                (own if owner in ("self", "cls") else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Call):  # such as `getattr(span, "_name")`
            used.update(str(argument.value) for argument in node.args if isinstance(argument, ast.Constant))
    return set(filter(is_private, imported)), set(filter(is_private, used - own))


def test_no_other_source_file_uses_a_private_name():
    root = Path(opentelemetry.sdk.trace.__file__).parents[2]
    files = [
        path
        for part in ("context", "trace", "metrics", "attributes", "sdk")
        for path in (root / part).rglob("*.py")
    ]
    theirs = {name for path in files for name in re.findall(r"\b_[A-Za-z]\w*", path.read_text())}

    found = {}
    for path in SOURCE.rglob("*.py"):
        imported, used = private_names_in(path)
        if names := imported | (used & theirs):
            found[path.name] = names

    assert {"_span_limits", "_SUPPRESS_INSTRUMENTATION_KEY"} <= found.pop("sdk_compat.py")
    assert found == {}
