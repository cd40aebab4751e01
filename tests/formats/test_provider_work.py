"""What a provider does on its own side: tools, stored prompts, sub-agents and background responses."""

import asyncio
import json

import anthropic
import pytest
from support.model import Model, Raw

import turnspan
from turnspan._offline.cli import main
from turnspan._offline.replay import replay

REFUND = {
    "type": "mcp_call",
    "id": "m1",
    "server_label": "shop",
    "name": "refund",
    "arguments": '{"order": 7}',
}
ASKED = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": "{}"}


def said(text, **more):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
        **more,
    }


def response(*output, status="completed"):
    usage = {"input_tokens": 100, "output_tokens": 10} if status == "completed" else None
    return {"id": "resp_1", "model": "gpt-4o", "status": status, "output": list(output), "usage": usage}


def ask(*output, **options):
    client = Model(Raw(response(*output))).client()
    return client.responses.create(model="gpt-4o", input="Sort out order 7.", **options).output_text


def events(*sent):
    return Raw([f"data: {json.dumps(event)}\n\n".encode() for event in sent])


class PolledModel(Model):
    def answer(self, path, content):
        return super().answer(path, content or b"{}")


@pytest.mark.parametrize("result", [{"output": "paid"}, {"error": "no such order"}])
def test_a_hosted_tool_has_a_span_and_is_no_action(traced, result):
    ask({**REFUND, **result}, said("Done."))

    spans = traced.final_spans()
    (turn,), (tool,) = spans.turns, spans.tools
    assert (tool.name, tool["gen_ai.tool.type"], tool.start) == ("execute_tool refund", "extension", tool.end)
    assert tool["gen_ai.tool.call.arguments"] == '{"order": 7}'
    assert [tool["gen_ai.tool.call.result"]] == list(result.values())
    assert (turn["react.turn.outcome"], turn.get("react.action.name")) == ("final", None)
    assert turn.get("react.flag.tool_error", False) == ("error" in result)


def test_a_result_after_a_pause_joins_its_call(traced):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "Oslo"}}
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    result = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": error}
    client = Model(
        Raw({"role": "assistant", "content": [search], "stop_reason": "pause_turn"}),
        Raw(
            {
                "role": "assistant",
                "content": [result, {"type": "text", "text": "No."}],
                "stop_reason": "end_turn",
            }
        ),
    ).client(anthropic.Anthropic)
    messages = [{"role": "user", "content": "Rain in Oslo?"}]
    for sent in (messages, [*messages, {"role": "assistant", "content": [search]}]):
        client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=sent)

    (tool,) = traced.final_spans().tools
    assert (tool["gen_ai.tool.name"], tool["error.type"]) == ("web_search", "tool_error")


@pytest.mark.parametrize(("approval", "escaped"), [(None, ["allow"]), ("a1", [])])
def test_a_guard_says_that_it_could_not_stop_a_hosted_tool(traced, approval, escaped):
    guarded = turnspan.agent(guard=turnspan.Guard(allow=["lookup"]))(ask)
    assert guarded({**REFUND, "approval_request_id": approval}, said("Done.")) == "Done."
    assert list(traced.spans().runs[0].get("react.guard.unmeasured", [])) == escaped


def test_a_hosted_tool_is_shown_and_does_not_hinder_a_replay(tmp_path, capsys):
    turnspan.instrument(journal=tmp_path)

    @turnspan.agent
    def solve():
        return ask({**REFUND, "output": "paid"}, said("Done."))

    solve()
    turnspan.uninstrument()
    main(["show", "last", "--journal", str(tmp_path)])
    assert 'provider ran refund {"order": 7}' in capsys.readouterr().out
    main(["search", "refund", "--journal", str(tmp_path)])
    assert "refund" in capsys.readouterr().out
    main(["report", "last", "--journal", str(tmp_path), "-o", str(tmp_path / "report.html")])
    assert "run by the provider" in (tmp_path / "report.html").read_text()
    with replay("last", journal=tmp_path):
        assert solve() == "Done."


@pytest.mark.parametrize("content", ["all", "none"])
def test_a_stored_prompt_is_hashed_by_its_id_and_version(traced, content):
    turnspan.instrument(content=content)
    for version, name in (("1", "Ann"), ("1", "Robert"), ("2", "Ann")):
        ask(said("Hi."), prompt={"id": "pmpt_1", "version": version, "variables": {"name": name}})

    turns = traced.final_spans().turns
    first, same, other = (turn["react.prompt.hash"] for turn in turns)
    assert first == same != other
    assert turns[0]["react.prompt.source"] == "stored"


def test_a_sub_agents_message_is_not_the_answer(traced):
    ask(said("Notes.", agent={"agent_name": "/root/clerk"}), said("Done.", agent={"agent_name": "/root"}))
    assert traced.final_spans().runs[0]["react.answer"] == "Done."


def queue(client, **options):
    return client.responses.create(model="gpt-4o", input="Write it.", background=True, **options)


def polled(*output):
    whole = Raw(response(*output))
    return PolledModel(Raw(response(status="queued")), Raw(response(status="in_progress")), whole, whole)


def assert_one_counted_answer(spans):
    (run,), (_,) = spans.runs, spans.chats
    assert (run["react.answer"], run["react.run.turns"], run["react.run.input_tokens"]) == ("Here.", 1, 100)


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_polled_response_counts_once(traced, is_raw):
    client = polled(said("Here.")).client()
    queued = queue(client)
    for _ in range(3):
        (client.responses.with_raw_response if is_raw else client.responses).retrieve(queued.id)
    assert_one_counted_answer(traced.final_spans())


def test_an_async_poll_counts_once(traced):
    @turnspan.agent
    async def write(client):
        queued = await queue(client)
        for _ in range(3):
            await client.responses.retrieve(response_id=queued.id)

    asyncio.run(write(polled(said("Here.")).async_client()))
    assert_one_counted_answer(traced.final_spans())


def test_a_stream_that_is_left_and_resumed_is_one_call(traced):
    client = PolledModel(
        events({"type": "response.created", "response": response(status="queued")}),
        events({"type": "response.completed", "response": response(said("Here."))}),
    ).client()
    for _ in queue(client, stream=True):
        break
    list(client.responses.retrieve("resp_1", stream=True, starting_after=0))
    assert_one_counted_answer(traced.final_spans())


def test_a_response_that_is_never_fetched_is_a_call_without_usage(traced):
    turnspan.agent(guard=turnspan.Guard(max_tokens=1000))(queue)(polled().client())
    (run,) = traced.final_spans().runs
    assert list(run["react.guard.unmeasured"]) == ["max_tokens"]
    assert (run["react.run.calls_without_usage"], run.get("react.answer")) == (1, None)
    assert run["react.run.outcome"] != "final"


def test_a_guard_checks_a_polled_reply_even_after_its_run(traced):
    client = polled(ASKED).client()
    reply_id = turnspan.agent("queue", guard=turnspan.Guard(allow=["lookup"]))(lambda: queue(client).id)()
    client.responses.retrieve(reply_id)
    for _ in range(2):
        with pytest.raises(turnspan.Blocked, match="refund"):
            client.responses.retrieve(reply_id)


def test_a_replay_gives_a_background_response_at_once(tmp_path):
    @turnspan.agent
    def write(client):
        reply = queue(client)
        while reply.status != "completed":
            reply = client.responses.retrieve(reply.id)
        return reply.output_text

    turnspan.instrument(journal=tmp_path)
    write(polled(said("Here.")).client())
    turnspan.uninstrument()
    with replay("last", journal=tmp_path):
        assert write(Model().client()) == "Here."
