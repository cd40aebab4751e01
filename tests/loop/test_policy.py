"""A policy at work: permissions with no decorator, a guard before unwrapped tools, and rules with history."""

import asyncio

import anthropic
import httpx
import pytest
import requests
from support import programs
from support.example_rules import BROKEN, EXAMPLES, FIND, GET, RULES, refund
from support.loops import ask, native_loop, offer, opening, text_loop
from support.model import Model
from support.provider import Provider
from support.wire import Say, call

import turnspan
from turnspan._checks import history

PERMISSIONS = """
[tools.refund]
requires = ["orders:write"]
writes = true
[tools."look*"]
requires = ["orders:read"]
[agents."*"]
permissions = ["orders:read"]
"""
ENFORCED = PERMISSIONS + "[guard]\nenforce_permissions = true\n"
either_way = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
asked = []


def approve(name, arguments):
    asked.append((name, arguments))
    return arguments["order"] == "7", "supervisor"


async def approve_later(name, arguments):
    await asyncio.sleep(0)
    return approve(name, arguments)


def never_refund(turn):
    return any(action.name == "refund" for action in turn.actions) and "refunds are closed"


def under(policy):
    turnspan.instrument(policy=programs.write("policy.toml", policy))


@pytest.fixture
def ran():
    asked.clear()
    return []


def solve(ran, *replies, wrap_tool=lambda tool, name: tool):
    def tool(name):
        return wrap_tool(lambda **arguments: ran.append(name) or "ok", name=name)

    return native_loop(Model(*replies, "Done.").client(), {name: tool(name) for name in ("lookup", "refund")})


@either_way
@pytest.mark.parametrize("wrap_tool", [turnspan.tool, lambda tool, name: tool], ids=["tool", "bare"])
def test_without_a_guard_it_only_records(traced, ran, wrap, wrap_tool):
    under(PERMISSIONS)
    wrap(solve)(ran, call("lookup"), call("refund"), wrap_tool=wrap_tool)

    spans = traced.spans()
    assert ran == ["lookup", "refund"]
    for recorded in (spans.turns[:2], spans.tools):
        assert [span["react.permissions.verdict"] for span in recorded] == ["ok", "missing"]
        assert list(recorded[1]["react.permissions.missing"]) == ["orders:write"]
    assert [turn.flags for turn in spans.turns] == [set(), {"missing_permission"}, set()]
    assert [tool.get("react.tool.writes") for tool in spans.tools] == [None, True]


def test_the_stricter_of_decorator_and_policy_holds(traced):
    under(PERMISSIONS)

    @turnspan.agent(permissions=["orders:read", "orders:write"])
    def agent():
        turnspan.tool(lambda: None, name="refund", requires=["bank"])()

    agent()
    (tool,) = traced.spans().tools
    assert list(tool["react.permissions.missing"]) == ["bank", "orders:write"]


@either_way
def test_an_unwrapped_tool_is_stopped(traced, ran, wrap, caplog):
    under(ENFORCED)
    with pytest.raises(turnspan.Blocked, match="refund requires orders:write"):
        wrap(solve)(ran, call("lookup"), call("refund"))

    spans = traced.spans()
    (run,), turn = spans.runs, spans.turns[1]
    assert (ran, run["react.run.outcome"], len(spans.tools)) == (["lookup"], "blocked", 1)
    assert (turn["react.turn.outcome"], turn["react.guard.rule"]) == ("blocked", "enforce_permissions")
    assert (turn["react.action.name"], turn.flags) == ("refund", {"missing_permission"})
    assert "react.guard.unmeasured" not in run and "cannot be enforced" not in caplog.text


def test_so_is_one_asked_for_in_text_or_called_in_code(traced):
    under(ENFORCED)
    for reply in ("Thought: Go.\nAction: refund[7]", "```python\nprint(refund(order=7))\n```"):
        with pytest.raises(turnspan.Blocked):
            text_loop(Model(reply).client())
    assert text_loop(Model("```python\nprint(7)\n```").client())


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_stream_shows_its_text_and_nothing_of_the_refused_call(traced, api):
    under(ENFORCED)
    model, seen = Model(call("refund", "Let me refund it.", order="secret-7")), []
    common = {"model": "m", "stream": True}
    if api == "messages":
        create = model.client(anthropic.Anthropic, base_url="https://api.anthropic.com").messages.create
        stream = create(messages=opening()[1:], max_tokens=9, tools=[{"name": "refund"}], **common)
    elif api == "responses":
        stream = model.client().responses.create(
            input="Hi", tools=[{"type": "function", "name": "refund"}], **common
        )
    else:
        stream = model.client().chat.completions.create(messages=opening(), tools=offer("refund"), **common)
    with pytest.raises(turnspan.Blocked):
        for event in stream:
            seen.append(event.model_dump_json(warnings=False))
    assert "Let me r" in "".join(seen) and "order" not in "".join(seen)


def test_a_stream_that_is_let_through_is_whole(traced):
    def chunks():
        create = Model(call("lookup", "Looking.", order="7")).client().chat.completions.create
        return list(create(model="m", messages=opening(), tools=offer("lookup"), stream=True))

    plain = chunks()
    under(ENFORCED)
    assert chunks() == plain


GEMINI = {
    "contents": [{"parts": [{"text": "Hi"}]}],
    "tools": [{"functionDeclarations": [{"name": "lookup"}]}],
}
CHAT = {"model": "m", "messages": opening(), "tools": offer("lookup"), "stream": True}
CONVERSE = {
    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
    "toolConfig": {"tools": [{"toolSpec": {"name": "lookup"}}]},
}


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1beta/models/m:streamGenerateContent?alt=sse", GEMINI),
        ("/model/m/converse-stream", CONVERSE),
        ("/api/chat", CHAT),
        ("/v2/chat", CHAT),
    ],
    ids=["gemini", "bedrock", "ollama", "cohere"],
)
def test_each_formats_stream_is_held_back(traced, library, path, body):
    under('[guard]\nallow = ["refund"]')
    seen = []
    with Provider() as provider, pytest.raises(turnspan.Blocked, match="lookup is not on the list"):
        if library == "httpx":
            with httpx.stream("POST", provider.url + path, json=body, verify=False) as response:
                seen.extend(response.iter_bytes())
        else:
            seen.extend(requests.post(provider.url + path, json=body, stream=True).iter_content(None))
    assert b"lookup" not in b"".join(seen)


def test_a_person_approves_an_unwrapped_tool(traced, ran):
    under(f'[guard]\nrisky = ["refund"]\napprove = "{__name__}:approve"')
    with pytest.raises(turnspan.Blocked, match="not approved"):
        solve(ran, call("refund", order="7"), call("refund", order="8"))
    assert ran == ["refund"]
    assert [(t["react.approval.decision"], t["react.approval.by"]) for t in traced.spans().turns] == [
        ("approved", "supervisor"),
        ("denied", "supervisor"),
    ]


def test_an_async_approver_is_awaited(traced, ran):
    under(f'[guard]\nrisky = ["refund"]\napprove = "{__name__}:approve_later"')
    client = Model(call("refund", order="7"), call("refund", order="8")).async_client()

    async def twice():
        await ask(client, "Refund order 7.", tools=offer("refund"))
        await ask(client, "Refund order 8.", tools=offer("refund"))

    with pytest.raises(turnspan.Blocked, match="not approved"):
        asyncio.run(twice())
    assert asked == [("refund", {"order": "7"}), ("refund", {"order": "8"})]


def test_a_guard_written_as_text_can_name_a_rule(traced, ran):
    turnspan.instrument(guard=f"rules={__name__}:never_refund")
    with pytest.raises(turnspan.Blocked, match="refunds are closed"):
        solve(ran, call("lookup"), call("refund"), wrap_tool=turnspan.tool)
    assert ran == ["lookup"]


def test_behind_a_dispatcher_a_call_is_approved_and_counted_once(traced, ran):
    under(f'[guard]\nrisky = ["refund"]\napprove = "{__name__}:approve"\nrate_limit = [1, 60]')

    @turnspan.tool
    def execute(name, arguments):
        return ran.append(name)

    native_loop(
        Model(call("refund", order="7"), "Done.").client(),
        {"refund": lambda **given: execute("refund", given)},
    )
    assert (ran, asked) == (["refund"], [("refund", {"order": "7"})])


def shop(ran, replies, question):
    tools = {
        "find_customer": lambda: "Ana pays with visa-1",
        "get_order": lambda order: {"state": "delivered" if order == "7" else "lost"},
        "refund": lambda **given: ran.append(given) or "refunded",
    }
    return native_loop(Model(*replies, "Done.").client(), tools, opening(question))


@pytest.mark.parametrize("name", BROKEN)
def test_each_example_rule_flags_and_guards(traced, ran, name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent)
    question, policy = (
        "No." if "confirms" in name else "Yes, refund it.",
        f'rules = ["policy_rules:{name}"]\n',
    )
    under(policy)
    shop(ran, [FIND, GET, refund()], "Yes, refund it.")
    shop(ran, BROKEN[name], question)
    sound, broken = traced.spans().runs
    assert sound.flags == set()
    assert [name in turn.flags for turn in broken.under("turn")][-3:] == [False, True, False]

    under(policy + "[guard]\nrules = true")
    ran.clear()
    with pytest.raises(turnspan.Blocked, match=f"refund breaks the rule {name}"):
        shop(ran, BROKEN[name], question)
    assert len(ran) == (name == "at_most_800_in_all")


def test_a_guards_rule_sees_the_calls_before_it_in_the_same_turn(traced, ran):
    both = Say(None, [(None, "refund", {"amount": amount}) for amount in (500, 400, 300)])
    tools = {"refund": turnspan.tool(lambda amount: ran.append(amount) or "ok", name="refund")}
    guard = turnspan.Guard(rules=[RULES["at_most_800_in_all"]], on_block="return")
    turnspan.agent(guard=guard)(native_loop)(Model(both, "Done.").client(), tools)
    assert ran == [500, 300]


def test_a_guards_rule_that_fails_refuses(traced):
    guard = turnspan.Guard(rules=[lambda turn: 1 / 0])
    with pytest.raises(turnspan.Blocked, match="ZeroDivisionError"):
        turnspan.agent(guard=guard)(lambda: turnspan.tool(lambda: None, name="refund")())()


def test_history_reaches_back_through_a_chat_and_leaves_out_the_loops_own_messages(traced):
    seen = []

    def watch(turn):
        seen.append(
            ([(t.index, [a.observation for a in t.actions]) for t in turn.earlier], turn.user_messages)
        )

    turnspan.instrument(rules=[watch])
    messages, tools = opening("Refund 7."), {"get_order": lambda order: "delivered"}
    native_loop(Model(GET, "Shall I?").client(), tools, messages)
    native_loop(Model("Done.").client(), tools, [*messages, {"role": "user", "content": "Yes."}])
    text_loop(
        Model("Thought: Look.\nAction: get[7]", "Answer: Lost.").client(), "lost", messages=opening("Hm?")
    )
    assert turnspan.flush()
    assert seen == [
        ([], ["Refund 7."]),
        ([(1, ["delivered"])], ["Refund 7."]),
        ([(0, ["delivered"]), (0, [])], ["Refund 7.", "Yes."]),
        ([], ["Hm?"]),
        ([(1, ["lost"])], ["Hm?"]),
    ]


def test_a_rule_has_the_history_however_it_reads_it(traced, ran):
    field, lengths = "EARLIER".lower(), []
    turnspan.instrument(guard=turnspan.Guard(rules=[lambda turn: lengths.append(len(getattr(turn, field)))]))
    solve(ran, call("lookup"), call("refund"))
    assert (ran, lengths) == (["lookup", "refund"], [0, 1])


def test_history_is_bounded_and_a_guard_says_so(traced, monkeypatch):
    monkeypatch.setattr(history, "MOST_TURNS", 2)
    lengths = []
    guard = turnspan.Guard(rules=[lambda turn: lengths.append(len(turn.earlier))])
    tools = {"lookup": turnspan.tool(lambda order: "ok", name="lookup")}
    replies = [call("lookup", order=str(number)) for number in range(5)]
    turnspan.agent(guard=guard)(native_loop)(Model(*replies, "Done.").client(), tools)
    assert (lengths, list(traced.spans().runs[0]["react.guard.unmeasured"])) == ([0, 1, 2, 2, 2], ["rules"])
