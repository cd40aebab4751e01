"""Model calls that are sent by bare HTTP, through each library and each way of reading a response."""

import contextlib
import gzip
import threading

import httpx
import pytest
import requests
import urllib3
from support import provider
from support.provider import ANSWER, EVENTS, JSON, RESULT, Provider
from support.readers import CHUNKED, UNDECODED, WAYS, post, requests_chunks

import turnspan
from turnspan.testing import replay

PATH = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "Where is order 7?"}


every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def server():
    with Provider() as server:
        yield server


def ask(way, server, *more, stream=False):
    return post(way, server.url + PATH, {"model": "gpt-4o", "messages": [QUESTION, *more], "stream": stream})


def loop(way, server, stream=False):
    function = {"name": "lookup", "arguments": '{"order": "7"}'}
    said = {"role": "assistant", "tool_calls": [{"id": "call_1_0", "type": "function", "function": function}]}
    first = ask(way, server, stream=stream)
    result = {"role": "tool", "tool_call_id": "call_1_0", "content": lookup(order="7")}
    return first, ask(way, server, said, result, stream=stream)


def lookup(order):
    return RESULT


def assert_one_run(spans, calls=2):
    (run,) = spans.runs
    assert (run["react.answer"], run["react.run.input_tokens"], len(spans.chats)) == (ANSWER, 200, calls)
    assert [turn.get("react.observation.text") for turn in spans.turns] == [RESULT, None]


@every_way
@streamed_or_not
@pytest.mark.parametrize("compresses", [False, True])
def test_a_loop_is_one_run_and_is_not_changed(server, request, way, stream, compresses):
    server.compresses = compresses
    plain = loop(way, server, stream)
    traced = request.getfixturevalue("traced")

    assert loop(way, server, stream) == plain
    assert server.requests[2:] == server.requests[:2]
    assert_one_run(traced.spans())


@pytest.mark.parametrize("way", UNDECODED.values(), ids=UNDECODED)
@streamed_or_not
def test_a_program_may_decompress_by_itself(traced, server, way, stream):
    server.compresses = True
    assert b"lookup" in gzip.decompress(loop(way, server, stream)[0])
    assert_one_run(traced.spans())


@pytest.mark.parametrize("way", CHUNKED.values(), ids=CHUNKED)
def test_each_chunk_reaches_the_program_before_the_next_is_sent(traced, server, way):
    whole = b"".join(provider.answer(PATH, {"model": "m", "messages": [RESULT], "stream": True})[1])
    sent, seen = [whole[at : at + 100] for at in range(0, len(whole), 100)], []
    server.gate = threading.Semaphore(0)
    server.replies.append((200, EVENTS, sent))

    way(
        server.url + PATH,
        {"messages": [QUESTION], "stream": True},
        lambda c: (seen.append(c), server.gate.release()),
    )
    assert seen == sent
    assert traced.spans().runs[0]["react.answer"] == ANSWER


@every_way
def test_a_retry_stays_in_its_turn(traced, server, way):
    server.replies.append((429, JSON, {"error": {"message": "Slow down."}}))

    @turnspan.agent
    def solve():
        assert b"Slow down." in ask(way, server)
        loop(way, server)

    solve()
    assert_one_run(spans := traced.spans(), calls=3)
    assert [chat.get("error.type") for chat in spans.chats] == ["429", None, None]


def test_an_error_that_is_never_read_does_not_split_the_run(traced, server):
    server.replies.append((503, JSON, {}))
    unread = requests.post(server.url + PATH, json={"model": "gpt-4o", "messages": [QUESTION]}, stream=True)
    loop(WAYS["requests"], server)

    assert unread.status_code == 503
    assert_one_run(traced.spans(), calls=3)


def test_the_retries_of_urllib3_are_one_call(traced, server):
    server.replies.append((503, JSON, {}))
    retries = urllib3.Retry(status_forcelist=[503], allowed_methods=None)
    loop(lambda url, body, see: see(urllib3.request("POST", url, json=body, retries=retries).data), server)

    assert len(server.requests) == 3
    assert_one_run(traced.spans())


@every_way
def test_a_stream_that_breaks_off_raises_as_it_would_have(server, request, way):
    def failure():
        server.replies.append((200, EVENTS, [b'data: {"choices": [{"delta": {"content": "It"}}]}\n\n', None]))
        with pytest.raises(Exception) as raised:
            ask(way, server, stream=True)
        return raised.type

    plain = failure()
    traced = request.getfixturevalue("traced")
    assert failure() is plain
    assert [chat.failed for chat in traced.spans().chats] == [True]


@every_way
def test_other_requests_are_left_alone(traced, server, way):
    server.replies.extend([(200, JSON, b"{}")] * 3)
    post(way, f"{server.url}/orders", {"model": "m", "messages": [QUESTION]})
    post(way, f"{server.url}/api/chat", {"text": "Hello", "room": 3})
    post(way, f"{server.url}/v1/messages", {"messages": ["one", "two"], "topic": "news"})
    assert not traced.spans()


@every_way
def test_a_guard_stops_the_request(traced, server, way):
    traced_loop = turnspan.agent(guard=turnspan.Guard(max_turns=1))(loop)
    with pytest.raises(turnspan.Blocked):
        traced_loop(way, server)
    assert len(server.requests) == 1


@every_way
@streamed_or_not
def test_a_guard_refuses_the_answer(traced, server, way, stream):
    turnspan.instrument(guard=turnspan.Guard(check_answer=lambda answer: False))
    with pytest.raises(turnspan.Blocked):
        ask(way, server, {"role": "user", "content": RESULT}, stream=stream)


@every_way
@streamed_or_not
def test_a_run_is_replayed_with_its_failures(server, way, stream, monkeypatch):
    monkeypatch.setitem(globals(), "lookup", turnspan.tool(lookup))
    server.replies.extend([(429, JSON, {"error": "Slow down."}), (200, EVENTS, [b"data: {", None])])

    @turnspan.agent
    def solve():
        error, broken = ask(way, server), None
        with contextlib.suppress(Exception):
            broken = ask(way, server, stream=True)
        return error, broken, b"n its " in loop(way, server, stream)[1] or stream

    turnspan.instrument(journal="journal", console=False)
    recorded = solve()
    turnspan.uninstrument()
    with replay("last", journal="journal"):
        assert solve() == recorded == (b'{"error": "Slow down."}', None, True)
    assert len(server.requests) == 4


def test_a_client_whose_transport_sends_its_request_elsewhere_is_traced_once(traced, server):
    def forward(request):
        return httpx.Response(200, content=requests.post(server.url + PATH, data=request.content).content)

    client = httpx.Client(transport=httpx.MockTransport(forward))
    loop(lambda _, body, see: see(client.post(f"https://model.test{PATH}", json=body).content), server)
    assert_one_run(traced.spans())


@pytest.mark.parametrize("kind", [JSON, "text/plain"])
@pytest.mark.parametrize("way", [WAYS["httpx"], requests_chunks])
def test_a_stream_under_the_wrong_label_is_read(traced, server, way, kind):
    server.replies.append(
        (200, kind, provider.answer(PATH, {"model": "m", "messages": [RESULT], "stream": True})[1])
    )
    ask(way, server, stream=True)
    assert traced.spans().runs[0]["react.answer"] == ANSWER
