"""Calling `instrument` again, as Streamlit does on each rerun, disturbs nothing that is under way."""

import os
import signal
import sys
import threading
from multiprocessing import spawn

import openai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from support.loops import ask, lookup, native_loop
from support.model import Model
from support.wire import call

import turnspan

either_way = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
each_rerun = pytest.mark.parametrize(
    "more", [dict, lambda: {"redactor": lambda text: text}], ids=["a new guard", "a new redactor too"]
)


def rerunning(**settings):
    """Tools, during whose call another session runs the script again."""

    def look_up(order):
        turnspan.instrument(**settings)
        return lookup(order)

    return {"lookup": look_up}


@either_way
@each_rerun
def test_an_open_run_goes_on(traced, wrap, more):
    turnspan.instrument(guard=turnspan.Guard(max_turns=5), **more())
    client = Model(call("lookup", order="7"), "Shipped.").client()
    wrap(native_loop)(client, rerunning(guard=turnspan.Guard(max_turns=5), **more()))
    (run,) = traced.spans().runs
    assert (run["react.run.outcome"], run["react.run.turns"]) == ("final", 2)


@either_way
@each_rerun
def test_its_budget_goes_on(traced, wrap, more):
    turnspan.instrument(guard="max_tokens=300", **more())
    model = Model(*[call("lookup", order=str(order)) for order in range(9)])
    with pytest.raises(turnspan.Blocked, match="330 tokens"):
        wrap(native_loop)(model.client(), rerunning(guard="max_tokens=300", **more()))


def test_a_rate_limit_goes_on(traced):
    solve = turnspan.agent(lambda: turnspan.tool(lookup)("7"))
    turnspan.instrument(guard=turnspan.Guard(rate_limit=(1, 600)))
    solve()
    turnspan.instrument(guard=turnspan.Guard(rate_limit=(1, 600)))
    with pytest.raises(turnspan.Blocked, match="limited to 1"):
        solve()


def test_changed_settings_apply_to_the_next_run(traced):
    native_loop(Model(call("lookup", order="7"), "Shipped.").client(), rerunning(content="none"))
    ask(Model("Hello.").client(), "Hi")
    assert {run.get("react.answer") for run in traced.spans().runs} == {"Shipped.", None}


def test_a_bad_target_leaves_everything_as_it_was(traced):
    with pytest.raises(ValueError, match="no_such_module"):
        turnspan.instrument(content="none", tool="no_such_module:lookup")
    ask(Model("Hello.").client(), "Hi")
    assert traced.spans().runs[0]["react.answer"] == "Hello."


@each_rerun
def test_threads_and_patches_do_not_pile_up(traced, more):
    def layers(function):
        return 1 + layers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0

    def rerun():
        turnspan.instrument(guard=turnspan.Guard(max_turns=5), **more())
        ask(Model("Hello.").client(), "Hi")
        assert turnspan.flush()
        patched = [openai.OpenAI.request, threading.Thread.start, os._exit, signal.signal]
        patched += [TracerProvider.force_flush, spawn.get_command_line, trace.ProxyTracer._tracer.fget]
        return [layers(function) for function in patched], len(sys._current_frames())

    patches, threads = rerun()
    later_patches, later_threads = [rerun() for _ in range(12)][-1]
    assert later_patches == patches
    assert later_threads < threads + 6  # some may still be ending
