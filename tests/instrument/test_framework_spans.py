"""A made-up framework, known only by the conventions' `invoke_agent` and `execute_tool` spans."""

import contextlib

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from support import application
from support.model import Model
from support.traced import Traced
from support.wire import call

import turnspan
from turnspan import testing

TOKENS = "gen_ai.usage.input_tokens"


class Framework:
    """Its spans get their attributes just after they start, and it has one for each model call."""

    def __init__(self, provider, *replies):
        self.tracer = (provider or trace.get_tracer_provider()).get_tracer("toy.agents")
        self.client = Model(*replies).client()

    def span(self, operation, name, attributes=()):
        span = self.tracer.start_span(f"{operation} {name}")
        span.set_attributes({"gen_ai.operation.name": operation, **dict(attributes)})
        return span

    def steps(self, name, tools, attributes=()):
        """Takes one turn at each pull, and has its span current only for that long."""
        agent = self.span("invoke_agent", name, {"gen_ai.agent.name": name, **dict(attributes)})
        messages = [{"role": "user", "content": "Where is order 7?"}]
        try:
            while True:
                with trace.use_span(agent):
                    if not self.turn(messages, tools):
                        agent.set_attribute(TOKENS, 100 * len(messages))
                        return
                yield
        finally:
            agent.end()

    def turn(self, messages, tools):
        with trace.use_span(self.span("chat", "gpt-4o"), end_on_exit=True) as chat:
            reply = self.client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
            chat.set_attribute(TOKENS, 100)
        messages.append(reply.model_dump(exclude_none=True))
        for asked in reply.tool_calls or ():
            span = self.span("execute_tool", asked.function.name, {"gen_ai.tool.call.id": asked.id})
            result = "It went wrong."
            with contextlib.suppress(KeyError), trace.use_span(span, end_on_exit=True):
                result = tools[asked.function.name]()
            messages.append({"role": "tool", "tool_call_id": asked.id, "content": result})
        return reply.tool_calls

    def run(self, name, attributes=(), **tools):
        list(self.steps(name, tools, attributes))
        return "Found."


@pytest.fixture(params=["default", "application"])
def either(request, receiver, monkeypatch):
    if request.param == "default":
        yield request.getfixturevalue("traced")
        return
    with application.providers(receiver.url) as providers:
        turnspan.instrument(tracer_provider=providers[0])
        yield Traced(receiver, providers[0])
        turnspan.uninstrument()


def ours(spans):
    return [span for span in spans if "react.run.id" in span]


def test_agents_and_tools_have_their_names_callers_and_errors_and_tokens_are_counted_once(either):
    toy = Framework(either.tracer_provider, call("ask"), call("missing"), "Lost.", "Done.")
    toy.run("support", {"user.id": "ann", "session.id": "chat-1"}, ask=lambda: toy.run("tracker"))

    spans = either.spans()
    (support, tracker), (ask, missing) = ours(spans.runs), ours(spans.tools)
    assert (support["gen_ai.agent.name"], tracker["gen_ai.agent.name"]) == ("support", "tracker")
    assert ask.parent.parent is support and tracker.parent is ask and missing.parent.parent is tracker
    assert (ask["gen_ai.tool.call.result"], ask["gen_ai.tool.call.id"]) == ("Found.", "call_1_0")
    assert missing.failed and missing["error.type"] == "KeyError"
    assert not ask.get("react.inferred") and not missing.get("react.inferred")
    assert {(turn["user.id"], turn["gen_ai.conversation.id"]) for turn in spans.turns} == {("ann", "chat-1")}
    assert [span.get(TOKENS) for span in spans if TOKENS in span and span.role != "run"] == [100] * 4
    assert not [span for span in spans if TOKENS in span and "react.run.id" not in span]
    assert len({span.trace_id for span in spans}) == 1
    assert len(spans) - len(ours(spans)) == (8 if either.tracer_provider else 0)


def test_what_the_program_adds_inside_a_tool_goes_to_our_span(traced):
    def find():
        trace.get_current_span().set_attribute("order.id", 7)
        trace.get_tracer("shop").start_span("query").end()
        return "In Leeds."

    Framework(None, call("find"), "Done.").run("support", {"team": "claims"}, find=find)

    [run], [tool] = traced.spans().runs, traced.spans().tools
    assert (run["team"], tool["order.id"], tool.shape()) == ("claims", 7, ("execute_tool find", ["query"]))


def test_a_crash_ends_the_run_as_an_error(either):
    with pytest.raises(ZeroDivisionError):
        Framework(either.tracer_provider, call("find")).run("support", find=lambda: 1 / 0)

    [run] = ours(either.spans().runs)
    assert run.failed and (run["react.run.outcome"], run["error.type"]) == ("error", "ZeroDivisionError")


def test_agents_that_take_turns_on_one_thread_do_not_mix(either):
    toy = Framework(either.tracer_provider, call("find"), call("find"), "For Ann.", "For Bob.")
    streams = [toy.steps("support", {"find": lambda: "P7"}, {"user.id": user}) for user in ("ann", "bob")]
    for stream in streams * 2:
        next(stream, None)

    runs = ours(either.spans().runs)
    assert [(run["user.id"], run["react.answer"]) for run in runs] == [
        ("ann", "For Ann."),
        ("bob", "For Bob."),
    ]


def test_the_programs_own_decorators_make_no_second_run_or_tool(either):
    toy = Framework(either.tracer_provider, call("find"), "Done.")
    find = turnspan.tool(name="find")(lambda: "P7")
    turnspan.agent(name="support")(lambda: toy.run("support", find=find))()

    spans = either.spans()
    assert [span.name for span in ours(spans.runs + spans.tools)] == [
        "invoke_agent support",
        "execute_tool find",
    ]


def test_an_agent_whose_model_we_do_not_see_keeps_its_spans_and_tokens(either):
    toy = Framework(either.tracer_provider)
    with trace.use_span(toy.span("invoke_agent", "local"), end_on_exit=True):
        toy.span("chat", "llama", {TOKENS: 7}).end()

    spans = either.final_spans()
    [chat] = spans.chats
    assert (chat[TOKENS], chat.parent.name, len(spans)) == (7, "invoke_agent local", 2)


@pytest.mark.parametrize("provider", [None, TracerProvider(ALWAYS_OFF)], ids=["no backend", "not sampled"])
def test_the_facts_do_not_depend_on_a_span_being_exported(provider, capsys):
    def find():
        with toy.tracer.start_as_current_span("delegating"):
            return toy.run("tracker")

    turnspan.instrument(tracer_provider=provider, console=True)
    toy = Framework(provider, call("find"), "In Leeds.", "Done.")
    with testing.Capture() as captured:
        toy.run("support", find=find)

    assert sorted(run.agent for run in captured.runs) == ["support", "tracker"]


def test_a_framework_can_be_switched_off(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "turnspan.toy")
    turnspan.instrument()
    Framework(None, "Done.").run("support")

    [run] = ours(Traced(receiver).final_spans().runs)
    assert run["react.inferred"] and run["gen_ai.agent.name"] != "support"


def test_a_guard_refuses_a_tool_before_the_framework_runs_it(either):
    turnspan.instrument(tracer_provider=either.tracer_provider, guard=turnspan.Guard(allow=["find"]))
    refunds = []
    with pytest.raises(turnspan.Blocked):
        Framework(either.tracer_provider, call("refund")).run("support", refund=lambda: refunds.append(1))

    [run] = ours(either.spans().runs)
    assert (refunds, run["react.run.outcome"]) == ([], "blocked")
