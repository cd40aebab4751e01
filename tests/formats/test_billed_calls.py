"""Calls that are paid for and are no step of a loop."""

import pytest
from support.loops import ask, native_loop
from support.model import Model, Raw
from support.wire import call

import turnspan
from turnspan._model.records import Server
from turnspan._offline.replay import replay
from turnspan._read.formats import format_of_request

SMALL = "text-embedding-3-small"
VECTOR = Raw({"model": SMALL, "data": [{"embedding": [0.123456]}], "usage": {"prompt_tokens": 50_000}})


def embed(client):
    return client.embeddings.create(model=SMALL, input="a private text", encoding_format="float")


def searching(model, *, wrap_tool, wrap_loop=lambda loop: loop):
    client = model.client()

    def lookup(order):
        return str(embed(client).data[0].embedding[0] > 0)

    tool = turnspan.tool(lookup) if wrap_tool else lookup
    return wrap_loop(lambda: native_loop(client, {"lookup": tool}))


def script():
    return Model(call("lookup", order="7"), VECTOR, "Shipped.")


@pytest.mark.parametrize("wrap_tool", [False, True])
@pytest.mark.parametrize("wrap_loop", [turnspan.agent, lambda loop: loop], ids=["agent", "inferred"])
def test_a_tools_embedding_counts_in_its_turn_and_run(traced, wrap_tool, wrap_loop):
    assert searching(script(), wrap_tool=wrap_tool, wrap_loop=wrap_loop)() == "Shipped."

    spans = traced.spans()
    (run,), (first, _), (tool,) = spans.runs, spans.turns, spans.tools
    (span,) = tool.children
    assert (span.name, span["gen_ai.operation.name"]) == (f"embeddings {SMALL}", "embeddings")
    assert span["react.call.cost_usd"] == pytest.approx(0.001)
    assert first["react.turn.input_tokens"] == 50_000 + spans.chats[0]["gen_ai.usage.input_tokens"]
    assert run["react.run.cost_usd"] == pytest.approx(
        0.001 + sum(c["react.call.cost_usd"] for c in spans.chats)
    )
    assert b"private text" not in traced.exported_bytes()
    assert b"123456" not in traced.exported_bytes()
    _, points = traced.receiver.metrics()["gen_ai.client.token.usage"]
    assert {labels["gen_ai.operation.name"] for labels, _ in points} == {"chat", "embeddings"}


def test_it_makes_no_turn_and_a_spent_budget_refuses_it(traced):
    model = Model(VECTOR, VECTOR)

    @turnspan.agent(guard=turnspan.Guard(max_cost_usd=0.0005))
    def index():
        for _ in range(2):
            embed(model.client())

    with pytest.raises(turnspan.Blocked, match="has cost"):
        index()
    spans = traced.spans()
    assert (len(model.requests), spans.turns, spans.runs[0]["react.run.input_tokens"]) == (1, [], 50_000)


def test_another_users_run_does_not_pay(traced):
    client = Model(call("lookup", order="7"), VECTOR).client()
    with turnspan.context(user_id="ann"):
        ask(client, "Where is order 7?")
    with turnspan.context(user_id="bob"):
        embed(client)

    spans = traced.final_spans()
    (embedding,) = [span for span in spans if span.name.startswith("embeddings")]
    (run,) = [span for span in spans if span.name.startswith("invoke_agent")]
    assert embedding.trace_id != run.trace_id
    assert run["react.run.input_tokens"] < embedding["gen_ai.usage.input_tokens"] == 50_000


def test_an_llm_function_keeps_its_own_call(traced):
    client = Model(VECTOR, "Hello.").client()

    @turnspan.llm
    def answer(prompt):
        embed(client)
        return ask(client, prompt)

    turnspan.agent(lambda: answer("Hi"))()
    spans = traced.spans()
    assert [chat.name for chat in spans.chats] == ["chat gpt-4o"]
    assert spans.runs[0]["react.run.input_tokens"] > 50_000


def test_a_picture_and_a_sound_with_no_usage_are_owned_up_to(traced):
    client = Model(Raw({"data": [{"b64_json": "AAAA"}]}), Raw([b"ID3\xff"])).client()

    @turnspan.agent
    def draw():
        client.images.generate(model="dall-e-3", prompt="A cat")
        return client.audio.speech.create(model="tts-1", voice="alloy", input="Miaow").content

    assert draw() == b"ID3\xff"
    (run,) = traced.spans().runs
    assert [child.name for child in run.children] == ["image_generation dall-e-3", "speech_generation tts-1"]
    assert (run["react.run.calls_without_usage"], run["react.run.calls_without_price"]) == (2, 2)


def test_a_legacy_completion_has_its_own_operation(traced):
    Model("Four.").client().post("/completions", cast_to=object, body={"model": "m", "prompt": "2 + 2?"})

    assert [chat.name for chat in traced.spans().chats] == ["text_completion m"]


TITAN = "/model/amazon.titan-embed-text-v2%3A0/invoke"
STATISTICS = {"predictions": [{"embeddings": {"statistics": {"token_count": 3}}}] * 2}


@pytest.mark.parametrize(
    ("url", "body", "reply", "expected"),
    [
        ("/v1beta/models/e:embedContent", {"content": {}}, {"embedding": {}}, ("embeddings", "e", None)),
        (
            "/v1/models/text-embedding-5:predict",
            {"instances": []},
            STATISTICS,
            ("embeddings", "text-embedding-5", 6),
        ),
        (
            "/v2/embed",
            {"model": "e", "texts": []},
            {"meta": {"billed_units": {"input_tokens": 4}}},
            ("embeddings", "e", 4),
        ),
        (
            "/v2/rerank",
            {"model": "r", "documents": []},
            {"meta": {"billed_units": {"search_units": 1}}},
            ("rerank", "r", None),
        ),
        ("/api/embed", {"model": "e", "input": "x"}, {"prompt_eval_count": 5}, ("embeddings", "e", 5)),
        (
            TITAN,
            {"inputText": "x"},
            {"inputTextTokenCount": 2},
            ("embeddings", "amazon.titan-embed-text-v2:0", 2),
        ),
        (
            "/v1/responses/compact",
            {"model": "m", "input": "x"},
            {"usage": {"input_tokens": 9}},
            ("compaction", "m", 9),
        ),
    ],
)
def test_each_providers_shape(url, body, reply, expected):
    found = format_of_request(url, body)
    request = found.read_request(url, body, Server())

    assert (request.operation, request.model, found.read_reply(reply).usage.input) == expected
    assert format_of_request(url, {"title": "no model call"}) is None


def record(program):
    turnspan.instrument(journal=".turnspan", console=False)
    program()
    turnspan.uninstrument()


def test_a_replay_passes_over_one_in_a_wrapped_tool():
    record(searching(script(), wrap_tool=True))
    with replay("last"):
        assert searching(Model(), wrap_tool=True)() == "Shipped."


def test_a_replay_never_sends_one():
    @turnspan.agent
    def solve(model, embeds):
        ask(model.client(), "Hi")
        return embeds and embed(model.client())

    dead = Model()
    record(lambda: solve(Model("Hello."), embeds=False))
    with pytest.raises(AssertionError, match="makes a call for embeddings"), replay("last"):
        solve(dead, embeds=True)
    record(lambda: solve(Model("Hello.", VECTOR), embeds=True))
    with replay("last"):
        assert solve(dead, embeds=True).data[0].embedding == [0.123456]
    assert dead.requests == []


@pytest.mark.parametrize("is_in_run", [True, False])
def test_a_replay_opens_no_realtime_session(is_in_run):
    @turnspan.agent
    def solve(model, talks):
        ask(model.client(), "Hi")
        return talks and model.client().realtime.connect(model="gpt-realtime")

    record(lambda: solve(Model("Hello."), talks=False))
    with pytest.raises((AssertionError, ValueError), match=r"unread_call|/realtime"), replay("last"):
        solve(Model(), talks=True) if is_in_run else Model().client().realtime.connect(model="gpt-realtime")
