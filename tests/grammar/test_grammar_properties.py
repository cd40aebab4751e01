"""What holds for any text, and for any turn written in a known grammar."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from turnspan._read import grammar
from turnspan._read.grammar import ParsedAction, read_growth, read_reply

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)

PIECES = [
    *("Thought:", "Action:", "Action Input:", "Observation:", "Final Answer:", "\nAction: ", "Thought: T\n"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<action>", "<code>", "<answer>", "<function=s>"),
    *("<arg_key>", "<observation>", "</s>", "<s>", "```", "```py\n", "**", "行动：", "✿ARGS✿"),
    *('{"action": ', '{"type": ', '"name": "s"', '"args": ', '{"thought": ', "None", "finish", "PAUSE"),
    *("final_answer(", "go to desk 1", "[TOOL_CALLS]", "1e999", "\\u", "] [", "actİon:", "anſwer:"),
    "### Thought\n",
    *"\n\r \"'\\:=,{}[]()<>`s1\ud83d",
]  # fmt: skip
awkward = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)
sentences = st.lists(st.sampled_from(["look", "Zoë's", "42", "(it)", "北京", "a,", "b."]), min_size=1).map(
    " ".join
)
names = st.sampled_from(["search", "get_order", "db.query", "Wiki-2", "搜索"])
arguments = st.dictionaries(st.sampled_from(["q", "id", "name"]), awkward | st.integers(), min_size=1)


def keywords(values):
    return ", ".join(f"{key}={value!r}" for key, value in values.items())


WRITERS = [
    lambda t, n, a: f"Thought: {t}\nAction: {n}\nAction Input: {json.dumps(a)}",
    lambda t, n, a: f"**Thought 2:** {t}\r\n**Action 2:** {n}({keywords(a)})",
    lambda t, n, a: f"思考：{t}\n行动：{n}\n行动输入：{a!r}",
    lambda t, n, a: json.dumps({"thought": t, "action": n, "action_input": a}, indent=1),
    lambda t, n, a: f"{t}\n```json\n{json.dumps({'name': n, 'args': a})}\n```",
    lambda t, n, a: (
        f"<think>{t}</think>\n<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>"
    ),
]


@seeded
@given(awkward, awkward, st.sampled_from([None, "thought", "action"]), st.sampled_from([(), ("s", "s 1")]))
def test_any_text_gets_a_consistent_reading(text, other, cue, offered):
    reading = read_reply(text, cue, offered)
    assert bool(reading.actions) == (reading.outcome == "action")
    assert isinstance(reading.answer, str) == (reading.outcome == "final" or reading.tentative)
    assert all(action.name for action in reading.actions)
    assert all(observation in text for observation in grammar.read_observations(text)[0])
    assert isinstance(read_growth(text + other, text), str | None)
    assert grammar.read_cue(text) in (None, "thought", "action")
    assert grammar.bare_thought(text) != ""


@seeded
@given(st.sampled_from(WRITERS), sentences, names, arguments)
def test_a_turn_is_read_back_whatever_its_arguments_hold(write, thought, name, values):
    reading = read_reply(write(thought, name, values))
    values = json.loads(json.dumps(values))
    assert (reading.thought, reading.actions) == (thought, [ParsedAction(name, values)])


@seeded
@given(st.sampled_from(WRITERS), sentences, sentences)
def test_an_appended_observation_is_read_back(write, thought, observation):
    reply = write(thought, "search", {"q": "x"})
    assert read_growth(f"{reply}\nObservation: {observation}\nThought:", reply) == observation


@seeded
@given(st.lists(sentences, min_size=1).map("\n".join))
def test_prose_is_never_an_action(text):
    assert read_reply(text) == grammar.Reading("final", answer=text)
