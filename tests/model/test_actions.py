import json
import re
from pathlib import Path

import pytest
from review.auditing import command, recording, solve
from support.loops import offer, opening
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._model import names
from turnspan._model.actions import MOST_ACTION_NAMES, tool_use_of
from turnspan._model.entries import SpanData
from turnspan._offline.audit.facts import facts_of, kinds_of
from turnspan._offline.journal.reader import Journal
from turnspan._offline.judge.window import windows
from turnspan.testing import Capture, replay

ASKED = ["first", "second", "third"]


def last_run():
    with Journal(Path("journal")) as journal:
        return journal.run("last")


def asking(*calls):
    return Say(calls=[(None, name, arguments) for name, arguments in calls])


def run_some(reply, tools, positions):
    """An agent that runs only the reply's calls at `positions`, in that order, and then answers."""

    @turnspan.agent("picky")
    def loop():
        client, messages = Model(reply, "Done.").client(), opening()
        options = {"model": "gpt-4o", "messages": messages, "tools": offer(*tools)}
        messages.append(message := client.chat.completions.create(**options).choices[0].message)
        for wanted in (message.tool_calls[position] for position in positions):
            result = tools[wanted.function.name](**json.loads(wanted.function.arguments))
            messages.append({"role": "tool", "tool_call_id": wanted.id, "content": result})
        return client.chat.completions.create(**options).choices[0].message.content

    return loop()


def out_of_order():
    """Asked for first, second and third, the loop runs second, then first, which calls inner."""

    @turnspan.tool
    def inner():
        return "from inner"

    @turnspan.tool
    def first(n):
        return f"one, {inner()}"

    @turnspan.tool
    def second(n):
        return "two"

    reply = asking(("first", {"n": 1}), ("second", {"n": 2}), ("third", {"n": 3}))
    run_some(reply, {"first": first, "second": second, "third": None}, [1, 0])


def test_each_result_is_printed_under_its_own_action(capsys):
    turnspan.instrument(journal="journal")
    out_of_order()
    turnspan.uninstrument()

    for printed in (capsys.readouterr().err, command(capsys, "show")[1]):
        assert re.findall(r"(?m)^│?  (action|observation) +(.*)", printed) == [
            ("action", 'first {"n": 1}'),
            ("observation", "one, from inner"),
            ("action", 'second {"n": 2}'),
            ("observation", "two"),
            ("action", 'third {"n": 3}'),
        ]


def test_every_reader_gives_the_actions_that_the_span_lists(capsys, monkeypatch):
    monkeypatch.setenv("TURNSPAN_JOURNAL", "journal")
    with Capture() as captured:
        solve("Nothing to do.", name="picky")
        out_of_order()
    run = last_run()
    turn = run.turns[0]
    assert list(turn.span.attributes[names.ACTION_NAMES]) == ASKED

    assert captured.runs[1].tools == ASKED
    captured.runs[1].assert_called("third", n=3)
    with pytest.raises(AssertionError, match=r"inner was called \(turn 1\)"):
        captured.runs[1].assert_not_called("inner")

    shown = command(capsys, "show", "--turn", "1")[1]
    assert re.findall(r"^  (action|· inner call|· result) +(.*)", shown, re.MULTILINE) == [
        ("action", 'first {"n": 1}'),
        ("· inner call", "inner {}"),
        ("action", 'second {"n": 2}'),
        ("action", 'third {"n": 3}'),
        ("· result", "none was seen"),
    ]
    assert re.findall(r"^  action +(\w+)", command(capsys, "show", "--full")[1], re.MULTILINE) == ASKED

    as_json = json.loads(command(capsys, "show", "--json")[1])["turns"][0]
    span_ids = {each["name"]: each["span_id"] for each in as_json["calls"]}
    assert [action["name"] for action in as_json["actions"]] == ASKED
    assert [action["span_id"] for action in as_json["actions"]] == [
        span_ids.get(f"execute_tool {name}") for name in ASKED
    ]
    assert [inner["name"] for inner in as_json["actions"][0]["inner_calls"]] == ["inner"]

    audited = facts_of(turn, kinds_of(run)).actions
    assert [action.name for action in audited] == ASKED
    assert [action.observation for action in audited] == ["one, from inner", "two", None]

    assert [action["tool"] for action in next(windows(run)).judged["actions"]] == ASKED

    command(capsys, "report", "last", "-o", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert re.findall(r'<dt class="opens">([\w ]+)</dt>.*?<code class="tool">(\w+)', page, re.DOTALL) == [
        ("Action", "first"),
        ("Inner call", "inner"),
        ("Action", "second"),
        ("Action", "third"),
    ]

    compared = json.loads(command(capsys, "diff", captured.runs[0].id, run.id, "--json")[1])
    (difference,) = compared["first_other_action"]["differences"]
    assert difference["b"].splitlines() == ['first {"n": 1}', 'second {"n": 2}', 'third {"n": 3}']

    with pytest.raises(ValueError, match=": third is not wrapped"), replay(run.id, journal="journal"):
        out_of_order()
    with replay(run.id, journal="journal", allow_unwrapped=True):
        out_of_order()


@pytest.mark.parametrize(
    ("content", "positions", "results"),
    [
        ("all", [2, 1, 0], ["got a", "got b", "got c"]),
        ("all", [2], [None, None, "got c"]),
        # With no reply in the record, the first is still known by its input.
        ("action,observation", [1, 2, 0], ["got a", "got b", "got c"]),
    ],
)
def test_calls_of_one_tool_keep_their_own_results_whatever_order_they_ran_in(content, positions, results):
    @turnspan.tool
    def lookup(order):
        return f"got {order}"

    with recording(content=content):
        run_some(asking(*(("lookup", {"order": order}) for order in "abc")), {"lookup": lookup}, positions)
    actions = last_run().turns[0].actions
    assert [json.loads(action.input)["order"] for action in actions] == ["a", "b", "c"]
    assert [action.result for action in actions] == results


def test_no_input_is_taken_from_the_reply_when_actions_are_not_recorded():
    with recording(content="messages,observation"):
        run_some(asking(("first", {"n": 1}), ("second", {"n": 2})), {"first": str, "second": str}, [])
    assert [action.input for action in last_run().turns[0].actions] == [None, None]


def test_actions_beyond_those_that_the_span_has_room_for_are_kept():
    count = MOST_ACTION_NAMES + 2
    with recording():
        solve(asking(*(("echo", {"n": n}) for n in range(count))), "Done.", echo=lambda n: f"said {n}")
    turn = last_run().turns[0]
    assert len(turn.span.attributes[names.ACTION_NAMES]) == MOST_ACTION_NAMES
    assert [action.result for action in turn.actions] == [f"said {n}" for n in range(count)]


def test_a_tool_that_takes_the_answer_is_no_action_but_is_still_seen(capsys, monkeypatch):
    @turnspan.tool
    def final_answer(answer):
        return answer

    @turnspan.agent
    def loop():
        client = Model(call("final_answer", answer="42")).client()
        client.chat.completions.create(model="gpt-4o", messages=opening(), tools=offer("final_answer"))
        return final_answer("42")

    monkeypatch.setenv("TURNSPAN_JOURNAL", "journal")
    with Capture() as captured:
        loop()
    assert last_run().turns[0].actions == []
    assert captured.run.tools == ["final_answer"]
    assert re.search(r"^  tool call +final_answer ", command(capsys, "show")[1], re.MULTILINE)


def test_an_inner_call_is_found_under_another_librarys_span_and_never_guessed():
    def tool(name, span_id, parent_id, start, end):
        return SpanData("tool", name, 1, span_id, parent_id, start, end, attributes={names.TOOL_NAME: name})

    turn = SpanData("turn", "turn", 1, 1, None, 0, 100, attributes={names.ACTION_NAMES: ("a", "b")})
    foreign = 99
    spans = [
        tool("deeper", 5, 4, 12, 13),
        tool("only_in_a", 4, foreign, 11, 14),
        tool("in_either", 6, foreign, 31, 32),
        tool("a", 2, 1, 10, 40),
        tool("b", 3, 1, 30, 50),
    ]
    actions, others = tool_use_of(turn, spans)
    assert [[inner.name for inner in action.inner_calls] for action in actions] == [
        ["only_in_a", "deeper"],
        [],
    ]
    assert [other.name for other in others] == ["in_either"]
