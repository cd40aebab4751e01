"""A wire format that is added to the list, and nowhere else, works from end to end.

This one names its model in the URL, and streams lines of JSON.
"""

import json
import os
import re

import pytest
from support import toy_transport
from support.model import Model, http

import turnspan
from turnspan._integrations.clients import TRANSPORTS
from turnspan._model.records import Reply, Request, Usage, text_message
from turnspan._read.formats import FORMATS, format_of_request
from turnspan._read.formats.wire_format import Framing, Paths, WireFormat
from turnspan.testing import replay

PATH = re.compile(r"/parrots/(\w+):talk$")
QUESTION = {"heard": ["Where is order 7?"]}
WHOLE = {"said": "It has shipped.", "words": 3}
LINES = [b'{"said": "It has', b' "}\n{"said": "shipped."}\n', b'{"words": 3}\n']


def read_request(url, body, server):
    return Request(
        "parrot", PATH.search(url)[1], body["heard"], lambda text: text_message("user", text), server
    )


def read_reply(body):
    message = {**text_message("assistant", body["said"]), "finish_reason": "stop"}
    return Reply([message], usage=Usage(output=body.get("words")), wire=body)


class Accumulator:
    def __init__(self):
        self.complete, self.reply = False, {"said": ""}

    def add(self, event):
        self.reply = {**event, "said": self.reply["said"] + event.get("said", "")}
        self.complete = "words" in event
        return self.complete

    def body(self):
        return self.reply


def line_ends(buffer, old_bytes):
    return [found.end() for found in re.compile(b"\n").finditer(buffer, old_bytes)]


PARROT = WireFormat(
    api_names=("parrot",),
    provider="aviary",
    key_variable="PARROT_TOKEN",
    paths=Paths(":talk", after=r"/parrots/\w+"),
    is_request=lambda body: "heard" in body,
    read_request=read_request,
    is_reply=lambda body: "said" in body,
    read_reply=read_reply,
    framing=Framing("application/x-ndjson", line_ends, bytes.strip),
    accumulator=Accumulator,
    is_event=lambda event: "said" in event,
    write_stream=lambda reply, request, is_whole: iter([json.dumps(reply).encode() + b"\n"]),
)


@pytest.fixture(autouse=True)
def listed():
    FORMATS.append(PARROT)
    TRANSPORTS.append(toy_transport)  # the clients cannot stream lines
    yield
    FORMATS.remove(PARROT)
    TRANSPORTS.remove(toy_transport)


class Parrot(Model):
    def answer(self, path, content):
        self.requests.append(content)
        return 200, "application/json", self._replies.popleft()


def through_a_client(model):
    client = model.client(base_url="http://aviary.test")
    return client.post("/parrots/polly:talk", body=QUESTION, cast_to=object)["said"]


def streamed(model):
    client = http.Client(transport=http.MockTransport(model.handle))
    with client.stream("POST", "http://aviary.test/parrots/polly:talk", json=QUESTION) as response:
        return "".join(json.loads(line).get("said", "") for line in response.iter_lines())


WAYS = [(through_a_client, [json.dumps(WHOLE).encode()]), (streamed, LINES)]


@pytest.mark.parametrize(("talk", "chunks"), WAYS)
def test_a_call_is_traced(traced, talk, chunks):
    assert turnspan.agent("solve")(talk)(Parrot(chunks)) == "It has shipped."

    spans = traced.spans()
    [chat], [turn] = spans.chats, spans.turns
    assert chat["gen_ai.request.model"] == "polly"
    assert chat["gen_ai.provider.name"] == "aviary"
    assert chat["gen_ai.usage.output_tokens"] == 3
    assert turn["react.answer"] == "It has shipped."


@pytest.mark.parametrize(("talk", "chunks"), WAYS)
def test_a_call_is_replayed_with_a_key_in_place(talk, chunks):
    solve = turnspan.agent("solve")(talk)
    turnspan.instrument(journal="journal", console=False)
    solve(Parrot(chunks))
    turnspan.uninstrument()

    with replay("last", journal="journal"):
        assert "PARROT_TOKEN" in os.environ
        assert solve(unused := Parrot()) == "It has shipped."
    assert unused.requests == []


def returns_it(prompt):
    return WHOLE


def yields_it(prompt):
    yield from map(json.loads, b"".join(LINES).splitlines())


@pytest.mark.parametrize("function", [returns_it, yields_it])
def test_its_reply_is_known_by_its_shape_from_an_llm_function(traced, function):
    turnspan.agent("solve")(lambda: list(turnspan.llm(function)("Where is order 7?")))()

    spans = traced.spans()
    assert spans.chats[0]["gen_ai.usage.output_tokens"] == 3
    assert spans.turns[0]["react.answer"] == "It has shipped."


@pytest.mark.parametrize(
    ("url", "body", "api"),
    [
        ("/v1/messages?beta=true", {"model": "m", "messages": []}, "messages"),
        ("https://host.test/v1/chat/completions/", {"model": "m", "messages": []}, "chat_completions"),
        ("/responses", {"prompt": {"id": "p"}}, "responses"),
        ("/threads/t1/messages", {"role": "user", "content": "Hello"}, None),
        ("/v1/messages/count_tokens", {"model": "m", "messages": []}, None),
        ("/autocompletions", {"prompt": "ord"}, None),
    ],
)
def test_a_request_is_known_by_its_path_and_its_body_together(url, body, api):
    found = format_of_request(url, body)
    assert (found and found.api_names[0]) == api
