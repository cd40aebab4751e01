"""A user's callback may wait for another thread that is working in the same run."""

import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from support.loops import lookup, native_loop, text_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._runs import active


class Waiter:
    """Each time it is called, it has another thread use every open run, and waits for that."""

    def __init__(self):
        self.calls, self.stuck = 0, 0
        self._main = threading.get_ident()

    def __call__(self, result=None):
        if threading.get_ident() == self._main and not self.stuck and active.runtime is not None:
            runs = list(active.runtime.runs._runs)  # with those that are still being written
            self.calls += bool(runs)
            thread = threading.Thread(target=self._use, args=(runs,), daemon=True)
            thread.start()
            thread.join(5)
            self.stuck += thread.is_alive()
        return result

    @staticmethod
    def _use(runs):
        for run in runs:
            with run.changing():
                pass


def provider_calling(waiter):
    hooks = {"on_start": lambda *_, **__: waiter(), "on_end": lambda *_: waiter()}
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(type("Waiting", (SpanProcessor,), hooks)())
    return provider


SETTINGS = {
    "parser": lambda waiter: {"parser": lambda text: waiter()},
    "redactor": lambda waiter: {"redactor": waiter},
    "rule": lambda waiter: {"rules": {"ours": lambda turn: waiter()}},
    "check_answer": lambda waiter: {"guard": turnspan.Guard(check_answer=lambda answer: waiter(True))},
    "approve": lambda waiter: {"guard": turnspan.Guard(risky=["lookup"], approve=lambda *_: waiter(True))},
    "span processor": lambda waiter: {"tracer_provider": provider_calling(waiter)},
}


def work(wrap, tool):
    wrap(native_loop)(Model(call("lookup", order="7"), "Shipped.").client(), {"lookup": tool})
    wrap(text_loop)(Model("Action: search[7]", "Final Answer: shipped").client(), "Observation: shipped")


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
@pytest.mark.parametrize("callback", SETTINGS)
def test_a_callback_in_the_settings(callback, wrap):
    waiter = Waiter()
    turnspan.instrument(console=False, **SETTINGS[callback](waiter))
    work(wrap, turnspan.tool(lookup))

    assert waiter.calls > 0
    assert waiter.stuck == 0


@pytest.mark.parametrize("callback", ["permissions", "state", "failed"])
def test_a_callback_on_a_decorator(callback):
    waiter = Waiter()
    turnspan.instrument(console=False)
    on_agent = {} if callback == "failed" else {callback: lambda: waiter(["orders:read"])}
    failed = (lambda result: waiter(False)) if callback == "failed" else None
    work(turnspan.agent(**on_agent), turnspan.tool(lookup, failed=failed))

    assert waiter.calls > 0
    assert waiter.stuck == 0


def test_a_rule_may_wait_for_a_tool_of_its_own_run(traced):
    audit_log = turnspan.tool(lambda: "logged", name="audit_log")
    logged = []

    def rule(turn):
        thread = threading.Thread(target=lambda: logged.append(audit_log()), daemon=True)
        if turn.index == 1:
            thread.start()
            thread.join(5)
        return not logged

    turnspan.instrument(rules=[rule])
    turnspan.agent(native_loop)(Model(call("lookup", order="7"), "Shipped.").client())

    spans = traced.spans()
    assert sorted(tool["gen_ai.tool.name"] for tool in spans.tools) == ["audit_log", "lookup"]
    assert not any("react.flag.rule" in turn for turn in spans.turns)
