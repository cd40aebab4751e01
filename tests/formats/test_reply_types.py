"""Replies that the clients' types allow, and that compatible servers send."""

import base64
import json

import pytest
from support.loops import LOOKUP, ask, native_loop
from support.model import Model, Raw
from support.wire import sse

import turnspan
from turnspan._read.formats import anthropic_messages, openai_chat, wire

FILE = base64.b64encode(b"%PDF" + bytes(range(256))).decode()
QUESTION = {"role": "user", "content": "How cold is Oslo?"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def output_parts(chat):
    return chat.json("gen_ai.output.messages")[0]["parts"]


def flags(spans):
    return [flag for turn in spans.turns for flag in turn.flags]


def accumulated(wire_format, events):
    accumulator = wire_format.accumulator()
    for event in events:
        accumulator.add(event)
    return accumulator.body()


def streamed_again(wire_format, body):
    """The body after a replay has written it as a stream, and that has been read."""
    payloads = map(wire_format.framing.payload, wire_format.write_stream(body, {}, True))
    return accumulated(wire_format, [json.loads(each) for each in payloads if each.strip() != b"[DONE]"])


# Chat Completions


def whole(message, **more):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return Raw({"id": "c", "model": "gpt-4o", "choices": [choice], **more})


def chunks(*choices):
    ending = {"delta": {}, "finish_reason": "stop"}
    return [{"id": "c", "choices": [{"index": 0, **choice}]} for choice in (*choices, ending)]


def deltas(*each):
    return chunks(*[{"delta": delta} for delta in each])


def thinking(words):
    return {"type": "thinking", "thinking": [text(words)]}


def detail(words):
    return {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": words}]}


BLANKS = {"function_call": {"name": "", "arguments": ""}, "tool_calls": [{"type": "function", "id": ""}]}
STREAMS = {
    "text beside the delta": (chunks(*[{"text": t, "delta": {"content": t}} for t in ("At", " six.")]), None),
    "lists of parts": (
        deltas(*[{"content": c} for c in ([thinking("Lo")], [thinking("ok.")], [text("At")], " six.")]),
        "Look.",
    ),
    "reasoning details": (deltas(detail("Lo"), detail("ok."), {"content": "At six."}), "Look."),
    "reasoning twice": (deltas({"reasoning": "Look.", **detail("Look.")}, {"content": "At six."}), "Look."),
    "audio": (deltas({"audio": {"id": "a", "transcript": "At"}}, {"audio": {"transcript": " six."}}), None),
    "blank objects": (deltas({"content": "At", **BLANKS}, {"content": " six.", **BLANKS}), None),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_its_thought_and_answer(traced, name):
    events, thought = STREAMS[name]
    list(ask(Model(Raw(sse([*events, "[DONE]"]))).client(), "When?", stream=True))

    turn = traced.spans().turns[0]
    assert (turn.get("react.thought"), turn["react.answer"]) == (thought, "At six.")
    body = accumulated(openai_chat.FORMAT, events)
    assert streamed_again(openai_chat.FORMAT, body) == body


def test_a_streamed_custom_call_keeps_its_kind_and_its_signature():
    first = {"index": 0, "id": "c1", "type": "custom", "custom": {"name": "sql", "input": "SEL"}, "sig": "s"}
    events = deltas({"tool_calls": [first]}, {"tool_calls": [{"index": 0, "custom": {"input": "ECT 1"}}]})

    (call,) = accumulated(openai_chat.FORMAT, events)["choices"][0]["message"]["tool_calls"]
    assert call == {"id": "c1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}, "sig": "s"}


def test_usage_inside_a_choice_is_counted(traced):
    events = chunks({"delta": {"content": "Yes."}, "usage": {"prompt_tokens": 40, "completion_tokens": 3}})
    list(ask(Model(Raw(sse([*events, "[DONE]"]))).client(), "Well?", stream=True))

    assert traced.spans().chats[0]["gen_ai.usage.input_tokens"] == 40


def test_blank_objects_are_no_calls_and_no_error(traced):
    function = {"name": "lookup", "arguments": '{"order": "7"}'}
    call = {"id": "c1", "type": "function", "function": function, "custom": {"name": "", "input": ""}}
    first = whole({**BLANKS, "tool_calls": [call], **detail("Look.")}, error={"message": "", "code": 0})
    native_loop(Model(first, "Shipped.").client(), tools=[LOOKUP])

    spans = traced.spans()
    assert (spans.turns[0]["react.action.name"], spans.turns[0]["react.thought"]) == ("lookup", "Look.")
    assert (len(spans.tools), flags(spans)) == (1, [])


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_object"}, "reasoning_effort": "high"},
        {"text": {"format": {"type": "json_schema"}}, "reasoning": {"effort": "high"}},
        {"output_config": {"format": {"type": "json_schema"}, "effort": "high"}},
    ],
)
def test_the_output_type_and_reasoning_level(body):
    found = wire.sampling({**body, "top_k": 40})
    assert type(found.pop("gen_ai.request.top_k")) is int
    assert found == {"gen_ai.output.type": "json", "gen_ai.request.reasoning.level": "high"}


# Responses


def said(words, **more):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": words}],
        **more,
    }


def respond(*outputs, tools=(), sent_back=()):
    bodies = [{"id": f"r{n}", "status": "completed", "output": output} for n, output in enumerate(outputs)]
    client = Model(*map(Raw, bodies)).client()
    reply = client.responses.create(model="gpt-5", input="How many files?", tools=list(tools))
    for item in sent_back:
        reply = client.responses.create(
            model="gpt-5", input=[item], previous_response_id=reply.id, tools=list(tools)
        )


SERVER_ITEMS = {
    "shell": [
        {"type": "shell_call", "call_id": "c1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "c1", "output": [{"stdout": "found-it"}]},
    ],
    "mcp": [{"type": "mcp_call", "id": "c1", "name": "ls", "arguments": "{}", "error": "found-it"}],
    "file search": [{"type": "file_search_call", "id": "c1", "results": [{"text": "found-it"}]}],
    "code": [
        {"type": "code_interpreter_call", "id": "c1", "code": "ls()", "outputs": [{"logs": "found-it"}]}
    ],
    "program": [
        {"type": "program", "call_id": "c1", "code": "ls()"},
        {"type": "program_output", "call_id": "c1", "result": "found-it"},
    ],
}


@pytest.mark.parametrize("name", SERVER_ITEMS)
def test_what_the_server_ran_is_recorded_and_is_no_action(traced, name):
    respond([said("I will check.", phase="commentary"), *SERVER_ITEMS[name], said("Two.")])

    spans = traced.spans()
    _, call, result, _ = output_parts(spans.chats[0])
    assert (call["type"], call["id"], result["id"]) == ("server_tool_call", "c1", "c1")
    assert "found-it" in str(result["server_tool_call_response"])
    assert (spans.turns[0]["react.thought"], spans.runs[0]["react.answer"]) == ("I will check.", "Two.")


def test_commentary_alone_is_still_read(traced):
    respond([said("Action: search[files]", phase="commentary")])

    assert traced.final_spans().turns[0]["react.action.name"] == "search"


def test_a_generated_image_keeps_only_its_hash(traced):
    respond([{"type": "image_generation_call", "id": "c1", "result": FILE}, said("There.")])

    assert output_parts(traced.spans().chats[0])[1]["server_tool_call_response"]["result"]["size"] == 260
    assert FILE.encode() not in traced.exported_bytes()


def test_a_batch_of_computer_actions_and_a_failed_patch(traced):
    typed = {"type": "computer_call", "call_id": "c1", "actions": [{"type": "type", "text": "ls"}]}
    patch = {"type": "apply_patch_call", "call_id": "c2", "operation": {"path": "a"}}
    back = [
        {
            "type": "computer_call_output",
            "call_id": "c1",
            "output": {"image_url": "data:image/png;base64,AA"},
        },
        {"type": "apply_patch_call_output", "call_id": "c2", "status": "failed", "output": "a is locked"},
    ]
    respond(
        [typed],
        [patch],
        [said("Two.")],
        tools=[{"type": "computer"}, {"type": "apply_patch"}],
        sent_back=back,
    )

    spans = traced.spans()
    assert spans.turns[0].json("react.action.input") == typed["actions"]
    assert ["error.type" in tool for tool in spans.tools] == [False, True]


@pytest.mark.parametrize(("approve", "decision"), [(True, "approved"), (False, "denied")])
def test_an_mcp_approval_is_an_action_that_has_not_run(traced, approve, decision):
    asked = {"type": "mcp_approval_request", "id": "a1", "name": "delete_file", "arguments": '{"path": "a"}'}
    back = {"type": "mcp_approval_response", "approval_request_id": "a1", "approve": approve}
    respond([asked], [said("Done.")], tools=[{"type": "mcp", "server_label": "files"}], sent_back=[back])

    spans = traced.spans()
    assert (spans.turns[0]["react.action.name"], spans.turns[0]["react.approval.decision"]) == (
        "delete_file",
        decision,
    )
    assert (len(spans.runs), flags(spans), spans.tools) == (1, [], [])
    assert b"_added_tools" not in traced.exported_bytes()


COUNT = {"type": "function", "name": "count", "parameters": {"type": "object", "required": ["folder"]}}
FOUND_TOOLS = {"type": "tool_search_output", "call_id": "c1", "tools": [COUNT]}
COUNTED = {"type": "function_call_output", "call_id": "c2", "output": "2"}


def counting(arguments='{"folder": "a"}', name="count"):
    return {"type": "function_call", "call_id": "c2", "name": name, "arguments": arguments}


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (counting(), []),
        (counting("{}"), ["invalid_arguments"]),
        (counting(name="other"), ["tool_error", "unknown_tool"]),
    ],
)
def test_a_tool_that_the_clients_search_found_is_on_offer(traced, call, expected):
    search = {
        "type": "tool_search_call",
        "call_id": "c1",
        "execution": "client",
        "arguments": {"for": "count"},
    }
    respond(
        [search], [call], [said("Two.")], tools=[{"type": "tool_search"}], sent_back=[FOUND_TOOLS, COUNTED]
    )

    spans = traced.spans()
    assert (spans.turns[0]["react.observation.text"], sorted(flags(spans))) == ('["count"]', expected)


def test_a_tool_that_the_servers_search_found_is_on_offer(traced):
    search = {"type": "tool_search_call", "execution": "server", "arguments": {}}
    respond(
        [search, FOUND_TOOLS, counting()],
        [said("Two.")],
        tools=[{"type": "tool_search"}],
        sent_back=[COUNTED],
    )

    kinds = [tool.get("gen_ai.tool.type") for tool in traced.spans().tools]
    assert (kinds, flags(traced.spans())) == (["extension", None], [])


# Messages

SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_fetch", "input": {"url": "https://example.com"}}
PAGE = {"title": "Oslo page", "encrypted_content": "opaque", "source": {"type": "base64", "data": FILE}}
FETCHED = {"type": "web_fetch_tool_result", "tool_use_id": "s1", "content": PAGE}
CITED = [
    text("It is "),
    text("minus 4", citations=[{"type": "char_location", "cited_text": "-4"}]),
    text("."),
]


def message(*content, stop="end_turn"):
    usage = {"input_tokens": 100, "output_tokens": 10}
    return Raw(
        {"id": "m", "role": "assistant", "stop_reason": stop, "content": list(content), "usage": usage}
    )


def claude_client(model, **options):
    return model.client(pytest.importorskip("anthropic").Anthropic, **options)


def claude(*replies, tools=(), result=None):
    client, history = claude_client(Model(*replies)), [QUESTION]
    for _ in replies:
        reply = client.beta.messages.create(
            model="claude", max_tokens=99, messages=history, tools=list(tools)
        )
        history.append({"role": "assistant", "content": reply.content})
        if reply.stop_reason == "tool_use":
            history.append(
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", **result}]}
            )
        elif reply.stop_reason == "end_turn":
            history.append({"role": "user", "content": "And tomorrow?"})


def test_a_cited_answer_is_one_text_and_its_follow_up_finds_it(traced):
    claude(message(*CITED), message(text("Colder.")))

    first, second = traced.spans().runs
    assert first["react.answer"] == "It is minus 4."
    assert first["gen_ai.conversation.id"] == second["gen_ai.conversation.id"]


def test_a_server_tools_result_is_recorded_without_its_bulk(traced):
    claude(message(SEARCH, FETCHED, text("Cold.")))

    call, result, _ = output_parts(traced.spans().chats[0])
    content = result["server_tool_call_response"]["content"]
    assert (call["id"], result["id"], list(content)) == ("s1", "s1", ["title", "source"])
    assert set(content["source"]) == {"type", "size", "sha256"}


def test_a_server_tools_result_is_redacted_and_obeys_the_content_setting(traced):
    key = "sk-proj-" + "a1B2c3D4" * 6
    claude(message(SEARCH, {**FETCHED, "content": f"the key is {key}"}, text("Cold.")))
    turnspan.instrument(content="thought,action,answer,messages")
    claude(message(SEARCH, FETCHED, text("Cold.")))

    exported = traced.exported_bytes()
    assert (b"the key is" in exported, key.encode() in exported, b"Oslo page" in exported) == (
        True,
        False,
        False,
    )


def test_a_toolsets_member_is_known_and_may_fail(traced):
    click = {"type": "tool_use", "id": "t1", "name": "left_click", "toolset_name": "computer", "input": {}}
    passages = [{"type": "search_result", "title": "Screen", "source": "s", "content": [text("Locked.")]}]
    replies = message(click, stop="tool_use"), message(text("Cold."))
    claude(
        *replies,
        tools=[{"type": "computer_toolset_20260801"}],
        result={"status": "failed", "content": passages},
    )

    spans = traced.spans()
    assert (flags(spans), spans.turns[0]["react.observation.text"]) == (["tool_error"], "Screen\ns\nLocked.")


@pytest.mark.parametrize("stop", ["pause_turn", "compaction"])
def test_a_paused_reply_goes_on_in_the_same_turn(traced, stop):
    claude(message(text("I will look."), SEARCH, stop=stop), message(FETCHED, text("Cold.")))

    spans = traced.spans()
    (turn,) = spans.turns
    assert (turn["react.thought"], turn["react.answer"], flags(spans)) == ("I will look.", "Cold.", [])
    assert (spans.runs[0]["react.run.outcome"], turn["react.turn.input_tokens"]) == ("final", 200)


def test_a_paused_reply_that_is_left_is_incomplete(traced):
    claude(message(text("I will look."), SEARCH, stop="pause_turn"))

    spans = traced.final_spans()
    assert (spans.runs[0]["react.run.outcome"], flags(spans)) == ("incomplete", [])


def test_pauses_count_against_a_guards_turns(traced):
    paused = message(SEARCH, stop="pause_turn")
    with pytest.raises(turnspan.Blocked):
        turnspan.agent(guard=turnspan.Guard(max_turns=2))(claude)(paused, paused, paused)

    assert len(traced.spans().chats) == 2


def test_a_stream_keeps_all_that_a_replay_must_give_back():
    body = {
        **message(
            {"type": "compaction", "content": "So far", "encrypted_content": "x"}, SEARCH, FETCHED, *CITED
        ).body,
        "stop_reason": "max_tokens",
        "stop_sequence": None,
        "container": {"id": "box"},
        "context_management": {"applied_edits": []},
        "incomplete_content": [
            {"type": "incomplete_tool_use", "tool_use_id": "t1", "name": "f", "partial_json": '{"a'}
        ],
    }
    assert streamed_again(anthropic_messages.FORMAT, body) == body

    frames = list(anthropic_messages.FORMAT.write_stream(body, {}, True))
    client = claude_client(Model(Raw(frames)))
    with client.beta.messages.stream(model="claude", max_tokens=9, messages=[QUESTION]) as stream:
        final = stream.get_final_message()
    assert (final.content[0].content, final.content[4].citations[0].cited_text) == ("So far", "-4")
    assert len(final.content) == len(body["content"])


def test_the_anthropic_clients_own_spans_and_header_are_left_out(traced):
    model, headers = Model("Cold."), []
    handle = model.handle
    model.handle = lambda request: headers.extend(request.headers) or handle(request)

    @turnspan.agent
    def forecast():
        claude_client(model).messages.create(model="claude", max_tokens=9, messages=[QUESTION])

    forecast()
    assert len([span for span in traced.spans() if "gen_ai.usage.input_tokens" in span]) == 1
    assert "anthropic-version" in headers
    assert "traceparent" not in headers
