"""A transport that is added to the list, and nowhere else, works from end to end."""

import pytest
from support import toy_transport
from support.loops import ask, native_loop, opening
from support.model import Model, http
from support.wire import call

import turnspan
from turnspan._integrations import clients
from turnspan.testing import replay

URL = "https://api.groq.com/openai/v1/chat/completions"


@pytest.fixture(autouse=True)
def listed():
    clients.TRANSPORTS.append(toy_transport)
    yield
    clients.TRANSPORTS.remove(toy_transport)


def post(model, url=URL):
    return toy_transport.Courier(model).send(url, {"model": "llama", "messages": opening()}).decode()


def test_a_request_that_only_it_sees_is_traced(traced):
    turnspan.agent("solve")(post)(Model("It has shipped."))

    spans = traced.spans()
    assert spans.shape() == [("invoke_agent solve", [(spans.turns[0].name, ["chat llama"])])]
    assert spans.chats[0]["gen_ai.provider.name"] == "groq"
    assert spans.turns[0]["react.answer"] == "It has shipped."


def test_a_request_that_two_transports_see_is_traced_once(traced):
    native_loop(Model(call("lookup", order="7"), "It has shipped.").client())

    turnspan.uninstrument()
    assert len(traced.receiver.spans().chats) == 2


def test_a_server_in_the_process_may_call_a_model_of_its_own(traced):
    upstream = Model("It has shipped.").client()
    gateway = Model(decide=lambda _: ask(upstream, "Look.").choices[0].message.content)
    turnspan.agent("solve")(ask)(gateway.client(), "Where is order 7?")

    assert len(traced.spans().chats) == 2


def test_its_failure_is_recorded_and_raised(traced):
    with pytest.raises(http.ConnectError):
        turnspan.agent("solve")(post)(Model(http.ConnectError("down")))

    [chat] = traced.spans().chats
    assert chat.failed


def test_its_requests_are_replayed():
    solve = turnspan.agent("solve")(post)
    turnspan.instrument(journal="journal", console=False)
    recorded = solve(Model("It has shipped."))
    turnspan.uninstrument()

    with replay("last", journal="journal"):
        assert solve(unused := Model()) == recorded
    assert unused.requests == []


def test_it_is_removed_with_the_other_patches():
    send = toy_transport.Courier.send
    turnspan.instrument(journal=False, console=False)
    assert toy_transport.Courier.send is not send
    turnspan.uninstrument()
    assert toy_transport.Courier.send is send
