"""What a loop sends back: observations, growing prompts and cues."""

import pytest

from turnspan._read.grammar import has_labels, read_cue, read_growth, read_observations

REPLY = "Thought: T\nAction: s[x]"


@pytest.mark.parametrize(
    "message",
    [
        "Observation: O",
        "observation 12:\r\nO\r\n",
        "**Observation:** O",
        "API output: O",
        "工具返回结果：O",
        "观察: O",
        "<tool_response>\nO\n</tool_response>",
        "<observation>O</observation>",
        "\n\n<information>O</information>\n\n",
        "Call id: call_1\nObservation:\nO",
        "The output of the OS:\n\nO",
        "Command google returned: O",
        "EXECUTION RESULT of [bash]:\nO",
        "Action_Response: O",
        "## Observation\nO",
        "[read_file for 'a.py'] Result:\nO",
        "```tool_output\nO\n```",
        "tool_result(O)",
        '{"type": "observation", "observation": "O"}',
        '{"step":"observe","output":"O"}\n',
        "✿RESULT✿: O",
        "Observation: O\nThought:",
        "TOOL RESPONSE: \n---------------------\nO\n\nUSER'S INPUT\n--------------------\n\nGo on.",
    ],
)
def test_a_marked_observation(message):
    assert read_observations(message) == (["O"], True)


@pytest.mark.parametrize("message", ["", "You see a desk.", '{"result": 1}', "My observation: it is late."])
def test_a_bare_observation_is_kept_whole(message):
    assert read_observations(message) == ([message], False)


def test_one_message_may_answer_several_calls():
    message = "<tool_response>a</tool_response>\n<tool_response>b</tool_response>"
    assert read_observations(message) == (["a", "b"], True)


@pytest.mark.parametrize(
    ("added", "reply", "observation"),
    [
        (f"{REPLY}\nObservation: O\nThought: ", REPLY, "O"),
        (" T\nAction 1: s[x]\nObservation 1: O\nP\nThought 2:", " T\nAction 1: s[x]", "O\nP"),
        ("Thought: T\nAction: s\nAction Input: {'q': 1}\nObservation: O", 'Action: s({"q":1})', "O"),
        (f"{REPLY}\nObservation: O", f"{REPLY}\nObservation: invented", "O"),
        (f"{REPLY}\nObservation: invented\nObservation: O", f"{REPLY}\nObservation: invented", "O"),
        (f"{REPLY}\nObservation: O", f"{REPLY}\nObservation:", "O"),
        (f"{REPLY}\nObserv\nObservation: O", f"{REPLY}\nObserv", "O"),
        (f"{REPLY}\nObservation: O", f"<think>U</think>{REPLY}", "O"),
        (" go to desk 1\nYou see a mug.\n>", "go to desk 1", "You see a mug."),
        (" click[a]\nObservation: O\n\nAction:", "click[a]", "O"),
        ("<search>x</search>\n\n<information>O</information>\n\n", "<search>x</search>", "O"),
        ("<search>x</search>\n\n<information>O</information>\n\n", "<search>x", "O"),
        ("<tool_input>x</tool_input><observation>O</observation>", "<tool_input>x", "O"),
        ("\nObservation: O", REPLY, "O"),
        (f"{REPLY}\nObservation: \nThought:", REPLY, ""),
        (" T\nAction 1:", "T", None),
        ("", REPLY, None),
    ],
)  # fmt: skip
def test_the_observation_in_a_growing_prompt(added, reply, observation):
    assert read_growth(added, reply) == observation


@pytest.mark.parametrize(
    ("prompt", "cue"),
    [
        ("Question: why?\nThought:", "thought"),
        ("Q\nThought 12: \n", "thought"),
        ("Q\n**Thought:**", "thought"),
        ("问题\n思考：", "thought"),
        ("Q\nAction 1:", "action"),
        ("You see a desk.\n>", "action"),
        ("Describe this transaction:", None),
        ("Here is what I thought:", None),
        ("Please confirm the following action:", None),
        ("", None),
    ],
)
def test_the_label_that_a_prompt_ends_in(prompt, cue):
    assert read_cue(prompt) == cue


def test_labels_are_noticed_wherever_they_stand():
    assert all(map(has_labels, [REPLY, "So far. Thought 2: x", "```\nAction: s\n```", "<think>x", "思考：x"]))
    assert not any(map(has_labels, ["Hello.", "Note: at 9:30", "<b>hi</b>", "Last transaction: $4"]))
