"""The Responses API over the openai client's WebSocket, against a server on loopback."""

import asyncio
import json
import threading

import openai
import pytest
from websockets.sync.server import serve

import turnspan

TOOLS = [{"type": "function", "name": "lookup", "parameters": {"type": "object"}}]
LOOKUP = {"type": "function_call", "call_id": "c1", "name": "lookup", "arguments": "{}"}
SHIPPED = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Shipped."}]}
FIRST = {"model": "gpt-4o", "tools": TOOLS, "input": "Where is order 7?"}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "shipped"}
SECOND = {**FIRST, "input": [RESULT], "previous_response_id": "resp_1"}


def talk(connection):
    for number, message in enumerate(connection, 1):
        asked = json.loads(message)
        item = LOOKUP if asked["input"] == FIRST["input"] else SHIPPED
        begun = {"id": f"resp_{number}", "model": "gpt-4o", "status": "in_progress", "output": []}
        usage = {"input_tokens": 100, "output_tokens": 10}
        whole = {**begun, "status": "completed", "output": [item], "usage": usage}
        for event in (
            {"type": "response.created", "response": begun},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ):
            connection.send(json.dumps({**event, "stream_id": asked.get("stream_id")}))


@pytest.fixture
def options():
    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"api_key": "unused", "base_url": f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1"}


def solve(options, seen):
    with openai.OpenAI(**options).responses.connect() as socket:
        for request in (FIRST, SECOND):
            socket.response.create(**request)
            for _ in range(3):
                seen.append(socket.recv().type)


def solve_async(options, seen):
    async def loop():
        async with openai.AsyncOpenAI(**options).responses.connect() as socket:
            for request in (FIRST, SECOND):
                await socket.send({"type": "response.create", "stream_id": "main", **request})
                for _ in range(3):
                    seen.append((await socket.recv()).type)

    asyncio.run(loop())


each_client = pytest.mark.parametrize("loop", [solve, solve_async])


@each_client
@pytest.mark.parametrize("guard", [None, turnspan.Guard(allow=["lookup"])], ids=["inferred", "guarded"])
def test_each_response_is_a_turn(traced, options, loop, guard):
    seen = []
    (turnspan.agent(guard=guard)(loop) if guard else loop)(options, seen)

    assert seen == ["response.created", "response.output_item.done", "response.completed"] * 2
    spans = traced.final_spans()
    (run,) = spans.runs
    assert (run["react.run.turns"], run["react.run.input_tokens"], run["react.answer"]) == (
        2,
        200,
        "Shipped.",
    )
    assert run["react.run.cost_usd"] == pytest.approx(0.0007)
    assert spans.turns[0]["react.observation.text"] == "shipped"


@each_client
@pytest.mark.parametrize(("rule", "messages"), [({"allow": ["other"]}, 1), ({"max_turns": 1}, 3)])
def test_a_guard_stops_the_loop(traced, options, loop, rule, messages):
    seen = []
    with pytest.raises(turnspan.Blocked):
        turnspan.agent(guard=turnspan.Guard(**rule))(loop)(options, seen)
    assert len(seen) == messages


def test_a_steered_responses_successor_is_counted(traced, options):
    with openai.OpenAI(**options).responses.connect() as socket:
        socket.response.create(**{**FIRST, "input": "Hello"})
        socket.send({"type": "response.steer", "previous_response_id": "resp_1", "input": "Be brief."})
        for _ in range(6):
            socket.recv()
    assert [chat["gen_ai.usage.input_tokens"] for chat in traced.final_spans().chats] == [100, 100]
