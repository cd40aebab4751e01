"""Replies in each grammar, and what they are read as."""

import pytest

from turnspan._read.grammar import (
    ParsedAction,
    bare_thought,
    finish_answer,
    is_finish,
    read_reply,
    split_reasoning,
)

Q = {"q": "x"}
BLOB = '{"action": "s", "action_input": {"q": "x"}}'
CALL = '{"name": "s", "arguments": {"q": "x"}}'

# reply, thought, name, input
ACTIONS = [
    ("Thought 1: T\nAction 1: Search[x]", "T", "Search", "x"),
    ("THOUGHT: T\r\nACTION: Search[a [b] c]\r\n", "T", "Search", "a [b] c"),
    ("\ufeffThought: T\nAction: s[x]", "T", "s", "x"),
    ("**Thought:** T\n\n**Action:** `s[x]`", "T", "s", "x"),
    ("**Thought 2**: T\n**Action 2**: s[x]", "T", "s", "x"),
    ("**Thought: T**\n**Action: s[x]**", "T", "s", "x"),
    ("### Thought\nT\n### Action\ns\n### Action Input\nx", "T", "s", "x"),
    ("- Thought: T\n- Action: s[x]", "T", "s", "x"),
    ("Thought: T. Action: s[x]", "T.", "s", "x"),
    ("Thought: T Action: s Action Input: x", "T", "s", "x"),
    ("Question: why?\nThought: T\nU\nAction: s[x]", "T\nU", "s", "x"),
    ("Thought: T\nAction: calculate: 4 * 7\nPAUSE", "T", "calculate", "4 * 7"),
    ("Thought: T\nAction: wiki: France\n\nPAUSE\n", "T", "wiki", "France"),
    ("Thought: T\nAction: s\nPAUSE", "T", "s", None),
    ('Thought: T\nAction: s\nAction Input: {\n "q": "x"\n}', "T", "s", Q),
    ("Thought: T\nAction: s\nAction Input: {'q': 'x'}\nObserv", "T", "s", Q),
    ('Thought: T\nAction: s\nAction Input: ```json\n{"q": "x"}\n```', "T", "s", Q),
    ('Thought: T\nAction: s\nAction Input: "x"\nObservation:', "T", "s", "x"),
    ("Thought: T\nAction: sql\nAction Input: SELECT 1\nFROM t", "T", "sql", "SELECT 1\nFROM t"),
    ('Thought: T\nAction: Search the internet\nAction Input: {"q": "x"}', "T", "Search the internet", Q),
    ("Thought: T\nAction: Read a file's content\nAction Input: x", "T", "Read a file's content", "x"),
    ('```\nThought: T\nAction: s\nAction Input: {"q": "x"}\n```', "T", "s", Q),
    ('Thought: T\nAction: s (the search tool)\nAction Input: {"q": "x"}', "T", "s", Q),
    ('Thought: T\nAction: s(q="x")', "T", "s", Q),
    ('Thought: T\nAction: s("x")', "T", "s", "x"),
    ("Thought: T\nAction: add(1, 2)", "T", "add", [1, 2]),
    ("Thought: T\nAction: calc(2 * (3 + 4))", "T", "calc", "2 * (3 + 4)"),
    ("Thought: T\nAction: now()", "T", "now", None),
    ('Thought: T\nAction: s {"q": "x"}', "T", "s", Q),
    ('{"type": "tool", "tool": "s", "input": "x"}', None, "s", "x"),
    ('{"thought": "T", "name": "s", "args": {"q": "x"}}', "T", "s", Q),
    ('{"Thought": "T", "Action": "s", "Action Input": {"q": "x"}}', "T", "s", Q),
    ('{"thought": "T", "action": "Search[x]"}', "T", "Search", "x"),
    ('{"thought": ["T", "U"], "action": {"name": "s", "args": {"q": "x"},},}', "T\nU", "s", Q),
    ('{"name": "s", "arguments": "{\\"q\\": \\"x\\"}"}', None, "s", Q),
    ('{"next_thought": "T", "next_tool_name": "s", "next_tool_args": {"q": "x"}}', "T", "s", Q),
    ('{"thought": "T", "code": "print(1)"}', "T", "code", "print(1)"),
    (f"T {CALL}", "T", "s", Q),
    (f"T\n```json\n{BLOB}\n```", "T", "s", Q),
    (f"Thought: T\nAction:\n```\n{BLOB}\n```", "T", "s", Q),
    (f"Thought: T\nAction:\n{CALL}<end_action>", "T", "s", Q),
    (f"Action: ```json\n{BLOB}\n```", None, "s", Q),
    (
        '{"thoughts": {"text": "T", "reasoning": "U", "plan": "- a", "speak": "b"},'
        ' "command": {"name": "s", "args": {"q": "x"}}}',
        "T\nU",
        "s",
        Q,
    ),
    ('{"thoughts": {"text": "T"}, "use_tool": {"name": "s", "arguments": {"q": "x"}}}', "T", "s", Q),
    ("<thought>T</thought>\n<action>s[x]</action>", "T", "s", "x"),
    ('<thought>T</thought><action>s(q="x")</action>', "T", "s", Q),
    ("<thought>T</thought><action>s</action><action_input>x</action_input>", "T", "s", "x"),
    (f"<think>T\nAction: no[1]</think>\n<tool_call>\n{CALL}\n</tool_call>", "T\nAction: no[1]", "s", Q),
    (f"T</think><tool_call>{CALL}", "T", "s", Q),
    ("<tool_call>\n<function=s>\n<parameter=q>\nx\n</parameter>\n</function>\n</tool_call>", None, "s", Q),
    ("<tool_call>s\n<arg_key>q</arg_key>\n<arg_value>x</arg_value>\n</tool_call>", None, "s", Q),
    ('<function=s>{"q": "x"}</function>', None, "s", Q),
    ('T\n<function_calls>\n<invoke name="s">\n<parameter name="q">x</parameter>\n</invoke>', "T", "s", Q),
    ("<tool>s</tool><tool_input>x", None, "s", "x"),
    (f"<functioncall> {CALL}", None, "s", Q),
    ('<use_mcp_tool><tool_name>s</tool_name><arguments>{"q": "x"}</arguments></use_mcp_tool>', None, "s", Q),
    ("THOUGHT: T\nACTION: s\nARGUMENT: x", "T", "s", "x"),
    ('T\ntool: s({"q": "x"})', "T", "s", Q),
    ("API-Request: [s(q='x')]", None, "s", Q),
    ('Thought: T\nAction:\n{"function_name": "s", "function_parms": {"q": "x"}}\nPAUSE', "T", "s", Q),
    ('{"thinking": "T", "next_goal": "G", "action": [{"s": {"q": "x"}}]}', "T", "s", Q),
    ("<think>T</think>\n<search> x </search>", "T", "search", "x"),
    ("T. <search> x </search>", "T.", "search", "x"),
    (f"[TOOL_CALLS] [{CALL}]", None, "s", Q),
    ('[TOOL_CALLS]s[ARGS]{"q": "x"}', None, "s", Q),
    ('<|python_tag|>{"name": "s", "parameters": {"q": "x"}}', None, "s", Q),
    ('T\n✿FUNCTION✿: s\n✿ARGS✿: {"q": "x"}', "T", "s", Q),
    (
        "[[ ## next_thought ## ]]\nT\n\n[[ ## next_tool_name ## ]]\ns\n\n"
        '[[ ## next_tool_args ## ]]\n{"q": "x"}\n\n[[ ## completed ## ]]',
        "T",
        "s",
        Q,
    ),
    ("Thought: T\nCode:\n```py\nprint(1)\n```<end_code>", "T", "code", "print(1)"),
    ("Thought: T\n<code>\nprint(1)\n</code>", "T", "code", "print(1)"),
    ("Thought: T\n<code>\nprint(1)\n", "T", "code", "print(1)"),
    ("T\n<execute>\nprint(1)\n</execute>", "T", "code", "print(1)"),
    ("THOUGHT: T\n\n```bash\nls\n```", "T", "code", "ls"),
    ("Think: T\n\nAct: bash\n\n```bash\nls /etc\n```", "T", "bash", "ls /etc"),
    ("T\nAction: Operation\n```sql\nSELECT 1;\n```", "T", "Operation", "SELECT 1;"),
    ("Thought: T\nAction: get_neighbors(m.0x1, film.actor)", "T", "get_neighbors", "m.0x1, film.actor"),
    ("THOUGHT: T\n ACTION: go to desk 1", "T", "go", "to desk 1"),
    ("ACTION: put mug 1 in/on shelf 2", None, "put", "mug 1 in/on shelf 2"),
    ("Thought: T\nAction: look around", "T", "look", "around"),
    ("Thought: T\nAction: focus on the red box", "T", "focus", "on the red box"),
    ("Thought: T\nAction: turn on lamp 1", "T", "turn", "on lamp 1"),
    ("<think>T</think><action>open fridge 1</action>", "T", "open", "fridge 1"),
    ("Thought:\nT\n\nAction:\nclick[Buy Now]", "T", "click", "Buy Now"),
    ("Thought: T\nAction: click [12]", "T", "click", "12"),
    ("Thought: T\nAction: type [12] [x] [1]", "T", "type", "[12] [x] [1]"),
    ("So my next action is ```click [12]```", "So my next action is", "click", "12"),
    ("Action: get_weather New York", None, "get_weather", "New York"),
    ("Action: search red shoes", None, "search", "red shoes"),
    ("<think>T</think><python>print(1)</python>", "T", "code", "print(1)"),
    ('Action: s(q="</think>")', None, "s", {"q": "</think>"}),
    ("search[red shoes]", None, "search", "red shoes"),
    ('思考：T\n行动：s\n行动输入：{"q": "x"}', "T", "s", Q),
    ("思考: T\n行动: 搜索[北京]", "T", "搜索", "北京"),
    ("思考：T。行动：搜索\n行动输入：北京", "T。", "搜索", "北京"),
]  # fmt: skip

# reply, thought, answer
ANSWERS = [
    ("Thought: T\nFinal: A", "T", "A"),
    ("Thought: T\nAction: finished(content='A')", "T", "A"),
    ('{"type": "output", "output": "A"}', None, "A"),
    ('{"step": "OUTPUT", "content": "A", "tool": null}', None, "A"),
    ('{"thinking": "T", "action": [{"done": {"text": "A", "success": true}}]}', "T", "A"),
    ("T\n<attempt_completion>\n<result>A</result>\n</attempt_completion>", "T", "A"),
    ("Thought 3: T\nAction 3: Finish[A]", "T", "A"),
    ("Thought: T\nAction: finish[]", "T", ""),
    ("Answer: A", None, "A"),
    ("Thought: T\nAnswer: A\nB", "T", "A\nB"),
    ("Thought: T\n**Final Answer:** A", "T", "A"),
    ("Thought: T\nAction: None\nFinal Answer: A", "T", "A"),
    ("Thought: T\nAction: None\nAction Input: None\nFinal Answer: A", "T", "A"),
    ("Thought: T\nAction: N/A\nA", "T", "A"),
    ("Thought: T\nAction: Final Answer: A", "T", "A"),
    ("Thought: T\nAction: Final Answer\nAction Input: A", "T", "A"),
    ("Thought: Do I need to use a tool? No\nAI: A", "Do I need to use a tool? No", "A"),
    ("```\nThought: T\nAnswer: A\n```", "T", "A"),
    ("Thought: T\nFinal Answer: Use this:\n```py\nf()\n```", "T", "Use this:\n```py\nf()\n```"),
    ("Thought: T\nFinal Answer: Plan\nAction: call Bob", "T", "Plan\nAction: call Bob"),
    ('Thought: T\nAction: finish(answer="A")', "T", "A"),
    ('{"type": "final", "answer": "A"}', None, "A"),
    ('```json\n{"action": "Final Answer", "action_input": "A"}\n```', None, "A"),
    ('{"thought": "T", "action": null, "final_answer": "A"}', "T", "A"),
    ('Action:\n{"name": "final_answer", "arguments": {"answer": "A"}}', None, "A"),
    ('{"thoughts": {"text": "T"}, "command": {"name": "task_complete", "args": {"reason": "A"}}}', "T", "A"),
    ('Action: Finish\nAction Input: {"return_type": "give_answer", "final_answer": "A"}', None, "A"),
    ("Think: T\n\nAct: answer(220)", "T", "220"),
    ("Think: T\n\nAct: finish", "T", ""),
    ('T\nAction: Answer\nFinal Answer: ["A"]', "T", '["A"]'),
    ("Thought: T\nAction: stop [A]", "T", "A"),
    ("<think>T</think>\n<answer> A </answer>", "T", "A"),
    ("<thought>T</thought><final_answer>A</final_answer>", "T", "A"),
    ("<thought>T</thought>\n<response>A</response>", "T", "A"),
    ("<think>T</think>\n\nA", "T", "A"),
    ("<think>\n\n</think>\n\nA", None, "A"),
    ("✿RETURN✿: A", None, "A"),
    ("思考：T\n最终答案：A", "T", "A"),
]  # fmt: skip

PROSE = [
    "Reasoning: it is cheaper.\nFinal: the blue one.",
    "Argument: cats are better.",
    "call: me (after five)",
    "Wrap it like so: <order_id>7</order_id>",
    'A pin is described as {"type": "output", "pin": 4} in the settings.',
    '{"type": "plan", "name": "Gold", "price": 9}',
    "",
    "The capital is Paris.",
    "We must take action: the deadline is near.",
    "Here is the plan.\n\nAction: Call the customer before noon.\nOwner: Sam",
    "1. **Action:** Cancel the booking\n2. **Refund:** $40",
    "Summary of the meeting\n- Action: review\n- Owner: Sam",
    "Genres you may like:\nAction: Die Hard, Speed\nComedy: Airplane!",
    "It prints:\n```text\n1\n```",
    "The format is:\n```\nThought: x\nAction: s[x]\n```",
    "Call <code>print()</code> to show it.",
    "Wrap calls in `<tool_call>` tags.",
    '{"name": "Ada", "age": 36}',
    '{"name": "s", "description": "Searches.", "parameters": {"type": "object"}}',
    'Your settings:\n```json\n{"name": "app", "version": 2}\n```',
    "Question: 1+1?\nAnswer: 2\nQuestion: 2+2?\nAnswer: 4",
    "Parameters: none\nInput: a list",
    "It is in the report [1]",
    "## Action\nWe recommend a refund.",
    "go to the front desk",
]

UNREADABLE = [
    "Thought: T\nAction: I will look it up on the web",
    "Thought: T\nAction: Search[cut sho",
    "Thought: T\nAction:",
    "Thought: T\nAction Input: x",
    '{"action": "s", "action_input": {"q": "cut sho',
    '<tool_call>{"name": "s", "argum',
    "<tool_call></tool_call>",
    "<think>cut sho",
]


@pytest.mark.parametrize(("reply", "thought", "name", "argument"), ACTIONS)
def test_an_action(reply, thought, name, argument):
    reading = read_reply(reply)
    assert (reading.outcome, reading.thought, reading.actions) == (
        "action",
        thought,
        [ParsedAction(name, argument)],
    )
    assert not reading.invented_observation


@pytest.mark.parametrize(("reply", "thought", "answer"), ANSWERS)
def test_an_answer(reply, thought, answer):
    reading = read_reply(reply)
    assert (reading.outcome, reading.thought, reading.answer) == ("final", thought, answer)
    assert not reading.actions and not reading.tentative


@pytest.mark.parametrize("reply", PROSE)
def test_prose_is_the_answer(reply):
    reading = read_reply(reply)
    assert (reading.outcome, reading.thought, reading.answer) == ("final", None, reply)


@pytest.mark.parametrize("reply", UNREADABLE)
def test_a_failed_attempt_to_act_is_unparsed(reply):
    reading = read_reply(reply)
    assert (reading.outcome, reading.actions, reading.tentative) == ("unparsed", [], False)


@pytest.mark.parametrize(
    ("reply", "cue"),
    [
        ("Thought: T", None),
        ('{"type": "plan", "plan": "T"}', None),
        (" T", "thought"),
        ("think: T", "action"),
        ("> think: T", None),
        ('{"thought": "T"}', None),
        ("Thought: T\nAction: None", None),
    ],
)
def test_a_thought_alone_waits_for_the_next_request(reply, cue):
    reading = read_reply(reply, cue)
    assert (reading.outcome, reading.thought, reading.tentative) == ("unparsed", "T", True)


@pytest.mark.parametrize(
    ("reply", "cue", "thought", "action"),
    [
        (" T\nAction: s\nAction Input: x", "thought", "T", ParsedAction("s", "x")),
        ("Thought: T\nAction: s[x]", "thought", "T", ParsedAction("s", "x")),
        (" Lookup[x]", "action", None, ParsedAction("Lookup", "x")),
        (" think[T]", "action", "T", ParsedAction("think", "T")),
        (" take mug 1 from desk 2", "action", None, ParsedAction("take", "mug 1 from desk 2")),
        ("inventory", "action", None, ParsedAction("inventory")),
        ("> go to desk 1", "action", None, ParsedAction("go", "to desk 1")),
    ],
)
def test_a_reply_continues_the_label_that_ended_the_prompt(reply, cue, thought, action):
    reading = read_reply(reply, cue)
    assert (reading.outcome, reading.thought, reading.actions) == ("action", thought, [action])


@pytest.mark.parametrize(
    ("reply", "action", "answer"),
    [
        ("<read_file>\n<q>x</q>\n</read_file>", ParsedAction("read_file", Q), None),
        ("Let me see.\n```python\nprint(1)\n```", ParsedAction("code", "print(1)"), None),
        (
            "```sh\nls\n```\nThis will list the files, so that I can pick one.",
            ParsedAction("code", "ls"),
            None,
        ),
        ('Thought: T\n<code>\nfinal_answer("A")\n</code>', ParsedAction("code", 'final_answer("A")'), "A"),
        ("Thought: T\n```py\nfinal_answer(f(x))\n```", ParsedAction("code", "final_answer(f(x))"), "f(x)"),
        ('{"tool": "s", "q": "x"}', ParsedAction("s", Q), None),
    ],
)
def test_what_the_loop_may_or_may_not_run_comes_with_an_answer(reply, action, answer):
    reading = read_reply(reply)
    assert reading.actions == [action]
    assert (reading.tentative, reading.answer) == (True, answer or reply)


@pytest.mark.parametrize(
    "reply",
    [
        "Action: a[1]\nAction: b[2]",
        "Action: a\nAction Input: 1\nAction: b\nAction Input: 2",
        '<tool_call>{"name": "a", "arguments": "1"}</tool_call>\n<tool_call>{"name": "b", "arguments": "2"}',
        '[{"name": "a", "args": "1"}, {"name": "b", "args": "2"}]',
        '[a("1"), b("2")]',
    ],
)
def test_several_calls(reply):
    assert read_reply(reply, offered={"a", "b"}).actions == [ParsedAction("a", "1"), ParsedAction("b", "2")]


def test_what_follows_an_invented_observation_did_not_happen():
    reading = read_reply(
        "Thought: T\nAction: s[x]\nObservation: 7\nThought: U\nAction: t[y]\nFinal Answer: 7"
    )
    assert (reading.thought, reading.actions, reading.answer) == ("T", [ParsedAction("s", "x")], None)
    assert reading.invented_observation


def test_the_tools_on_offer_settle_what_is_a_call():
    assert read_reply('lookup(q="x")').outcome == "final"
    assert read_reply('lookup(q="x")', offered={"lookup"}).actions == [ParsedAction("lookup", Q)]
    assert read_reply("<read>\n<q>x</q>\n</read>", offered={"read"}).actions == [ParsedAction("read", Q)]
    assert read_reply("Action: calc\n2+2", offered={"calc"}).actions == [ParsedAction("calc", "2+2")]
    assert read_reply("Action: respond[hi]").answer == "hi"
    assert read_reply("Action: respond[hi]", offered={"respond"}).actions == [ParsedAction("respond", "hi")]


def test_only_grammars_with_a_place_for_a_thought_expect_one():
    assert read_reply("Action: s[x]").expects_thought
    assert not read_reply(f"<tool_call>{CALL}</tool_call>").expects_thought
    assert not read_reply("<tool>s</tool><tool_input>x").expects_thought
    assert not read_reply("Paris.").expects_thought


def test_the_thought_beside_a_native_call():
    texts = ["Thought: T", " T\n", "<think>T</think>U", "<thinking>T</thinking>", " "]
    assert [bare_thought(text) for text in texts] == ["T", "T", "T", "T", None]
    assert split_reasoning("Close it with `</think>`.") == (None, "Close it with `</think>`.")


def test_finishing_calls():
    assert all(map(is_finish, ["Finish", "final_answer", "Final Answer"]))
    assert not any(map(is_finish, ["finish_order", "respond", ""]))
    inputs = ["A", {"answer": "A"}, {"x": "A"}, {"answer": ["é"]}, None]
    assert [finish_answer(value) for value in inputs] == ["A", "A", "A", '["é"]', ""]
