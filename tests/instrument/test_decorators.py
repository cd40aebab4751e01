"""Decorated functions of every kind behave as they did, and their spans end as they should."""

import asyncio
import contextlib
import copy
import gc
import inspect
import json
import pickle
import threading
import time
import typing
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from opentelemetry import trace
from support.loops import ask, lookup, native_loop, opening
from support.model import Model
from support.wire import Say, call, chat_stream

import turnspan


@turnspan.tool(requires=["orders:read"])
def described(order: str, limit: int = 3) -> str:
    """Find an order."""
    return order


class Shop:
    @turnspan.tool
    def method(self, order):
        return order

    @turnspan.tool
    @classmethod
    def of_class(cls, order):
        return cls.__name__

    @turnspan.tool
    @staticmethod
    def static(order):
        return order


def test_before_instrument_everything_calls_through():
    with turnspan.context(user_id="u"), turnspan.turn() as turn:
        turn.thought("unheard")
        turnspan.current_turn().usage(1, 2)
        turnspan.score("passed", True)
        assert turnspan.agent(turnspan.llm(described))("7") == "7"
    assert turn.index is None
    assert turnspan.flush()


def test_a_framework_sees_the_original():
    assert str(inspect.signature(described)) == "(order: str, limit: int = 3) -> str"
    assert (described.__name__, described.__doc__) == ("described", "Find an order.")
    assert typing.get_type_hints(described)["limit"] is int
    assert described.__code__.co_varnames == ("order", "limit")
    assert inspect.isfunction(described)
    assert pickle.loads(pickle.dumps(described)) is copy.deepcopy(described) is described
    assert pickle.loads(pickle.dumps(turnspan.tools([lookup])))[0] is lookup
    assert pickle.loads(pickle.dumps(Shop().method))("7") == copy.deepcopy(Shop().method)("7") == "7"


def test_methods_of_each_kind(traced):
    shop = Shop()
    assert [shop.method("1"), Shop.method(shop, "2"), Shop.of_class("3"), shop.static("4")] == [
        "1",
        "2",
        "Shop",
        "4",
    ]

    assert [tool.json("gen_ai.tool.call.arguments") for tool in traced.spans().tools] == [
        {"order": n} for n in "1234"
    ]


@pytest.mark.parametrize("form", ["function", "handler", "object", "tuple"])
@pytest.mark.parametrize("is_list", [False, True])
def test_a_registry_is_wrapped_in_place_and_once(traced, form, is_list):
    @dataclass(frozen=True)
    class Entry:
        name: str
        func: object

    entry, read = {
        "function": (lookup, lambda found: found),
        "handler": ({"name": "lookup", "handler": lookup}, lambda found: found["handler"]),
        "object": (Entry("lookup", lookup), lambda found: found.func),
        "tuple": ((lookup, "Find an order."), lambda found: found[0]),
    }[form]
    registry = [entry] if is_list else {"lookup": entry}

    assert turnspan.tools(turnspan.tools(registry)) is registry
    assert read(registry[0 if is_list else "lookup"])("7") == "order 7 has shipped"
    assert traced.spans().shape() == ["execute_tool lookup"]


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="requires must be a list of strings"):
        turnspan.tool(requires=[1])
    with pytest.raises(ValueError, match="not a tuple"):
        turnspan.tools((lookup,))


def test_a_generator_agent_is_active_only_while_it_runs(traced):
    @turnspan.agent
    def solve():
        heard = yield native_loop(Model(call("lookup", order="7"), "Shipped.").client())
        try:
            yield heard
        except KeyError:
            return "caught"

    with turnspan.context(conversation_id="made here"):
        steps = solve()
    assert inspect.isgeneratorfunction(solve)
    assert next(steps) == "Shipped."
    assert not trace.get_current_span().get_span_context().is_valid
    assert (steps.send("hello"), traced.spans().runs) == ("hello", [])
    with pytest.raises(StopIteration, match="caught"):
        steps.throw(KeyError())

    (run,) = traced.spans().runs
    assert (run["react.run.turns"], run["react.run.outcome"], run["gen_ai.conversation.id"]) == (
        2,
        "final",
        "made here",
    )


def test_an_agent_that_returns_a_generator_stays_open_until_it_is_read_or_dropped(traced):
    solve = turnspan.agent(lambda: (ask(Model("Hi.").client(), "?") for _ in "1"))
    read, dropped = solve(), solve()
    assert traced.spans() == []

    list(read)
    del dropped
    assert [(r["react.run.turns"], r["react.run.outcome"]) for r in traced.spans().runs] == [
        (1, "final"),
        (0, "cancelled"),
    ]


@pytest.mark.parametrize("closer", ["another task", "the loop's shutdown"])
def test_an_async_generator_closed_from_elsewhere(traced, caplog, closer):
    cleaned, kept = [], []

    @turnspan.agent
    async def solve():
        try:
            yield await ask(Model(call("lookup", order="7")).async_client(), "?")
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def program():
        kept.append(steps := solve())
        await anext(steps)
        if closer == "another task":
            await asyncio.create_task(steps.aclose())

    asyncio.run(program())
    assert (cleaned, caplog.text) == ([True], "")
    assert traced.spans().runs[0]["react.run.outcome"] == "cancelled"


def test_a_generator_in_a_cycle_ends_when_it_is_collected(traced):
    @turnspan.agent
    def solve():
        yield

    cycle = [solve()]
    next(cycle[0])
    cycle.append(cycle)
    del cycle

    assert traced.collected_spans().runs[0]["react.run.outcome"] == "cancelled"


def test_a_generator_tool_records_what_it_gave(traced):
    @turnspan.tool
    def lines():
        yield from ["a\n", "b\n"]

    assert list(lines()) == ["a\n", "b\n"]
    assert traced.spans().tools[0]["gen_ai.tool.call.result"] == "a\nb\n"


def test_a_coroutine_fails_and_warns_as_it_did(traced):
    @turnspan.tool
    async def fetch(url):
        return url

    async def cancel_unstarted():
        asyncio.ensure_future(fetch("x")).cancel()

    assert inspect.iscoroutinefunction(fetch)
    with pytest.raises(TypeError, match="missing 1 required"):
        fetch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        asyncio.run(cancel_unstarted())
        fetch("x")
        gc.collect()
    assert [str(w.message)[-24:] for w in caught if w.category is RuntimeWarning] == [
        "fetch' was never awaited"
    ]


def test_cancellation_ends_every_span(traced):
    @turnspan.tool
    async def wait():
        await asyncio.sleep(60)

    @turnspan.agent
    async def solve():
        await ask(Model(call("wait")).async_client(), "?")
        started.set()
        await wait()

    async def program():
        task = asyncio.create_task(solve())
        await started.wait()
        task.cancel()
        await task

    started = asyncio.Event()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(program())

    spans = traced.spans()
    outcomes = (
        spans.runs[0]["react.run.outcome"],
        spans.turns[0]["react.turn.outcome"],
        spans.tools[0]["react.call.outcome"],
    )
    assert outcomes == ("cancelled",) * 3
    assert not any(span.failed for span in spans)


class Pause(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyboardInterrupt(), "cancelled"),
        (SystemExit(3), "cancelled"),
        (RuntimeError("x"), "error"),
        (Pause(), "unfinished"),
    ],
)
def test_an_exception_passes_unchanged(traced, error, outcome):
    def fail():
        raise error

    turnspan.instrument(control_flow=[Pause])
    with pytest.raises(type(error)) as raised:
        turnspan.agent(native_loop)(Model(call("fail")).client(), turnspan.tools({"fail": fail}))

    spans = traced.spans()
    assert raised.value is error
    assert spans.runs[0]["react.run.outcome"] == outcome
    assert [span.failed for span in spans] == [outcome == "error" and span.role != "chat" for span in spans]


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize(
    ("result", "failed"),
    [
        ({"success": False}, True),
        ({"error": "no such order"}, True),
        ("Error: no such order", True),
        ({"error": None, "order": 7}, False),
        ("Error handling in Python", False),
    ],
)
def test_a_returned_failure(traced, wrapped, result, failed):
    registry = {"lookup": lambda order: result}
    native_loop(
        Model(call("lookup", order="7"), "Done.").client(), turnspan.tools(registry) if wrapped else registry
    )

    (tool,) = traced.spans().tools
    assert (tool.failed, tool["react.inferred"]) == (failed, not wrapped)


def test_failed_has_the_last_word(traced):
    check = turnspan.tool("check", failed=lambda result: result == "nope")(lambda result: result)
    check("nope"), check("Error: is what the log says")

    assert [tool.failed for tool in traced.spans().tools] == [True, False]


def test_tools_in_threads_and_tasks_stay_in_their_turn(traced):
    pool, find = ThreadPoolExecutor(2), turnspan.tool(lookup)

    @turnspan.agent
    async def solve(order):
        await ask(Model(call("lookup", order=order)).async_client(), order)
        thread = threading.Thread(target=find, args=(order,))
        thread.start()
        loop = asyncio.get_running_loop()
        await asyncio.gather(
            loop.run_in_executor(None, find, order),
            asyncio.to_thread(find, order),
            asyncio.wrap_future(pool.submit(find, order)),
        )
        thread.join()

    async def program():
        await asyncio.gather(*[solve(str(order)) for order in range(8)])

    asyncio.run(program())
    pool.submit(find, "outside").result()

    spans = traced.spans()
    for turn in spans.turns:
        assert [tool["gen_ai.tool.call.arguments"] for tool in turn.under("tool")] == [
            turn["react.action.input"]
        ] * 4
    assert (len(spans.turns), spans.tools[-1].parent_id) == (8, "")


def test_calls_that_overlap_share_a_turn(traced):
    barrier = threading.Barrier(3)
    client = Model(decide=lambda request: (barrier.wait(5), "Hi.")[1]).client()

    with ThreadPoolExecutor(3) as pool:
        turnspan.agent(lambda: list(pool.map(lambda n: ask(client, n), "123")))()

    (turn,) = traced.spans().turns
    assert (len(turn.children), turn["react.turn.input_tokens"]) == (3, 300)


def test_other_spans_nest_under_the_open_turn(traced):
    tracer = trace.get_tracer("application")

    def search(order):
        tracer.start_span("query").end()
        trace.get_current_span().set_attribute("app.order", order)
        return "found"

    with tracer.start_as_current_span("GET /chat"):
        turnspan.agent(native_loop)(Model(call("lookup", order="7"), "Done.").client(), {"lookup": search})

    spans = traced.spans()
    assert spans.runs[0].parent.name == "GET /chat"
    assert ("query" in spans.turns[0].shape()[1], spans.turns[0]["app.order"]) == (True, "7")


def test_awkward_arguments_are_bounded_and_not_consumed(traced):
    class Hostile:
        def __repr__(self):
            raise RuntimeError

        __str__ = __repr__

    cycle, deep, numbers = [], [], iter(range(3))
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    echo = turnspan.tool("echo")(lambda value: value)
    for value in (
        Model().client(api_key="hunter2"),
        cycle,
        deep,
        numbers,
        [0.5] * 1_000_000,
        Hostile(),
        10**5000,
        float("nan"),
    ):
        assert echo(value) is value

    assert list(numbers) == [0, 1, 2]
    assert all(len(tool["gen_ai.tool.call.arguments"]) <= 16 * 1024 for tool in traced.spans().tools)
    assert all("value" in tool.json("gen_ai.tool.call.arguments") for tool in traced.spans().tools)
    assert b"hunter2" not in traced.exported_bytes()


@pytest.mark.parametrize("kind", ["function", "coroutine", "generator"])
def test_a_model_function_of_ones_own(traced, kind):
    replies = iter(["Thought: look\nAction: search[cats]", "Action: finish[four]"])

    def function(prompt):
        turnspan.current_turn().usage(input_tokens=1000, output_tokens=100)
        time.sleep(0.002)
        return next(replies)

    async def coroutine(prompt):
        return function(prompt)

    def generator(prompt):
        yield from function(prompt)

    wrapped = turnspan.llm(model="gpt-4o")(locals()[kind])

    async def program():
        prompt = "Question: legs?\n"
        for _ in range(2):
            reply = await wrapped(prompt) if kind == "coroutine" else "".join(wrapped(prompt))
            prompt += reply + "\nObservation: four legs\n"

    asyncio.run(program())
    spans = traced.spans()
    assert (spans.turns[0]["react.observation.text"], spans.runs[0]["react.answer"]) == ("four legs", "four")
    assert [(chat.name, chat["react.call.cost_usd"]) for chat in spans.chats] == [("chat gpt-4o", 0.0035)] * 2
    assert all(chat.end - chat.start >= 2e6 for chat in spans.chats)


class Chunks:
    """A stream object, as a library with a client of its own returns."""

    def __init__(self, say):
        self._events = iter(chat_stream(say, {"stream_options": {"include_usage": True}}, 1)[:-1])

    def __iter__(self):
        return self

    def __next__(self):
        return json.loads(next(self._events).removeprefix(b"data:"))

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (event := next(self._events, None)) is None:
            raise StopAsyncIteration
        return json.loads(event.removeprefix(b"data:"))


@pytest.mark.parametrize("way", ["sync", "async", "dropped"])
def test_a_model_function_that_returns_a_stream_object(traced, way):
    async def drain(stream):
        return [chunk async for chunk in stream]

    stream = turnspan.agent(turnspan.llm(lambda prompt: Chunks(Say("It has shipped today."))))("Where?")
    assert type(stream) is Chunks
    if way == "dropped":
        next(stream), next(stream)
        del stream
    else:
        assert (list(stream) if way == "sync" else asyncio.run(drain(stream))) == list(
            Chunks(Say("It has shipped today."))
        )

    spans = traced.spans()
    text = spans.chats[0].json("gen_ai.output.messages")[0]["parts"][0]["content"]
    assert (text, spans.runs[0]["react.run.outcome"], spans.runs[0].get("react.run.output_tokens")) == (
        ("It has s", "cancelled", None) if way == "dropped" else ("It has shipped today.", "final", 10)
    )


def test_an_iterator_that_cannot_be_followed_is_left_whole(traced, caplog):
    assert list(turnspan.llm(lambda prompt: iter(["a", "b"]))("?")) == ["a", "b"]
    assert ("react.answer" in traced.spans().turns[0], "use `yield from`" in caplog.text) == (False, True)


@pytest.mark.parametrize("guard", [None, turnspan.Guard(max_turns=9)])
def test_a_model_function_over_a_client_makes_one_chat_span(traced, guard):
    client = Model("Hi.", "Hi again.").client()

    @turnspan.llm
    def complete(prompt):
        return (
            client.chat.completions.create(model="gpt-4o", messages=opening(prompt))
            .choices[0]
            .message.content
        )

    turnspan.agent(guard=guard)(lambda: (complete("1"), complete("2")))()
    assert [(c.name, c["gen_ai.usage.input_tokens"]) for c in traced.spans().chats] == [
        ("chat gpt-4o", 100)
    ] * 2


@pytest.mark.parametrize("in_agent", [True, False])
def test_turns_recorded_by_hand(traced, in_agent):
    def loop():
        with turnspan.turn() as turn:
            turn.thought("Refund it.")
            turn.action("refund", {"order": 7})
            turn.approval(True, by="supervisor")
            turn.observation({"refunded": True})
            turn.usage(1000, 100, model="gpt-4o")
            turn.state(before={"paid": True}, after={"paid": False})
        with turnspan.turn():
            turnspan.score("resolved", True)
            turnspan.current_turn().answer("Refunded.")

    (turnspan.agent(loop) if in_agent else loop)()
    spans = traced.spans()
    (run,), first = spans.runs, spans.turns[0]
    expected = {
        "react.turn.outcome": "action",
        "react.thought": "Refund it.",
        "react.action.name": "refund",
        "react.action.input": '{"order": 7}',
        "react.observation.text": '{"refunded": true}',
        "react.approval.decision": "approved",
        "react.approval.by": "supervisor",
        "react.turn.cost_usd": 0.0035,
        "react.state.after": '{"paid": false}',
    }
    assert {name: first.get(name) for name in expected} == expected
    assert (run["react.run.turns"], run["react.answer"], run["react.score.resolved"]) == (
        2,
        "Refunded.",
        True,
    )


def test_an_explicit_turn_holds_every_call_and_still_learns_its_observation(traced):
    client, messages = Model("I should look.", "Action: search[cats]", "Answer: 4").client(), opening()

    @turnspan.agent
    def solve():
        with turnspan.turn():
            ask(client, "Think first.")
            reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        messages.extend([reply, {"role": "user", "content": "Observation: four"}])
        with turnspan.turn():
            client.chat.completions.create(model="gpt-4o", messages=messages)
        with contextlib.suppress(KeyError), turnspan.turn():
            raise KeyError

    solve()
    first, second, third = traced.spans().turns
    assert (len(first.under("chat")), first["react.thought"], first["react.observation.text"]) == (
        2,
        "I should look.",
        "four",
    )
    assert (second["react.answer"], third["react.turn.outcome"], third.failed) == ("4", "error", True)


@pytest.mark.parametrize("shape", ["tuple", "chunks", "own history"])
def test_other_shapes_of_model_function(traced, shape):
    reply = "Action: search[cats]"

    class Bot:
        def __init__(self):
            self.messages = opening()

        def execute(self):
            return reply

    function = {
        "tuple": lambda: turnspan.llm(lambda prompt: (reply, {"tokens": 9}))("Where is order 7?"),
        "chunks": lambda: list(
            turnspan.llm(lambda prompt: ({"message": {"content": c}} for c in reply))("Where is order 7?")
        ),
        "own history": type("Bot", (Bot,), {"execute": turnspan.llm(Bot.execute)})().execute,
    }[shape]
    turnspan.agent(lambda: function() and None)()

    spans = traced.spans()
    assert spans.turns[0]["react.action.input"] == "cats"
    assert "Where is order 7?" in spans.chats[0]["gen_ai.input.messages"]


def test_a_decorator_takes_its_options_beside_a_function_that_exists_already(traced):
    find = turnspan.tool(lookup, name="find", version=2)
    complete = turnspan.llm(lambda prompt: "Action: find[7]", model="mine")
    turnspan.agent(lambda: complete("?") and find("7"), name="clerk")()
    assert traced.spans().shape() == [
        ("invoke_agent clerk", [("turn find", ["chat mine", "execute_tool find"])])
    ]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: turnspan.tool("a", name="b"), "name was given twice: 'a' and 'b'"),
        (lambda: turnspan.agent(name=7), "name must be text, not 7"),
        (lambda: turnspan.llm(model=["a"]), "model must be text"),
    ],
)
def test_a_bad_name_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


def test_an_agent_class_is_warned_of_and_its_constructor_is_no_run(traced, caplog):
    @turnspan.agent
    class Desk:
        limit = 3

        def answer(self):
            return self.limit

    class Branch(Desk):
        pass

    assert (Desk().answer(), Branch().answer(), Desk.limit) == (3, 3, 3)
    assert isinstance(Branch(), Desk) and issubclass(Branch, Desk) and not isinstance(3, Desk)
    assert "such as Desk.answer" in caplog.text
    assert not traced.spans()


def test_a_class_whose_constructor_is_the_call_is_still_traced(traced):
    @turnspan.tool
    @dataclass
    class Ticket:
        order: str

    @turnspan.agent
    class Solve:
        kind = Ticket

        def __init__(self):
            self.ticket = self.kind("7")

    assert isinstance(Solve().ticket, Ticket)
    spans = traced.spans()
    assert [span.name for span in spans.runs + spans.tools] == ["invoke_agent Solve", "execute_tool Ticket"]
