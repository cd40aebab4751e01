"""`stats` counts every action of a turn, and a prompt's hash is a filter."""

import itertools

import pytest
from journal.handmade import SECOND, Story, record
from support.loops import ask, native_loop, offer, opening
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._model import names
from turnspan._model.hashing import sha256
from turnspan._offline.printing.tables import iso_time

START = 1_700_000_000 * SECOND
SPENT = ("input_tokens", "output_tokens", "cost_usd")


def record_two_calls(folder, tools, **settings):
    both = Say(calls=[*call("count").calls, *call("fetch").calls])
    turnspan.instrument(journal=folder, console=False, **settings)
    turnspan.agent(native_loop)(Model(both, "Sorry.").client(), tools, opening(), offer(*tools))
    turnspan.uninstrument()


def by_name(command, *words):
    return {group["name"]: group for group in command("stats", "--json", *words).json}


@pytest.mark.parametrize("content", ["all", "none"])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_each_action_has_its_own_row_error_and_time(folder, command, is_wrapped, content):
    tools = {"count": lambda: "3", "fetch": lambda: "Error: the wiki is down"}
    if is_wrapped:
        tools = {name: turnspan.tool(name)(tool) for name, tool in tools.items()}
    record_two_calls(folder, tools, content=content)
    groups = by_name(command)
    assert {name: group["errors"] for name, group in groups.items()} == {"(final)": 0, "count": 0, "fetch": 1}
    assert (groups["fetch"]["p50_seconds"] is not None) is is_wrapped
    assert list(by_name(command, "--tool", "fetch")) == ["fetch"]
    (prompt,) = by_name(command, "--by", "prompt").values()
    assert (prompt["begins"] is None) is (content == "none")


def test_the_actions_add_up_and_a_tools_model_call_is_its_own(folder, command):
    fetch = turnspan.tool("fetch")(lambda: str(ask(Model("Thirty days.").client(), "Shorten this page.")))
    record_two_calls(folder, {"count": lambda: "3", "fetch": fetch})
    groups, (run,) = by_name(command), by_name(command, "--by", "agent").values()
    for figure in SPENT:
        assert sum(group[figure] for group in groups.values()) == pytest.approx(run[figure])
        assert groups["fetch"][figure] > 2 * groups["count"][figure] > 0


def with_two_prompts():
    second = {names.PROMPT_HASH: sha256("b")}
    return Story(prompt="a", start=START).turn().turn(tool="refund", attributes=second).end()


def test_a_run_matches_any_prompt_that_it_used(folder, command):
    record(folder, both := with_two_prompts(), Story(prompt="a").turn().end())
    chosen = ("--prompt", sha256("b")[:12].upper())
    assert [run["run_id"] for run in command("runs", "--json", *chosen).json] == [both.id]
    assert [run["run_id"] for run in command("audit", "--json", *chosen).json] == [both.id]
    assert len(command("search", "ok", "--json", *chosen).json) == 1
    assert list(by_name(command, *chosen)) == ["refund"]
    assert by_name(command, "--by", "model", *chosen)["gpt-4o"]["count"] == 1
    runs = {name: group["runs"] for name, group in by_name(command, "--by", "prompt").items()}
    assert runs == {sha256("a"): 2, sha256("b"): 1}


@pytest.mark.parametrize("name", ["runs", "stats", "audit", "profile"])
def test_a_bad_prompt_is_an_error(folder, command, name):
    twin = next(text for text in map(str, itertools.count()) if sha256(text)[0] == sha256("a")[0])
    record(folder, Story(prompt="a").turn().end(), Story(prompt=twin).turn().end())
    causes = {"*": "not the start", "": "not the start", "0" * 12: "fits no", sha256("a")[0]: "fits 2"}
    for word, cause in causes.items():
        printed = command(name, "--prompt", word)
        assert (printed.status, cause in printed.err) == (2, True)


def test_a_prompt_is_given_with_its_first_use_and_how_it_begins(folder, command):
    prompt = "Be \x1b[2Jkind.\n" + "Really. " * 500
    record(folder, Story(prompt=prompt).turn().end(), Story(prompt=prompt, start=START).turn().end())
    (group,) = by_name(command, "--by", "prompt", "--since", "1d").values()
    assert (group["count"], group["first_seen"], group["begins"]) == (1, iso_time(START), prompt[:200])
    last = command("stats", "--by", "prompt").out.splitlines()[-1]
    assert last.startswith(f"{sha256(prompt)[:12]}  2023-11-1") and r"Be \x1b[2Jkind." in last
    assert len(last) <= 120
