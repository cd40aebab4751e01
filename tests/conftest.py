import gc
import logging
import os
import sys
import traceback

import pytest
from support.otlp import Receiver
from support.traced import Traced

import turnspan
from turnspan._base import faults
from turnspan._checks import specs
from turnspan._runs import scope


def pytest_configure():
    # Many containers turn bytecode off. Each program that a test starts would then compile openai afresh.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def pytest_collection_finish():
    # Many tests call `gc.collect()`, which would walk every object that the imports made.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def swallowed(monkeypatch, tmp_path, caplog):
    """Gives each test a clean process, and fails it if an internal error was kept from the program.

    A test that injects a fault takes the stages that it expects out of this list.
    """
    for name in list(os.environ):
        if name.startswith(("TURNSPAN_", "OTEL_", "OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    for field, empty in vars(specs.WrappedTools()).items():
        monkeypatch.setattr(specs.wrapped_tools, field, empty)
    errors = []
    monkeypatch.setattr(faults, "listeners", [lambda stage, error: errors.append((stage, error))])
    faults.forget_warnings()
    yield errors
    turnspan.uninstrument()
    scope.last_inferred.set(None)
    assert not errors, "".join([errors[0][0], "\n", *traceback.format_exception(errors[0][1])])
    detached = [
        r
        for r in caplog.get_records("call")
        if r.name == "opentelemetry.context" and r.levelno >= logging.ERROR
    ]
    assert not detached


@pytest.fixture
def receiver():
    receiver = Receiver()
    yield receiver
    turnspan.uninstrument()
    receiver.close()


@pytest.fixture
def traced(receiver, monkeypatch):
    """turnspan, instrumented and exporting to a loopback receiver. `instrument(...)` adds settings."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    turnspan.instrument()
    return Traced(receiver)
