"""A model call's response can be copied, recorded and mocked as it can untraced."""

import copy
import pickle
from pathlib import Path

import httpx
import httpx2
import pytest
import requests
import responses
import vcr
from support.loops import ask, opening
from support.model import Model
from support.provider import Provider
from support.readers import WAYS, post

PATH = "/v1/chat/completions"
BODY = {"model": "gpt-4o", "messages": opening(), "stream": True}
COPIES = [copy.copy, copy.deepcopy, lambda response: pickle.loads(pickle.dumps(response))]


@pytest.fixture
def server():
    with Provider() as server:
        yield server


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_streamed_httpx_response_is_copied(traced, server, library, duplicate):
    with library.stream("POST", server.url + PATH, json=BODY, verify=False) as response:
        assert duplicate(response).status_code == 200
        content = response.read()
    assert b"".join(duplicate(response).iter_bytes()) == content
    assert traced.final_spans().chats[0]["gen_ai.usage.input_tokens"] == 100


@pytest.mark.parametrize("duplicate", COPIES)
def test_the_responses_of_requests_and_openai_are_copied(traced, server, duplicate):
    assert b"lookup" in duplicate(requests.post(server.url + PATH, json=BODY, stream=True)).content
    assert duplicate(ask(Model("Hello.").client(), "?", stream=True).response).status_code == 200


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("stream", [False, True])
def test_vcrpy_records_and_plays_the_same(server, request, way, stream):
    def through(cassette):
        with vcr.use_cassette(cassette, before_record_response=lambda said: {**said, "headers": kept(said)}):
            return post(way, server.url + PATH, {**BODY, "stream": stream})

    def kept(said):
        return {name: value for name, value in said["headers"].items() if name.lower() != "date"}

    plain = through("plain.yaml")
    traced = request.getfixturevalue("traced")
    assert through("traced.yaml") == through("traced.yaml") == plain

    assert Path("traced.yaml").read_text() == Path("plain.yaml").read_text()
    assert len(server.requests) == 2
    assert [chat["gen_ai.usage.input_tokens"] for chat in traced.final_spans().chats] == [100, 100]


def test_responses_answers_a_model_call(traced):
    with responses.RequestsMock() as mock:
        mock.post(f"https://model.test{PATH}", json={"choices": []})
        assert requests.post(f"https://model.test{PATH}", json=BODY).json() == {"choices": []}
