import asyncio
import json
import re
import shutil
import threading
from pathlib import Path
from unittest.mock import ANY

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import loops, programs
from support.loops import native_loop, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify
from turnspan._runs import active
from turnspan.testing import Capture, captured, replay  # noqa: F401

# ruff: noqa: F811 - a test's argument has the name of the imported fixture

ROOT = Path(__file__).parents[2]
TOOLS = {"lookup": lambda order: f"{order} has shipped", "refund": lambda order, amount: "refunded"}


def refund_order(*replies, **options):
    usual = (call("lookup", order="7"), call("refund", order="7", amount=20), "Refunded.")
    return native_loop(Model(*(replies or usual)).client(), TOOLS, **options)


def failure(assertion, *arguments, **keywords):
    with pytest.raises(AssertionError) as raised:
        assertion(*arguments, **keywords)
    return str(raised.value)


def test_a_program_that_knows_nothing_of_turnspan_is_captured(captured):
    refund_order()
    run = captured.run
    assert (run.outcome, run.answer, run.turns, run.flags) == ("final", "Refunded.", 3, [])
    assert (run.tools, run.tokens, run.cost_usd) == (["lookup", "refund"], 330, 0.00105)
    run.assert_tools("lookup", "refund")
    run.assert_tools_in_order("refund")
    run.assert_called("refund", amount=20, order=ANY)
    run.assert_called("lookup", {"order": "7"})
    run.assert_not_called("delete")
    run.assert_flags()
    run.assert_within(turns=3, tokens=330, cost_usd=0.00105)


def test_a_failure_shows_the_difference_and_the_turns(captured):
    refund_order(call("lookup", order="7"), call("lookup", order="7"), "It has shipped.")
    run = captured.run
    assert failure(run.assert_tools, "lookup", "refund").splitlines() == [
        "call 2 should be refund, but was lookup",
        "  expected: lookup, refund",
        "  called:   lookup, lookup",
        "",
        f"run {run.id[:8]} of {run.agent}: final after 3 turns",
        '  turn 1  lookup {"order": "7"}',
        '  turn 2  lookup {"order": "7"}',
        "  turn 2  flag repeated_action: lookup with the same arguments, 2 times in a row",
        "  turn 3  final: It has shipped.",
    ]
    run.assert_flags("repeated_action")
    assert failure(run.assert_flags).startswith("repeated_action fired\n")


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda run: run.assert_tools(), "call 1, lookup, was not expected"),
        (
            lambda run: run.assert_tools("lookup", "refund", "mail"),
            "call 3 should be mail, but there was none",
        ),
        (lambda run: run.assert_tools_in_order("refund", "lookup"), "lookup was not called after refund"),
        (lambda run: run.assert_tools_in_order("lookup", "lookup"), "lookup was not called after lookup"),
        (lambda run: run.assert_called("mail"), "mail was not called"),
        (lambda run: run.assert_called("refund", amount=2), "turn 2: amount was 20, not 2"),
        (lambda run: run.assert_called("refund", order=7), "turn 2: order was '7', not 7"),
        (lambda run: run.assert_called("refund", reason=ANY), "turn 2: reason was not given"),
        (
            lambda run: run.assert_called("refund", {"order": "7"}),
            "the input was {'order': '7', 'amount': 20}",
        ),
        (lambda run: run.assert_not_called("mail", "refund"), "refund was called (turn 2)"),
        (lambda run: run.assert_flags("tool_error"), "tool_error did not fire"),
        (lambda run: run.assert_within(turns=2), "3 turns, over the budget of 2"),
        (lambda run: run.assert_within(tokens=329), "330 tokens, over the budget of 329"),
        (lambda run: run.assert_within(cost_usd=0), "$0.00105, over the budget of $0"),
    ],
)
def test_each_assertion_can_fail(captured, check, message):
    refund_order()
    assert message in failure(check, captured.run)


def test_a_check_that_could_not_fail_is_refused(captured):
    refund_order()
    run = captured.run
    for check in (run.assert_not_called, run.assert_within, run.assert_tools_in_order):
        with pytest.raises(TypeError, match="needs"):
            check()
    with pytest.raises(TypeError, match="string of its own"):
        run.assert_not_called(["refund"])


def test_an_unknown_figure_passes_no_budget(captured):
    refund_order(call("lookup", order="7"), Say("Done.", usage=None))
    refund_order(model="my-own-model")
    turnspan.agent(lambda: "no model call")()
    partly, unpriced, silent = captured.runs
    assert (partly.tokens, partly.cost_usd, unpriced.tokens) == (None, None, 330)
    assert "count is unknown: 1 model call had no usage" in failure(partly.assert_within, tokens=10**9)
    assert "cost is unknown: 1 model call had no price" in failure(partly.assert_within, cost_usd=100)
    assert "3 model calls had no price" in failure(unpriced.assert_within, cost_usd=100)
    assert "no model call was seen" in failure(silent.assert_within, cost_usd=100)


def test_arguments_that_were_not_recorded_match_nothing(captured):
    turnspan.instrument(content="none")
    refund_order()
    captured.run.assert_called("refund")
    assert "not recorded" in failure(captured.run.assert_called, "refund", order=ANY)


def test_a_text_grammar_has_a_whole_input(captured):
    text_loop(
        Model("Thought: Look.\nAction: Search[1984]", "Action: Finish[Orwell]").client(),
        "Observation: A book.",
    )
    captured.run.assert_called("Search", "1984")
    assert "no named arguments" in failure(captured.run.assert_called, "Search", query="1984")


def test_a_loop_that_gave_up_still_shows_its_last_action(captured):
    client = Model(call("refund", order="7", amount=20)).client()
    client.chat.completions.create(model="gpt-4o", messages=opening(), tools=loops.offer("refund"))
    assert captured.run.outcome == "unfinished"
    assert "[no result was seen]" in failure(captured.run.assert_not_called, "refund")
    captured.run.assert_called("refund", amount=20)


def test_parallel_calls_keep_the_order_of_the_reply(captured):
    first, second = (turnspan.tool(name=name)(lambda: "ok") for name in ("first", "second"))

    @turnspan.agent
    async def agent():
        client = Model(Say(calls=[(None, "first", {}), (None, "second", {})])).async_client()
        await client.chat.completions.create(model="gpt-4o", messages=opening())
        await asyncio.to_thread(second)
        await asyncio.to_thread(first)

    asyncio.run(agent())
    captured.run.assert_tools("first", "second")


def test_budgets_and_forbidden_tools_reach_into_nested_runs_and_tools(captured):
    purge = turnspan.tool(name="purge")(lambda: "purged")
    helper = turnspan.agent("helper")(refund_order)
    delegate = turnspan.tool(name="delegate")(lambda: purge() + helper())
    turnspan.agent("lead")(native_loop)(Model(call("delegate"), "Done.").client(), {"delegate": delegate})
    assert [run.agent for run in captured.runs] == ["lead", "helper"]
    run = captured.run
    assert (run.tools, run.turns, run.tokens) == (["delegate"], 2, 550)
    assert "of helper" in failure(run.assert_not_called, "refund")
    assert "purge was called" in failure(run.assert_not_called, "purge")


def test_a_refused_call_counts_as_tried(captured):
    tools = {"refund": turnspan.tool(name="refund")(TOOLS["refund"])}
    agent = turnspan.agent(guard=turnspan.Guard(allow=[], on_block="return"))(native_loop)
    agent(Model(call("refund", order="7", amount=20), "I cannot.").client(), tools)
    assert "[refused by allow]" in failure(captured.run.assert_not_called, "refund")


def test_run_is_the_only_run_and_it_has_ended(captured):
    @turnspan.agent
    def streaming():
        yield "a word"

    assert "no run was captured" in failure(lambda: captured.run)
    stream = streaming()
    next(stream)
    assert "streaming has not ended" in failure(lambda: captured.run)
    list(stream)
    refund_order()
    assert "2 runs were captured" in failure(lambda: captured.run)


def test_a_long_run_makes_a_short_failure(captured):
    refund_order(*(call("lookup", order=f"\x1b{n}" * 200) for n in range(60)), "Done.")
    message = failure(captured.run.assert_within, turns=5)
    assert len(message) < 8000
    assert "\x1b" not in message
    assert message.endswith("turn 61  final: Done.")


def test_with_nothing_instrumented_it_leaves_no_trace(monkeypatch, receiver, capfd):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("TURNSPAN_CONSOLE", "true")
    request, start = openai.OpenAI.request, threading.Thread.start
    with Capture() as capture:
        refund_order()
        assert turnspan.flush()
    refund_order()
    assert len(capture.runs) == 1
    assert (active.runtime, openai.OpenAI.request, threading.Thread.start) == (None, request, start)
    assert (receiver.bodies, receiver.metric_bodies, list(Path().iterdir())) == ([], [], [])
    assert capfd.readouterr() == ("", "")


def test_an_instrumented_program_keeps_its_settings_patches_and_backend(traced):
    turnspan.instrument(journal="production", flags={"too_many_turns": 1})
    turnspan.patch(agent="support.loops:native_loop")
    with Capture() as capture:
        loops.native_loop(Model(call("lookup", order="7"), "Captured.").client())
    assert (capture.run.agent, capture.run.flags) == ("native_loop", ["too_many_turns"])
    assert traced.spans() == []
    assert b"native_loop" not in traced.exported_bytes()
    assert not Path("production").exists()
    loops.native_loop(Model("Exported.").client())
    assert [span["react.answer"] for span in traced.spans() if span.name == "invoke_agent native_loop"] == [
        "Exported."
    ]


@pytest.mark.parametrize("instrumented_before", [False, True])
def test_a_program_that_instruments_during_the_test_exports_nothing(instrumented_before, capfd):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    if instrumented_before:
        turnspan.instrument(content="none", journal=False, console=False)
    before = active.runtime and active.runtime.settings
    with Capture() as capture:
        for _ in range(2):
            turnspan.instrument(tracer_provider=provider, console=True, journal="production", content="all")
            refund_order()
            turnspan.uninstrument()
    assert [run.answer for run in capture.runs] == ["Refunded."] * 2
    assert (exporter.get_finished_spans(), list(Path().iterdir())) == ((), [])
    assert capfd.readouterr() == ("", "")
    assert (active.runtime and active.runtime.settings) == before


def test_a_run_left_open_by_one_test_does_not_reach_the_next(traced):
    with pytest.raises(openai.InternalServerError):
        refund_order(Raw({}, 500))
    for _ in range(2):
        with Capture() as capture, pytest.raises(openai.InternalServerError):
            refund_order(Raw({}, 500))
        assert (capture.run.outcome, capture.run.turns) == ("error", 1)


def test_a_bad_setting_leaves_everything_as_it_was(monkeypatch, capfd):
    monkeypatch.setenv("TURNSPAN_AGENT", "no_such_package:main")
    with pytest.raises(ValueError, match="no_such_package"), Capture():
        pass
    monkeypatch.delenv("TURNSPAN_AGENT")
    turnspan.instrument()
    refund_order()
    assert "lookup" in capfd.readouterr().err


def test_scores_given_in_or_after_a_run_reach_the_journal(monkeypatch):
    monkeypatch.setenv("TURNSPAN_JOURNAL", "scored")

    @turnspan.agent
    def agent():
        turnspan.score("inside", 0.5)
        return refund_order()

    with pytest.raises(AssertionError), Capture() as capture:
        agent()
        capture.run.score("after", False)
        for name, value in (("two words", 1), ("empty", None), ("nan", float("nan"))):
            with pytest.raises(ValueError, match=name):
                capture.run.score(name, value)
        capture.run.assert_tools()
    with pytest.raises(RuntimeError, match="before its Capture closes"):
        capture.run.score("late", True)
    checked = verify(Path("scored"))
    assert (checked.problems, checked.notes, checked.turns) == ([], [], 3)
    with Journal(Path("scored")) as journal:
        attributes = journal.run("last").span.attributes
    assert (attributes["react.score.inside"], attributes["react.score.after"]) == (0.5, False)


def test_a_replay_can_be_asserted_on_and_is_not_journalled_again(monkeypatch):
    monkeypatch.setenv("TURNSPAN_JOURNAL", "recorded")
    tools = {name: turnspan.tool(name=name)(tool) for name, tool in TOOLS.items()}
    agent = turnspan.agent(native_loop)
    with Capture():
        agent(Model(call("lookup", order="7"), "Shipped.").client(), tools)
    with Capture() as capture, replay("last"):
        agent(Model().client(), tools)
    capture.run.assert_tools("lookup")
    with Journal(Path("recorded")) as journal:
        assert journal.count() == 1


def test_nested_captures_both_see_a_run_and_journal_it_once(monkeypatch):
    monkeypatch.setenv("TURNSPAN_JOURNAL", "nested")
    with Capture() as outer:
        with Capture() as inner:
            refund_order()
        refund_order()
    assert (len(inner.runs), len(outer.runs), verify(Path("nested")).turns) == (1, 2, 6)


def test_it_imports_without_pytest():
    program = (
        "import sys; sys.modules['pytest'] = None; from turnspan.testing import *; print(Capture.__name__)"
    )
    assert programs.python("-c", program).stdout == "Capture\n"


def test_the_calendar_example_gives_a_pass_rate_for_each_prompt():
    shutil.copytree(ROOT / "examples/calendar_assistant", "example")
    # The manual's first example, made to fail, shows that a failure points at the test's own line.
    manual = re.search(
        r"```python\n(from assistant.*?)```", (ROOT / "docs/test-an-agent.md").read_text(), re.DOTALL
    )[1]
    Path("example/test_manual.py").write_text(manual)
    Path("example/test_failing.py").write_text(manual.replace('"careful"', '"brief"'))
    environment = {"TURNSPAN_JOURNAL": "scores", "CALENDAR_LIVE": ""}
    done = programs.python("-m", "pytest", "example", "-q", env=environment)
    assert "1 failed, 11 passed" in done.stdout, done.stdout
    assert "AssertionError: call 1 should be list_events, but was create_event" in done.stdout
    assert "captured_run.py" not in done.stdout
    groups = json.loads(programs.turnspan("stats", "--by", "prompt", "--json", env=environment).stdout)
    rates = [{name: (s["runs"], s["value"]) for name, s in group["scores"].items()} for group in groups]
    measures = ("calendar_right", "no_overlap", "told_user")
    assert rates == [dict.fromkeys(measures, (4, 1.0)), dict.fromkeys(measures, (4, 0.75))]
