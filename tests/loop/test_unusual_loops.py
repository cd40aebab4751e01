"""Loops that change provider, reject a structured answer, or act in YAML or a shell."""

import contextvars

import anthropic
import openai
import pytest
from support.loops import SYSTEM, ask, lookup, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._read.grammar import ParsedAction, read_reply


def outcomes(spans):
    return [turn["react.turn.outcome"] for turn in spans.turns], [r["react.run.outcome"] for r in spans.runs]


@pytest.mark.parametrize(
    ("steps", "call_id", "keeps_context"),
    [(0, "c1", True), (1, "c1", True), (1, "c1", False), (1, "new", True)],
)
def test_a_fallback_to_another_provider_stays_in_the_run(traced, steps, call_id, keeps_context):
    first = Model(*[Say(calls=[("c1", "lookup", {"order": "7"})])] * steps, Raw({}, 503))
    used = {"type": "tool_use", "id": call_id, "name": "lookup", "input": {"order": "7"}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": lookup("7")}
    exchange = [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]

    def fall_back():
        Model("Shipped.").client(anthropic.Anthropic).messages.create(
            model="claude", max_tokens=9, system=SYSTEM, messages=opening()[1:] + exchange * steps
        )

    def solve():
        try:
            native_loop(first.client())
        except openai.APIError:
            fall_back() if keeps_context else contextvars.Context().run(fall_back)

    solve()
    assert outcomes(traced.final_spans()) == (["action"] * steps + ["final"], ["final"])


@pytest.mark.parametrize("wrap", [lambda loop: loop, turnspan.agent], ids=["inferred", "wrapped"])
class TestARejectedStructuredAnswer:
    def retry(self, name, **options):
        client, messages = Model(call(name, age=-1), call(name, age=30)).client(), opening()
        for _ in range(2):
            reply = client.chat.completions.create(model="m", messages=messages, tools=offer(name), **options)
            message = reply.choices[0].message
            complaint = "1 validation error for age: it must be above 0"
            messages += [
                message,
                {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": complaint},
            ]

    def test_in_a_finishing_call(self, traced, wrap):
        wrap(self.retry)("final_result")

        assert outcomes(spans := traced.final_spans()) == (["action", "final"], ["final"])
        assert "above 0" in spans.turns[0]["react.observation.text"]
        assert "tool_error" in spans.turns[0].flags

    def test_in_a_forced_call(self, traced, wrap):
        wrap(self.retry)("Person", tool_choice={"type": "function", "function": {"name": "Person"}})

        assert outcomes(traced.final_spans())[1] == ["final"]

    @pytest.mark.parametrize("key", ["age", "answer"])
    def test_in_json(self, traced, wrap, key):
        model = Model(f'{{"{key}": -1}}', f'{{"{key}": 30}}')
        wrap(text_loop)(model.client(), "Validation feedback: it must be above 0.")

        assert outcomes(traced.final_spans()) == (["unparsed", "final"], ["final"])


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        *[(closing, "final") for closing in ("submit", "submit 'flag{x}'", "rm a.py && submit", "exit")],
        *[(other, "unfinished") for other in ("ls", "submit = 1", "stop server", "for a in b; do\nc\ndone")],
    ],
)
@pytest.mark.parametrize("form", ["Next.\n```\n%s\n```", "Next.\n<command>\n%s\n</command>"])
def test_a_closing_command_ends_the_run(traced, form, command, outcome):
    messages = opening(system="Run one shell command at a time, in a fence or in <command> tags.")
    text_loop(Model(form % "ls", form % command).client(), "setup.py", messages=messages)

    assert outcomes(traced.final_spans()) == (["action", "action"], [outcome])


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("action: find # or answer\nterm: 'a: b'\nmost: 3", [{"term": "a: b", "most": 3}]),
        (
            "tool: find\nparams:\n  code: |\n    if a:\n      b\n  all: true",
            [{"code": "if a:\n  b", "all": True}],
        ),
        ('action:\n  name: find\n  args: {"day": 2}', [{"day": 2}]),
        (
            "actions:\n- tool: find\n  args:\n    in:\n      - a\n      - 2024-01-02\n- tool: find",
            [{"in": ["a", "2024-01-02"]}, None],
        ),
        ("name: build\non: push\nsteps:\n  - action: checkout", []),
    ],
)
def test_calls_in_yaml(body, inputs):
    assert read_reply(f"```yaml\n{body}\n```").actions == [ParsedAction("find", each) for each in inputs]


def test_a_loop_in_yaml_that_puts_its_notes_in_one_prompt_is_one_run(traced):
    steps = [f"action: find\nterm: tides at {port}" for port in ("Dover", "Calais")]
    steps.append("action: answer\nanswer: At noon.")
    client = Model(*[f"```yaml\nplan: |\n  Next.\n{step}\n```" for step in steps]).client()

    def solve():
        for notes in ("none", "tides at Dover: 12", "tides at Dover: 12\ntides at Calais: 13"):
            ask(client, f"When is high tide?\nNotes: {notes}\nReply in YAML.")

    solve()
    assert outcomes(spans := traced.final_spans()) == (["action", "action", "final"], ["final"])
    assert (spans.turns[0]["react.thought"], spans.turns[2]["react.answer"]) == ("Next.", "At noon.")


def test_yaml_that_the_loop_returns_is_the_answer(traced):
    ask(Model("```yaml\naction: allow\nport: 22\n```").client(), "Write a firewall rule.")

    assert outcomes(traced.final_spans()) == (["final"], ["final"])


def test_an_unwrapped_tool_is_never_too_slow(traced):
    turnspan.instrument(flags={"tool_timeout": 1e-9})
    native_loop(Model(call("lookup", order="7"), "Shipped.").client())

    assert not traced.final_spans().turns[0].flags
