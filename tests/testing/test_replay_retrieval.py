"""Replaying a run whose loop embeds a question, or reranks documents."""

import asyncio
import base64
import json
import struct
from pathlib import Path

import pytest
from support import programs
from support.loops import ask
from support.model import Model, Raw, http

import turnspan
from turnspan._model import vectors
from turnspan.testing import replay

SMALL = "text-embedding-3-small"
VECTOR = [0.123456, -0.5, 0.0]


def decide(request):
    if "messages" in request:
        return "Thirty days."
    if "documents" in request:
        return Raw({"results": [{"index": 1, "relevance_score": 0.9}]})
    vector = VECTOR * (request.get("dimensions", 3) // 3)
    if request.get("encoding_format") == "base64":
        vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return Raw({"model": SMALL, "data": [{"index": 0, "embedding": vector}], "usage": {"prompt_tokens": 8}})


def by_client(model, text, **options):
    return model.client().embeddings.create(model=SMALL, input=text, **options).data[0].embedding


def by_async_client(model, text):
    return asyncio.run(model.async_client().embeddings.create(model=SMALL, input=text)).data[0].embedding


def by_http(model, path, **body):
    client = http.Client(transport=http.MockTransport(model.handle))
    return client.post(f"http://127.0.0.1/v1/{path}", json={"model": SMALL, **body}).json()


WAYS = {
    "default": by_client,
    "float": lambda model, text: by_client(model, text, encoding_format="float"),
    "base64": lambda model, text: by_client(model, text, encoding_format="base64"),
    "tokens": lambda model, text: by_client(model, [list(text.encode())]),
    "async": by_async_client,
    "http": lambda model, text: by_http(model, "embeddings", input=text),
    "rerank": lambda model, text: by_http(model, "rerank", query=text, documents=["a", "b"]),
}


@turnspan.agent
def solve(model, retrieve=by_client, text="returns", prompt="Use"):
    first = retrieve(model, text)
    ask(model.client(), f"{prompt} {first}")
    return first, retrieve(model, "refunds"), ask(model.client(), "And now?")


def recorded(program, *args, content="all", **options):
    turnspan.instrument(journal=".turnspan", console=False, content=content)
    try:
        return program(Model(decide=decide), *args, **options)
    finally:
        turnspan.uninstrument()


def journal_text():
    return "".join(path.read_text() for path in Path(".turnspan").rglob("*.jsonl"))


def embedded(model):
    return [request["input"] for request in model.requests if "input" in request]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_the_program_gets_the_very_vectors_that_were_recorded(way, live):
    before, dead = recorded(solve, WAYS[way]), Model()
    with replay("last", live=live):
        assert solve(dead, WAYS[way])[:2] == before[:2]
    assert dead.requests == []


@pytest.mark.parametrize("way", ["default", "tokens"])
def test_another_input_is_a_difference(way):
    recorded(solve, WAYS[way])
    with pytest.raises(AssertionError, match="input for embeddings"), replay("last"):
        solve(Model(), WAYS[way], "delivery")


def test_a_live_replay_sends_only_the_input_that_is_not_recorded():
    recorded(solve)
    model = Model(decide=decide)
    with replay("last", live=True):
        solve(model, text="delivery", prompt="Read")
    assert embedded(model) == ["delivery"]


@pytest.mark.parametrize(
    "retrieve",
    [
        lambda model, text: by_client(model, text * 3000),
        lambda model, text: by_client(model, text, dimensions=60_000)[:3],
        lambda model, text: by_client(model, f"{text} password=hunter2-Xy9"),
    ],
    ids=["long input", "large reply", "secret"],
)
def test_what_is_too_large_or_secret_is_not_kept_and_only_a_live_replay_sends_it(retrieve):
    recorded(solve, retrieve)
    assert "$float" not in journal_text()
    assert "hunter2" not in journal_text()
    model = Model(decide=decide)
    with pytest.raises(ValueError, match="only its usage recorded"), replay("last"):
        solve(model, retrieve)
    with replay("last", live=True):
        solve(model, retrieve)
    assert len(embedded(model)) == len(model.requests) == 2


def test_a_live_replay_sends_one_that_comes_before_the_run():
    def program(model):
        return ask(model.client(), f"Use {by_client(model, 'returns')}")

    recorded(program)
    model = Model(decide=decide)
    with replay("last", live=True):
        program(model)
    assert [request.get("input") for request in model.requests] == ["returns"]


def test_nothing_is_kept_of_a_tools_embedding_or_without_content():
    search = turnspan.tool(lambda text: len(by_client(Model(decide=decide), text)), name="search")
    recorded(solve, lambda _, text: search(text))
    recorded(solve, content="none")
    assert f"embeddings {SMALL}" in journal_text()
    assert "$float" not in journal_text()


@pytest.mark.parametrize("numbers", [[0.5, 0, -2.0], [0.1, 1e300], [1, -128], [2**80 + 1, 0.5], []])
def test_packing_loses_nothing(numbers):
    reply = {"data": [{"embedding": numbers}], "texts": ["a"]}
    assert vectors.unpacked(json.loads(json.dumps(vectors.packed(reply)))) == reply


def test_retest_lets_the_program_build_its_index_and_gives_it_the_recorded_query():
    source = """
        import os, openai, turnspan
        client = openai.OpenAI()
        embed = lambda text: client.embeddings.create(model="m", input=text).data[0].embedding
        index = embed("the handbook")

        @turnspan.agent
        def solve(question):
            system = {"role": "system", "content": f"{os.environ['PROMPT']} {embed(question) == index}"}
            messages = [system, {"role": "user", "content": question}]
            reply = client.chat.completions.create(model="gpt-4o", messages=messages)
            return reply.choices[0].message.content

        if __name__ == "__main__":
            solve("returns?")
    """
    with Model(decide=decide) as model:
        environment = {**model.environment, "PROMPT": "Help."}
        assert programs.turnspan("run", programs.write("agent.py", source), env=environment).returncode == 0
        model.requests.clear()
        done = programs.turnspan(
            "retest", "agent:solve", "--json", env={**environment, "PROMPT": "Be brief."}
        )

    assert [each["verdict"] for each in json.loads(done.stdout)] == ["same"], done.stderr
    assert embedded(model) == ["the handbook"]
    assert model.requests[-1]["messages"][0]["content"] == "Be brief. True"
