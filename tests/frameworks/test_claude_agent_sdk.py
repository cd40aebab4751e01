"""The Claude Agent SDK, on a transport that plays its program's part from a script."""

import asyncio
import json
import subprocess

import claude_agent_sdk as sdk
import pytest
from loop import conftest as on_both_providers

import turnspan
from turnspan import Blocked, Guard
from turnspan.testing import replay

provider, traced = on_both_providers.provider, on_both_providers.traced

MODEL = "claude-sonnet-4-5"
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
PROMPT = "wait for a prompt"
INIT = {"type": "system", "subtype": "init", "session_id": "s1", "model": MODEL, "tools": ["Bash", "Agent"]}


@pytest.fixture(autouse=True)
def no_program(monkeypatch):
    def start(*args, **kwargs):
        pytest.fail("a subprocess was started")

    monkeypatch.setattr(subprocess.Popen, "__init__", start)


class Scripted(sdk.Transport):
    """A step is a message, `PROMPT`, or an async function of the transport."""

    def __init__(self, *steps):
        self.steps, self.written, self.ran, self.hooks = steps, [], [], []
        self.out, self.prompts, self.answers = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.is_stopped = False

    async def connect(self):
        self.player = asyncio.create_task(self.play())

    async def play(self):
        for step in self.steps:
            if step is PROMPT:
                await self.prompts.get()
                self.is_stopped, step = False, INIT
            if callable(step):
                await step(self)
            elif self.is_stopped and step["type"] == "result":
                await self.send({**step, "is_error": True, "terminal_reason": "aborted_tools"})
            elif not self.is_stopped:
                await self.send(step)
        self.out.put_nowait(None)

    async def send(self, message):
        self.out.put_nowait(message)
        await self.out.join()

    async def ask(self, **request):
        await self.send({"type": "control_request", "request_id": "r", "request": request})
        return (await self.answers.get())["response"]

    async def write(self, data):
        message = json.loads(data)
        self.written.append({key: value for key, value in message.items() if key != "request_id"})
        if message["type"] == "user":
            self.prompts.put_nowait(message)
        elif message["type"] == "control_response":
            self.answers.put_nowait(message["response"])
        else:
            self.is_stopped = message["request"]["subtype"] == "interrupt"
            for matcher in (message["request"].get("hooks") or {}).get("PreToolUse", ()):
                self.hooks += matcher["hookCallbackIds"]
            response = {"subtype": "success", "request_id": message["request_id"], "response": {}}
            self.out.put_nowait({"type": "control_response", "response": response})

    async def read_messages(self):
        while (message := await self.out.get()) is not None:
            if isinstance(message, Exception):
                raise message
            yield message
            self.out.task_done()

    async def close(self):
        self.player.cancel()

    async def end_input(self):
        pass

    def is_ready(self):
        return True


def says(id, block, parent=None, output=5, stop=None, **more):
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    usage = {**USAGE, "output_tokens": output}
    message = {"id": id, "model": MODEL, "content": [block], "usage": usage, "stop_reason": stop}
    return {"type": "assistant", "message": message, "parent_tool_use_id": parent, "session_id": "s1", **more}


def use(id, name="Bash", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def gives(id, content, parent=None, failed=False, **details):
    block = {"type": "tool_result", "tool_use_id": id, "content": content, "is_error": failed}
    message = {"role": "user", "content": [block]}
    return {"type": "user", "message": message, "parent_tool_use_id": parent, "tool_use_result": details}


def runs(call, content="ok", parent=None):
    """A step that runs a tool unless a hook denies it. A tool with no `content` is an in-process one."""

    async def step(cli):
        if cli.is_stopped:
            return
        asked = {"hook_event_name": "PreToolUse", "tool_name": call["name"], "tool_input": call["input"]}
        for hook in cli.hooks:
            said = await cli.ask(
                subtype="hook_callback", callback_id=hook, input=asked, tool_use_id=call["id"]
            )
            if reason := said.get("hookSpecificOutput", {}).get("permissionDecisionReason"):
                await cli.send(gives(call["id"], reason, parent, failed=True))
                return
        cli.ran.append(call["id"])
        result = {"content": content} if content else await in_process(cli, call)
        await cli.send(gives(call["id"], result["content"], parent, failed=result.get("isError", False)))

    return step


async def in_process(cli, call):
    _, server, name = call["name"].split("__")
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}}
    for message in (
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": name, "arguments": call["input"]}},
    ):
        said = await cli.ask(subtype="mcp_message", server_name=server, message={"jsonrpc": "2.0", **message})
    return said["mcp_response"]["result"]


def result(text="Done.", usd=0.01, calls=2, output=90, **more):
    counts = {"inputTokens": 10, "cacheReadInputTokens": 100, "cacheCreationInputTokens": 20}
    counts = {key: count * calls for key, count in counts.items()} | {"outputTokens": output}
    fixed = {"subtype": "success", "is_error": False, "duration_ms": 1, "duration_api_ms": 1, "num_turns": 2}
    totals = {"total_cost_usd": usd, "modelUsage": {MODEL: counts}}
    return {"type": "result", "session_id": "s1", "result": text, **fixed, **totals, **more}


LS, RM = use("t1", command="ls"), use("t2", "Delete", path="a")
ONE_TOOL = (PROMPT, says("m1", "I will look."), says("m1", LS), runs(LS), says("m2", "Done."), result())
TWO_TOOLS = (PROMPT, says("m1", LS), runs(LS), says("m2", RM), runs(RM), says("m3", "Done."), result())


async def through_query(cli, prompt="List the files.", **options):
    return [
        m async for m in sdk.query(prompt=prompt, options=sdk.ClaudeAgentOptions(**options), transport=cli)
    ]


async def through_client(cli, prompt="List the files.", **options):
    async with sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(**options), cli) as client:
        await client.query(prompt)
        return [message async for message in client.receive_response()]


@pytest.fixture(params=[through_query, through_client])
def ask(request):
    return lambda *args, **options: finish(request.param(*args, **options))


def finish(work):
    return asyncio.run(asyncio.wait_for(work, 30))


def totals(run):
    return run["react.run.input_tokens"], run["react.run.output_tokens"], run["react.run.cost_usd"]


def outcomes(spans):
    return [span.get("react.run.outcome") or span["react.turn.outcome"] for span in spans]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_query_is_a_run_and_the_program_sees_no_change(traced, ask, is_streamed):
    async def stream():
        yield {"type": "user", "message": {"role": "user", "content": "List the files."}}

    async def hook(*_):
        return {}

    def play():
        cli, hooks = Scripted(*ONE_TOOL), {"PreToolUse": [sdk.HookMatcher(hooks=[hook])]}
        return ask(cli, stream() if is_streamed else "List the files.", hooks=hooks), cli.written

    seen, spans = play(), traced.spans()
    turnspan.uninstrument()
    assert seen == play()
    [run], [tool], (first, last) = spans.runs, spans.tools, spans.turns
    assert outcomes([run, first, last]) == ["final", "action", "final"]
    assert (first["react.thought"], tool["gen_ai.tool.call.result"]) == ("I will look.", "ok")
    assert (tool.parent, tool["gen_ai.tool.call.id"], tool["react.inferred"]) == (first, "t1", False)
    assert {span["gen_ai.conversation.id"] for span in (run, first, last)} == {"s1"}
    assert "List the files." in spans.chats[0]["gen_ai.input.messages"]
    assert [chat["gen_ai.usage.input_tokens"] for chat in spans.chats] == [130, 130]
    assert spans.chats[0]["gen_ai.usage.cache_read.input_tokens"] == 100
    assert spans.chats[0].end <= tool.start <= tool.end <= spans.chats[1].start
    assert totals(run) == (260, 90, 0.01)
    assert not run.flags


def test_the_transport_that_the_sdk_makes_is_followed(traced, ask, monkeypatch):
    cli = Scripted(*ONE_TOOL)
    for module in ("client", "transport.subprocess_cli"):
        monkeypatch.setattr(f"claude_agent_sdk._internal.{module}.SubprocessCLITransport", lambda **_: cli)
    ask(None)
    assert outcomes(traced.spans().turns) == ["action", "final"]


def test_a_tool_may_end_before_its_reply_does(traced, ask):
    third = use("t3", command="pwd")
    first = (says("m1", LS), gives("t1", "a"), says("m1", RM), says("m1", third), gives("t3", "/"))
    ask(Scripted(PROMPT, *first, gives("t2", "No.", failed=True), says("m2", "Done."), result()))
    spans = traced.spans()
    tools = {tool["gen_ai.tool.call.id"]: tool for tool in spans.turns[0].under("tool")}
    assert len(spans.turns) == 2
    assert {id: tool.failed for id, tool in tools.items()} == {"t1": False, "t2": True, "t3": False}
    assert tools["t1"].end <= tools["t2"].start <= tools["t3"].end < tools["t2"].end


def test_partial_messages_give_each_reply_its_output_tokens(traced, ask):
    def event(**event):
        return {"type": "stream_event", "uuid": "u", "session_id": "s1", "event": event}

    start = event(type="message_start", message={**says("m1", "")["message"], "content": []})
    end = event(type="message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 90})
    ask(Scripted(PROMPT, start, says("m1", "Done."), end, result(calls=1, usd=0.001)))
    spans = traced.spans()
    assert [chat["gen_ai.usage.output_tokens"] for chat in spans.chats] == [90]
    assert totals(spans.runs[0]) == (130, 90, 0.001)


def test_each_query_of_a_session_has_its_own_user_and_share_of_the_totals(traced):
    async def chat():
        later = (PROMPT, says("m3", "Bye."), result("Bye.", usd=0.015, calls=3, output=100))
        async with sdk.ClaudeSDKClient(transport=Scripted(*ONE_TOOL, *later)) as client:
            for user in ("ann", "bob"):
                with turnspan.context(user_id=user):
                    await client.query("Hello.")
                assert [message async for message in client.receive_response()]

    finish(chat())
    found = [(run["user.id"], run["gen_ai.conversation.id"], *totals(run)) for run in traced.spans().runs]
    assert found == [("ann", "s1", 260, 90, 0.01), ("bob", "s1", 130, 10, 0.005)]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_sub_agent_is_a_run_under_its_tool(traced, ask, in_background):
    task = says("m1", use("a1", "Agent", subagent_type="scout", prompt="Look."))
    work = (says("n1", LS, "a1"), runs(LS, parent="a1"))
    notice = {"type": "system", "subtype": "task_notification", "tool_use_id": "a1", "status": "completed"}
    notice |= dict.fromkeys(("task_id", "output_file", "uuid", "session_id"), "x") | {"summary": "One file."}
    steps = (
        (gives("a1", "Begun.", isAsync=True), *work, notice)
        if in_background
        else (*work, gives("a1", "One file."))
    )
    ask(Scripted(PROMPT, task, *steps, says("m2", "Done."), result(calls=4)))
    outer, inner = traced.spans().runs
    assert (inner["gen_ai.agent.name"], inner.parent.name) == ("scout", "execute_tool Agent")
    assert outcomes([inner, *inner.under("turn")]) == ["final", "action", "final"]
    assert [a + b for a, b in zip(totals(outer), totals(inner), strict=True)] == pytest.approx(
        [520, 90, 0.01]
    )


def test_the_programs_own_wrappers_make_no_second_span(traced, ask):
    @sdk.tool("refund", "Refunds an order.", {"order": int})
    @turnspan.tool
    async def refund(arguments):
        raise KeyError("no such order")

    call, servers = (
        use("t1", "mcp__shop__refund", order=7),
        {"shop": sdk.create_sdk_mcp_server("shop", tools=[refund])},
    )
    cli = Scripted(PROMPT, says("m1", call), runs(call, None), says("m2", "Done."), result())
    turnspan.agent(name="clerk")(lambda: ask(cli, mcp_servers=servers)[-1].result)()
    spans = traced.spans()
    assert [(run["gen_ai.agent.name"], run["react.run.outcome"]) for run in spans.runs] == [
        ("clerk", "final")
    ]
    assert [(tool["gen_ai.tool.name"], tool["error.type"]) for tool in spans.tools] == [
        (call["name"], "KeyError")
    ]


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ([result(None, subtype="error_max_turns", is_error=True)], "error"),
        (
            [gives("t1", "ok"), says("m2", "Busy.", error="rate_limit"), result("Busy.", is_error=True)],
            "error",
        ),
        ([result(None, is_error=True, terminal_reason="aborted_tools")], "cancelled"),
        ([result("", deferred_tool_use=LS)], "paused"),
    ],
)
def test_a_query_that_ends_with_no_answer(traced, ask, ending, outcome):
    ask(Scripted(PROMPT, says("m1", LS), *ending))
    spans = traced.spans()
    assert (outcomes(spans.runs), len(spans.tools)) == ([outcome], 1)


def test_a_crash_ends_the_run(traced, ask):
    async def crash(cli):
        await cli.send(sdk.ProcessError("killed", 137))

    with pytest.raises(sdk.ProcessError):
        ask(Scripted(PROMPT, says("m1", LS), crash))
    assert traced.spans().runs[0]["error.type"] == "ProcessError"


def test_a_program_that_stops_reading_cancels_the_run(traced):
    async def peek():
        cli = Scripted(PROMPT, says("m1", LS), PROMPT)
        async for message in sdk.query(prompt="Hello.", transport=cli):
            if isinstance(message, sdk.AssistantMessage):
                break

    finish(peek())
    spans = traced.spans()
    assert (outcomes(spans.runs), len(spans.chats), len(spans.tools)) == (["cancelled"], 1, 1)


@pytest.mark.parametrize(
    ("limits", "rule", "ran"),
    [
        ({"allow": ["Bash"]}, "allow", ["t1"]),
        ({"risky": ["Delete"], "approve": lambda *_: False}, "approve", ["t1"]),
        ({"rules": [lambda turn: turn.actions[-1].name == "Delete"]}, "rules", ["t1"]),
        ({"max_turns": 1}, "max_turns", ["t1"]),
        ({"max_tokens": 100}, "max_tokens", ["t1"]),
        ({"max_cost_usd": 1e-6}, "max_cost_usd", ["t1"]),
        ({"max_seconds": 1e-9}, "max_seconds", []),
        ({"check_answer": lambda answer: answer != "Done."}, "check_answer", ["t1", "t2"]),
    ],
)
def test_a_guard_stops_the_query(traced, ask, limits, rule, ran):
    turnspan.instrument(guard=Guard(**limits))
    with pytest.raises(Blocked) as refusal:
        ask(cli := Scripted(*TWO_TOOLS))
    assert (refusal.value.rule, cli.ran, outcomes(traced.spans().runs)) == (rule, ran, ["blocked"])


@pytest.mark.parametrize(
    ("limits", "rule"),
    [
        ({"rate_limit": (2, 60)}, "rate_limit"),
        ({"max_failures": 2}, "max_failures"),
        ({"max_repeats": 1}, "max_repeats"),
    ],
)
def test_a_guard_stops_a_tool_that_keeps_failing(traced, ask, limits, rule):
    calls = [use(f"t{n}", command="ls") for n in range(4)]
    steps = [step for call in calls for step in (says("m" + call["id"], call), runs(call, "Error: no disk"))]
    turnspan.instrument(guard=Guard(**limits))
    with pytest.raises(Blocked) as refusal:
        ask(cli := Scripted(PROMPT, *steps, result()))
    assert (refusal.value.rule, cli.ran) == (rule, ["t0", "t1"])


def test_a_policy_holds_in_a_sub_agent(traced, ask, tmp_path):
    (tmp_path / "policy.toml").write_text(
        '[guard]\nenforce_permissions = true\n[tools.Delete]\nrequires = ["rm"]'
    )
    turnspan.instrument(policy="policy.toml")
    task = says("m1", use("a1", "Agent", subagent_type="scout", prompt="Look."))
    with pytest.raises(Blocked, match="requires rm"):
        ask(cli := Scripted(PROMPT, task, says("n1", RM, "a1"), runs(RM, parent="a1"), result()))
    assert not cli.ran


def test_the_model_may_recover_from_a_refusal_and_what_cannot_hold_is_listed(traced, ask):
    guard = Guard(allow=["Bash"], on_block="return", tool_timeout=5, validate_arguments=True)
    turnspan.instrument(guard=guard)
    assert ask(cli := Scripted(*TWO_TOOLS))[-1].result == "Done."
    spans = traced.spans()
    assert (cli.ran, [tool.get("react.guard.rule") for tool in spans.tools]) == (["t1"], [None, "allow"])
    assert list(spans.runs[0]["react.guard.unmeasured"]) == ["tool_timeout", "validate_arguments"]


def test_a_streamed_prompt_that_no_budget_is_left_for_is_not_sent(traced):
    async def stream():
        yield {"type": "user", "message": {"role": "user", "content": "Hello."}}

    async def end_input():
        cli.out.put_nowait(None)

    turnspan.instrument(guard=Guard(max_seconds=1e-9))
    cli = Scripted(*ONE_TOOL)
    cli.end_input = end_input
    with pytest.raises(Blocked):
        finish(through_query(cli, stream()))
    assert cli.prompts.empty()


def test_the_programs_own_permission_callback_still_decides(traced, ask):
    async def can_use_tool(*_):
        return sdk.PermissionResultDeny(message="Not today.")

    async def permission(cli):
        said = await cli.ask(subtype="can_use_tool", tool_name="Bash", input={}, tool_use_id="t1")
        await cli.send(gives("t1", said["message"], failed=True))

    turnspan.instrument(guard=Guard(allow=["Bash"]))
    ask(
        Scripted(PROMPT, says("m1", LS), permission, says("m2", "Done."), result()), can_use_tool=can_use_tool
    )
    assert [(t.failed, t["gen_ai.tool.call.result"]) for t in traced.spans().tools] == [(True, "Not today.")]


def test_queries_side_by_side_stay_apart(traced):
    async def serve(user):
        with turnspan.context(user_id=user):
            await through_query(Scripted(*ONE_TOOL), user)

    async def both():
        await asyncio.gather(serve("ann"), serve("bob"))

    finish(both())
    found = {run["user.id"]: run.under("turn") for run in traced.spans().runs}
    assert [len(turns) for turns in found.values()] == [2, 2]
    assert all(user in turns[0].under("chat")[0]["gen_ai.input.messages"] for user, turns in found.items())


@pytest.mark.parametrize("text", ["Run this:\n```python\nprint(1)\n```", "Action: Delete\nAction Input: a"])
def test_an_answer_that_looks_like_an_action_is_not_refused(traced, ask, text):
    turnspan.instrument(guard=Guard(allow=["Bash"]))
    assert ask(Scripted(PROMPT, says("m1", text), result(text, calls=1)))[-1].result == text
    spans = traced.spans()
    assert (outcomes([*spans.runs, *spans.turns]), spans.tools) == (["final", "final"], [])


def test_structured_output_is_the_answer_that_is_checked(traced, ask):
    checked, call = [], use("t1", "StructuredOutput", files=1)
    turnspan.instrument(guard=Guard(check_answer=lambda answer: checked.append(answer) or True))
    ask(Scripted(PROMPT, says("m1", call), runs(call), result("", calls=1, structured_output={"files": 1})))
    assert (checked, outcomes(traced.spans().runs)) == ([{"files": 1}], ["final"])


def test_a_guard_that_came_after_the_client_connected_lists_its_tool_rules(traced):
    @turnspan.agent(guard=Guard(allow=["Bash"], max_turns=5))
    async def serve(client):
        await client.query("Hello.")
        return [message async for message in client.receive_response()][-1].result

    async def main():
        async with sdk.ClaudeSDKClient(transport=Scripted(*ONE_TOOL)) as client:
            await serve(client)

    finish(main())
    assert [list(run["react.guard.unmeasured"]) for run in traced.spans().runs] == [["allow"]]


def test_a_replay_refuses_before_anything_is_sent(traced, ask):
    turnspan.instrument(journal="journal")
    ask(Scripted(*ONE_TOOL))
    run_id, cli = traced.final_spans().runs[0]["react.run.id"], Scripted(*ONE_TOOL)
    with pytest.raises(ValueError, match="another program"), replay(run_id, journal="journal"):
        ask(cli)
    assert not cli.written
