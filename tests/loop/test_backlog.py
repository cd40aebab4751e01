"""Spans are written while the agent waits for its model, and are all there when the program looks."""

import asyncio
import threading
from contextvars import ContextVar

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from support import programs
from support.loops import LOOKUP, lookup, native_loop, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._base import threads
from turnspan._record import recorder
from turnspan._runs import tracker

TENANT = ContextVar("tenant", default=None)
FIRST_TURN = ["chat gpt-4o", "execute_tool lookup", "turn lookup"]
WHOLE_RUN = [*FIRST_TURN, "chat gpt-4o", "turn", "invoke_agent support"]


class Ended(SpanProcessor):
    """An application's processor. It notes each span that ends, with its thread and its tenant."""

    def __init__(self):
        self.names, self.threads, self.tenants = [], [], []
        self.has_turn, self.may_go_on = threading.Event(), threading.Event()
        self.may_go_on.set()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)

    def on_end(self, span):
        if span.name == "turn lookup":
            self.has_turn.set()
            assert self.may_go_on.wait(30)
        self.names.append(span.name)
        self.threads.append(threading.get_ident())
        self.tenants.append(TENANT.get())

    def force_flush(self, timeout_millis=0):
        return True


@pytest.fixture
def ended():
    turnspan.instrument(tracer_provider=(ended := Ended()).provider)
    return ended


@pytest.fixture
def never_in_background(monkeypatch):
    monkeypatch.setattr(tracker, "_SENDING_SECONDS", 60)


def thinking(meanwhile=lambda: None):
    """A model that calls a tool, and then answers once `meanwhile` has returned."""

    def decide(request):
        if len(request["messages"]) == 2:
            return call("lookup", order="7")
        meanwhile()
        return "Shipped."

    return Model(decide=decide)


def solve(model, registry=None, **options):
    return turnspan.agent(name="support", **options)(native_loop)(model.client(), registry)


@pytest.mark.parametrize("journal", [False, True])
def test_a_turn_is_written_while_the_model_thinks_and_the_rest_by_the_end_of_the_run(ended, journal):
    turnspan.instrument(journal=journal)
    solve(thinking(lambda: ended.has_turn.wait(30)))
    assert ended.names == WHOLE_RUN
    assert threading.get_ident() not in ended.threads[:3]
    assert ended.threads[-1] == threading.get_ident()


def test_an_event_loop_does_not_write_the_turn_either(ended):
    client, messages = thinking(lambda: ended.has_turn.wait(30)).async_client(), opening()

    async def loop():
        for _ in range(2):
            reply = await client.chat.completions.create(model="gpt-4o", messages=messages, tools=[LOOKUP])
            messages.append(message := reply.choices[0].message)
            for asked in message.tool_calls or ():
                messages.append({"role": "tool", "tool_call_id": asked.id, "content": lookup("7")})

    asyncio.run(turnspan.agent(name="support")(loop)())
    assert ended.names == WHOLE_RUN
    assert ended.threads[2] != threading.get_ident()


def test_the_end_of_a_run_waits_for_a_turn_that_is_being_written(ended, monkeypatch):
    wait = recorder.Recorder.wait_until_written

    def release_then_wait(self, _):
        ended.may_go_on.set()
        return wait(self, 30)

    monkeypatch.setattr(recorder.Recorder, "wait_until_written", release_then_wait)
    ended.may_go_on.clear()
    solve(thinking(lambda: ended.has_turn.wait(30)))
    assert ended.names == WHOLE_RUN


def test_a_processor_reads_the_context_variables_of_the_program(ended):
    def serve():
        TENANT.set("acme")
        solve(thinking(lambda: ended.has_turn.wait(30)))

    (thread := threading.Thread(target=serve)).start()
    thread.join()
    assert ended.tenants == ["acme"] * 6


@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
def test_a_flush_in_the_middle_of_a_run_finds_every_span_that_has_ended(never_in_background, ended, method):
    seen = []
    solve(thinking(lambda: (getattr(ended.provider, method)(), seen.extend(ended.names))))
    assert seen == FIRST_TURN


def test_an_inferred_run_keeps_nothing_back_once_the_program_has_a_reply(never_in_background, ended):
    thinking().client().chat.completions.create(model="gpt-4o", messages=opening(), tools=[LOOKUP])
    assert ended.names == ["chat gpt-4o"]


def test_the_journal_has_the_earlier_turns_before_a_tool_starts(never_in_background, ended):
    turnspan.instrument(journal=True)
    seen = []
    tool = turnspan.tool(lambda order: seen.append(list(ended.names)), name="lookup")
    solve(Model(call("lookup", order="7"), call("lookup", order="8"), "Shipped."), {"lookup": tool})
    assert seen[1][:3] == FIRST_TURN


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"console": True}, {}),
        ({"redactor": str.lower}, {}),
        ({"rules": {"none": lambda turn: None}}, {}),
        ({"guard": "max_turns=9"}, {}),
        ({}, {"permissions": lambda: ["orders:read"]}),
    ],
)
def test_the_terminal_and_the_functions_of_the_user_stay_on_its_thread(ended, settings, options):
    turnspan.instrument(**settings)
    solve(thinking(lambda: ended.has_turn.wait(30)), **options)
    assert ended.threads == [threading.get_ident()] * 6


@pytest.mark.parametrize(("module", "limit"), [(recorder, "MOST_WAITING"), (threads, "_MOST_JOBS")])
def test_the_program_writes_its_own_spans_once_the_backlog_is_full(ended, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    solve(thinking(lambda: ended.has_turn.wait(30)))
    assert ended.threads[0] == threading.get_ident()


def test_a_span_that_ends_before_the_prices_have_loaded_is_not_lost_at_exit(receiver):
    source = """
        import openai, turnspan
        client = openai.OpenAI()
        client.chat.completions  # loaded now, so that the run is over before the prices are
        turnspan.instrument()

        @turnspan.agent
        def solve():
            turnspan.tool(lambda: "Ana", name="load_profile")()
            client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])

        solve()
    """
    with Model("Hello.") as model:
        programs.python(programs.write("app.py", source), env=model.environment | receiver.environment)
    assert sorted(span.role for span in receiver.spans()) == ["chat", "run", "tool", "turn"]
