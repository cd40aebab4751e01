"""`show`, `runs` and the live terminal, on turns of several actions and runs of several agents."""

import re

import pytest
from support.loops import ask, native_loop, opening
from support.model import Model
from support.wire import Say, call

import turnspan


def plain(text):
    """The lines of a text, with their indentation, and without ids, times and runs of spaces."""
    text = re.sub(r"\b[0-9a-f]{32}\b|(?<=run )[0-9a-f]{8}\b", "ID", text)
    text = re.sub(r"[\d.]+ (ms|s)\b", "TIME", text)
    return [re.sub(r"(?<=[^\s│]) {2,}", " ", line) for line in text.splitlines()]


def agent(name, *replies, **tools):
    """A tool or a program that runs an agent, whose model gives these replies."""
    client = Model(*replies).client()
    return turnspan.agent(name)(lambda: native_loop(client, tools, opening(f"Ask {name}.")))


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_each_call_of_one_tool_has_its_own_result_time_and_error(folder, command, is_wrapped):
    def fetch(page):
        if page == "wiki":
            raise OSError("wiki is down")
        return f"text of {page}"

    turnspan.instrument(journal=folder, console=False)
    three = Say(None, [(None, "fetch", {"page": page}) for page in ("faq", "wiki", "blog")])
    agent("reader", three, "Done.", fetch=turnspan.tool(fetch) if is_wrapped else fetch)()
    turnspan.uninstrument()

    lines = plain(command("show", "--turn", 1).out)
    lines = [line.strip() for line in lines[lines.index("") + 2 :] if not line.startswith("  flag")]
    took = "· took TIME" if is_wrapped else "· took at most TIME"
    assert [line for line in lines if not line.startswith(("shown", "observation Error"))] == [
        *('action fetch {"page": "faq"}', "observation text of faq", took),
        *('action fetch {"page": "wiki"}', took),
        "· error OSError: wiki is down" if is_wrapped else "· error tool_error: Error: wiki is down",
        *('action fetch {"page": "blog"}', "observation text of blog", took),
    ]
    actions = command("show", "--json").json["turns"][0]["actions"]
    assert [each["result"] for each in actions[::2]] == ["text of faq", "text of blog"]
    assert [each["error_type"] for each in actions] == [None, "OSError" if is_wrapped else "tool_error", None]
    assert [each["seconds"] is not None for each in actions] == [is_wrapped] * 3


def test_a_question_is_not_called_a_prompt_and_packages_are_left_to_json(folder, command):
    turnspan.instrument(journal=folder, console=False)
    turnspan.agent("chat")(lambda: ask(Model("Paris.").client(), "Capital of France?"))()
    turnspan.uninstrument()

    assert [line for line in plain(command("show").out) if "France" in line] == [
        "  question Capital of France?"
    ]
    assert "pytest" not in command("show", "--full").out
    assert "pytest" in command("show", "--json").json["process"]["dependencies"]


def test_the_live_terminal_indents_nested_runs_below_what_began_them(capsys):
    turnspan.instrument(journal=False, console=True)
    clerk = turnspan.tool("clerk")(agent("clerk", "Found."))
    planner = agent("planner", call("clerk", "Delegate."), "Done.", clerk=clerk)
    turnspan.agent("crew")(lambda: planner())()

    assert [re.sub(r" · (gpt|TIME).*", "", line) for line in plain(capsys.readouterr().err)] == [
        "crew · run ID",
        "│  planner · run ID",
        "│  ├─ turn 1 begins",
        "│  │  reply Delegate.",
        "│  │  action clerk {}",
        "│  │  clerk · run ID",
        "│  │  ├─ turn 1",
        "│  │  │  answer Found.",
        "│  │  └─ final · 1 turn",
        "│  planner · run ID",
        "│  ├─ turn 1 ends",
        "│  │  thought Delegate.",
        "│  │  action clerk {}",
        "│  │  observation Found.",
        "│  ├─ turn 2",
        "│  │  answer Done.",
        "│  └─ final · 2 turns",
        "crew · run ID",
        "└─ final · 0 turns",
    ]
