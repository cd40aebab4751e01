import json
import random

import pytest
from support.loops import LOOKUP, SYSTEM, ask, native_loop, offer, opening
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._deliver.journal import process
from turnspan._offline import cli
from turnspan._offline.diff.text import Difference, show


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        status = cli.main(list(words))
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def diff(command):
    """Compares the two runs that are not nested."""

    def diff(*words):
        turnspan.uninstrument()
        runs = json.loads(command("runs", "--json", "--agent", "solve")[1])
        status, printed = command("diff", runs[1]["run_id"], "last", *words)
        return status, json.loads(printed) if "--json" in words else printed

    return diff


def record(*replies, prompt=None, version="1", found="shipped", content="all", ids="a", **options):
    turnspan.instrument(journal=".turnspan", console=False, content=content)
    replies = [
        Say(r.text, [(f"{ids}{n}{at}", *c[1:]) for at, c in enumerate(r.calls)]) if isinstance(r, Say) else r
        for n, r in enumerate(replies or (call("lookup", order="7"), "It has shipped."))
    ]

    @turnspan.agent(prompt=prompt)
    def solve():
        lookup = turnspan.tool("lookup", version=version)(lambda order: f"{order} {found}")
        return native_loop(Model(*replies).client(), {"lookup": lookup}, **options)

    solve()


def test_runs_that_differ_only_in_call_ids_are_the_same(diff):
    calls = [(None, "lookup", {"order": order}) for order in "78"]
    record(Say(calls=calls), "Done.")
    record(Say(calls=calls), "Done.", ids="b")
    status, printed = diff()
    assert status == 0
    assert "The runs do not part" in printed
    assert "The setup is the same" in printed


def test_the_first_turn_that_differs_and_the_totals(diff):
    record(call("lookup", order="7"), call("lookup", order="8"), "Done.")
    record(call("lookup", order="7"), call("lookup", order="9"), call("lookup", order="8"), "Done.", ids="b")
    status, found = diff("--json")
    assert (status, found["same"], found["parting"]["turn"], found["setup"]) == (1, False, 2, [])
    assert found["parting"]["differences"] == [
        {"what": "actions", "a": 'lookup {"order": "8"}', "b": 'lookup {"order": "9"}'},
        {"what": "observation", "a": "8 shipped", "b": "9 shipped"},
    ]
    assert [(found[side]["turns"], found[side]["input_tokens"]) for side in "ab"] == [(3, 300), (4, 400)]
    assert found["b"]["cost_usd"] == pytest.approx(found["a"]["cost_usd"] * 4 / 3)
    assert ["input", "tokens", "300", "400", "+100"] in [line.split() for line in diff()[1].splitlines()]


def test_a_reworded_thought_does_not_hide_where_the_actions_differ(diff):
    record(call("lookup", "I will look.", order="7"), "Done.")
    record(call("lookup", "Let me look.", order="7"), call("lookup", order="8"), "Done.")
    printed = diff()[1]
    assert "The runs part at turn 1." in printed
    assert 'Their actions first differ at turn 2.\n\nactions:\n- (none)\n+ lookup {"order": "8"}' in printed


def test_every_part_of_the_setup(diff, monkeypatch):
    monkeypatch.setattr(process, "_dependencies", lambda: {"openai": "1.0", "rich": "2"})
    record(prompt="Be brief, {name}.", temperature=0)
    turnspan.uninstrument()
    monkeypatch.setattr(process, "_dependencies", lambda: {"openai": "1.1"})
    tools = [LOOKUP, *offer("refund")]
    record(prompt="Be brief {name}.", temperature=1, seed=3, model="gpt-4.1", version="2", tools=tools)
    status, printed = diff()
    assert status == 1
    for line in (
        "The runs do not part",
        "prompt template, line 1, column 9 (',' was removed):",
        "model: gpt-4o -> gpt-4.1",
        "parameter temperature: 0 -> 1",
        "parameter seed: (none) -> 3",
        "tools on offer: lookup -> lookup, refund",
        "version of lookup: 1 -> 2",
        "package openai: 1.0 -> 1.1",
        "package rich: 2 -> (none)",
    ):
        assert line in printed


def test_a_template_filled_in_otherwise_can_be_ignored(diff):
    for day in ("Monday", "Friday"):
        record(prompt="Today is {day}.", messages=opening(system=f"{SYSTEM} Today is {day}."))
    assert [found["what"] for found in diff("--json")[1]["setup"]] == ["system text"]
    assert diff("--ignore", r"\w+day\.")[0] == 0


def test_without_content_sizes_and_hashes_still_tell(diff):
    record(content="none", temperature=0)
    record(found="lost", messages=opening(system="Another."), temperature=0, user="ann")
    found = diff("--json")[1]
    assert [each["what"] for each in found["parting"]["differences"]] == ["observation's bytes"]
    assert [(each["what"], each["a"][:7]) for each in found["setup"]] == [("prompt", "sha256 ")]
    assert "thought" in found["not_compared"]


def test_nested_runs_are_compared_too(diff):
    turnspan.instrument(journal=".turnspan", console=False)
    for reply in ("Yes.", "No."):
        expert = turnspan.agent("expert")(ask)
        turnspan.agent("solve")(lambda: expert(Model(reply).client(), "Well?") and "Done.")()  # noqa: B023
    status, printed = diff()
    assert status == 1
    assert "Nested runs of expert differ: turnspan diff " in printed


def test_recorded_text_cannot_drive_the_terminal(diff):
    record(found="fine", model="a")
    record(found="\x1b[2J\u202egone", model="b\x1b]0;x\x07", extra_body={"k\x1b\n": 1})
    printed = diff()[1]
    assert "\\x1b[2J\\u202egone" in printed
    assert printed.replace("\n", "").isprintable()


def test_a_run_that_does_not_exist(command):
    record()
    turnspan.uninstrument()
    status, printed = command("diff", "last", "zzz")
    assert status == 2
    assert "'zzz'" in printed


def test_one_changed_character_is_pointed_at_wherever_it_is():
    chance = random.Random(8)
    for _ in range(200):
        lines = ["".join(chance.choices("ab ,", k=chance.choice((30, 99, 5000)))) for _ in range(5)]
        row = chance.randrange(5)
        column = chance.randrange(len(lines[row]))
        changed = [*lines[:row], lines[row][:column] + "X" + lines[row][column + 1 :], *lines[row + 1 :]]
        heading, *shown = show(Difference("text", "\n".join(lines), "\n".join(changed)))
        assert f"line {row + 1}, column {column + 1} " in heading
        at = next(at for at, line in enumerate(shown) if line.startswith("+"))
        assert shown[at].index("X") == shown[at + 1].index("^")
        assert max(map(len, shown)) <= 100


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ("a b ", "' ' was added"),
        ("a b\n", "'\\n' was added"),
        ("a\u200b b", "U+200B"),
        ("\u0430 b", "U+0430"),
    ],
)
def test_changes_that_cannot_be_seen_are_named(after, said):
    assert said in show(Difference("text", "a b", after))[0]
