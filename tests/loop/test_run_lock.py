"""None of the user's code runs under a run's lock, where it could block every thread of the run."""

import contextlib
import sys

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from support.loops import native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._runs.run import Run


@pytest.fixture
def calls(monkeypatch):
    """Notes the kinds of the user's code that are called, and which were called under the lock."""

    class Calls:
        def __init__(self):
            self.depth, self.locked, self.kinds = 0, [], set()

        def note(self, kind):
            if self.depth:
                self.locked.append((kind, sys._getframe(2).f_code.co_qualname))
            self.kinds.add(kind)

    found, create = Calls(), Run.__init__

    class WatchedLock:
        def acquire(self):
            found.depth += 1

        def release(self):
            found.depth -= 1

        def __enter__(self):
            self.acquire()

        def __exit__(self, *_):
            self.release()

    def create_watched(run, *args, **kwargs):
        create(run, *args, **kwargs)
        assert run._lock is not None
        run._lock = WatchedLock()

    monkeypatch.setattr(Run, "__init__", create_watched)
    return found


@pytest.mark.parametrize("ending", ["answer", "tool raises", "budget", "block"])
@pytest.mark.parametrize("is_wrapped", [True, False], ids=["agent", "inferred"])
def test_the_users_code_is_called_only_outside_the_lock(calls, is_wrapped, ending):
    class Processor(SpanProcessor):
        def on_start(self, span, parent_context=None):
            calls.note("processor")

        def on_end(self, span):
            calls.note("processor")

    class OrderError(Exception):
        def __repr__(self):
            calls.note("repr")
            return "no such order"

        __str__ = __repr__

    class Order:
        __slots__ = ()
        __repr__ = __str__ = OrderError.__repr__

    @turnspan.tool(requires=["orders:read"])
    def lookup(order):
        if ending == "tool raises":
            raise OrderError
        return Order()

    def solve():
        client = Model(call("lookup", order="7"), call("lookup", order="8"), "Shipped.").client()
        with turnspan.turn() if ending == "block" else contextlib.nullcontext():
            native_loop(client, registry={"lookup": lambda order: lookup(order) and "shipped"})

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Processor())
    turnspan.instrument(
        tracer_provider=provider,
        journal=".turnspan",
        redactor=lambda text: calls.note("redactor") or text,
        rules={"mine": lambda turn: calls.note("rule")},
        guard="max_turns=1" if ending == "budget" else "max_turns=9",
    )
    with (
        turnspan.context(permissions=lambda: calls.note("grant") or ["orders:read"]),
        contextlib.suppress(OrderError, turnspan.Blocked),
    ):
        (turnspan.agent(solve) if is_wrapped else solve)()
    turnspan.uninstrument()

    assert calls.locked == []
    assert calls.kinds == {"processor", "repr", "redactor", "rule", "grant"}
