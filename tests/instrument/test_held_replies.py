"""A guard sees a reply's actions before the program does, or else the program does not get the reply."""

import asyncio
import json

import openai
import pytest
from support import provider, wire
from support.loops import ask, native_loop, offer, opening
from support.model import Model
from support.provider import EVENTS, Provider
from support.readers import UNDECODED, WAYS, post
from support.wire import call, sse

import turnspan
from turnspan import Blocked, Guard

PATH = "/v1/chat/completions"
BODY = {"model": "gpt-4o", "messages": opening(), "tools": offer("lookup"), "stream": True}
READS = {**WAYS, **{f"{name} undecoded": way for name, way in UNDECODED.items()}}


@pytest.fixture
def server():
    with Provider() as server:
        yield server


@pytest.mark.parametrize("way", READS.values(), ids=READS)
@pytest.mark.parametrize("stream", [False, True])
def test_every_way_of_reading_is_held_back(traced, server, way, stream):
    body, seen = {**BODY, "stream": stream}, []
    plain = post(way, server.url + PATH, body)

    turnspan.instrument(guard=Guard(allow=["lookup"]))
    assert post(way, server.url + PATH, body) == plain

    turnspan.instrument(guard=Guard(allow=["refund"]))
    with pytest.raises(Blocked, match="lookup"):
        way(server.url + PATH, body, seen.append)
    assert b"lookup" not in b"".join(seen)


@pytest.mark.parametrize("way", [WAYS["httpx2 chunks"], WAYS["aiohttp lines"]])
@pytest.mark.parametrize("ending", [[b"\n"], [b"\n", *sse([{"error": {"message": "Overloaded."}}])]])
def test_neither_a_split_frame_nor_an_error_lets_an_action_out(traced, server, way, ending):
    turnspan.instrument(guard=Guard(allow=["refund"]))
    frame, seen = provider.mistral_call()[1][0], []
    server.replies.append((200, EVENTS, [frame[:-1], *ending]))
    with pytest.raises(Blocked, match="lookup"):
        way(server.url + PATH, BODY, seen.append)
    assert not seen


def test_a_stream_that_is_read_after_its_run_is_still_checked(traced):
    @turnspan.agent(guard=Guard(allow=["lookup"]))
    def start(client):
        streams.append(ask(client, "?", tools=offer("refund"), stream=True))

    streams = []
    start(Model(call("refund", order=7)).client())
    with pytest.raises(Blocked, match="refund"):
        assert not any(chunk.choices[0].delta.tool_calls for chunk in streams[0])


class Pieces:
    def __init__(self, pieces):
        self.pieces = iter(pieces)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.pieces)


class AsyncPieces(Pieces):
    def __aiter__(self):
        return self

    async def __anext__(self):
        for piece in self.pieces:
            return piece
        raise StopAsyncIteration


def generator(pieces):
    yield from pieces


async def async_generator(pieces):
    for piece in pieces:
        yield piece


@pytest.mark.parametrize("kind", [generator, async_generator, Pieces, AsyncPieces])
@pytest.mark.parametrize("allowed", ["lookup", "refund"])
@pytest.mark.parametrize("is_native", [False, True])
def test_the_stream_of_an_llm_function_is_held_back(traced, kind, allowed, is_native):
    chunks = [json.loads(frame[5:]) for frame in wire.chat_stream(call("lookup", order=7), BODY, 1)[:-1]]
    pieces, seen = chunks if is_native else ["Thought: I look.\n", "Action: lookup[7]"], []
    model = turnspan.llm(lambda prompt: kind(pieces))

    @turnspan.agent(guard=Guard(allow=[allowed]))
    async def solve():
        stream = model("?" if is_native else "Use Thought and Action. Actions: lookup[order], Finish[answer]")
        if not hasattr(stream, "__aiter__"):
            return seen.extend(stream)
        async for piece in stream:
            seen.append(piece)

    if allowed == "lookup":
        asyncio.run(solve())
        assert seen == pieces
    else:
        with pytest.raises(Blocked, match="lookup"):
            asyncio.run(solve())
        assert seen == (pieces[:1] if is_native else [])


def broken(*_, **__):
    raise RuntimeError("injected")


REQUEST_FAULTS = [
    "_wrap.requests.exchanges.format_of_request",
    "_runs.dispatch.claim_budgets",
    "_runs.dispatch.begin_call",
]
REPLY_FAULTS = [
    "_read.formats.openai_chat.openai_usage",
    "_runs.model_call.read_message",
    "_turns.transitions.on_reply",
]
STREAM_FAULTS = [
    "_wrap.requests.response_body.ResponseBody.take",
    "_wrap.requests.response_body.ResponseBody.add",
]
FAULTS = [(fault, stream) for fault in REQUEST_FAULTS + REPLY_FAULTS for stream in (False, True)]
FAULTS += [(fault, True) for fault in STREAM_FAULTS]


@pytest.mark.parametrize(("fault", "stream"), FAULTS)
@pytest.mark.parametrize("guard", [None, Guard(allow=["lookup"]), Guard(max_tokens=500)])
def test_a_fault_in_reading_refuses_only_under_a_guard(traced, swallowed, monkeypatch, fault, stream, guard):
    turnspan.instrument(guard=guard, stream_usage=False)
    monkeypatch.setattr(f"turnspan.{fault}", broken)
    model = Model(call("refund", order=7))

    def read():
        return list(ask(model.client(), "?", tools=offer("refund"), stream=stream))

    if guard is None:
        assert "refund" in str(read())
    else:
        with pytest.raises(Blocked, match="could not be read"):
            read()
        assert len(model.requests) == (fault not in REQUEST_FAULTS)
    assert swallowed
    swallowed.clear()


@pytest.mark.parametrize("fault", ["_wrap.llm_calls.request_of", "_wrap.llm_calls._reply"])
def test_a_fault_in_reading_an_llm_function_refuses(traced, swallowed, monkeypatch, fault):
    monkeypatch.setattr(f"turnspan.{fault}", broken)
    model = turnspan.llm(lambda prompt: "Action: refund[7]")

    assert turnspan.agent(lambda: model("?"))() == "Action: refund[7]"
    with pytest.raises(Blocked, match="could not be read"):
        turnspan.agent(guard=Guard(allow=["lookup"]))(lambda: model("?"))()
    swallowed.clear()


def test_a_parser_that_fails_lets_no_action_past_a_guard(traced, swallowed):
    turnspan.instrument(guard=Guard(allow=["lookup"]), parser=broken)
    with pytest.raises(Blocked, match="could not be read"):
        ask(Model("DO refund 7").client(), "?")
    swallowed.clear()


def test_a_reply_that_is_too_large_to_read_is_refused(traced, server, monkeypatch):
    turnspan.instrument(guard=Guard(allow=["refund"]))
    monkeypatch.setattr("turnspan._wrap.requests.response_body.MOST_BYTES", 10)
    with pytest.raises(Blocked, match="could not be read"):
        post(WAYS["requests"], server.url + PATH, {**BODY, "stream": False})


def test_a_client_that_was_patched_on_its_instance_is_traced_and_guarded(request):
    client = Model(call("lookup", order="7"), "Done.", call("refund", order=7)).client()
    client.request = client.request  # bound to the method as it was before `instrument`
    traced = request.getfixturevalue("traced")
    turnspan.instrument(guard=Guard(allow=["lookup"]))

    assert native_loop(client) == "Done."
    assert len(traced.spans().turns) == 2
    # The refusal comes from the HTTP library here, and openai 1 wraps all of that library's exceptions.
    is_wrapped = openai.__version__.startswith("1.")
    with pytest.raises(openai.APIConnectionError if is_wrapped else Blocked) as raised:
        native_loop(client, {"refund": broken})
    refusal = raised.value.__cause__ if is_wrapped else raised.value
    assert isinstance(refusal, Blocked) and "refund" in refusal.reason
