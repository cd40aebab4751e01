"""What text may leave the process, tested with canaries on the exported and the stored bytes."""

import contextlib
import hashlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loops import ask, native_loop, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._text.fit import CUT_MARK, cut, fit
from turnspan._text.redact import Redactor
from turnspan._text.sanitizer import Sanitizer

KEY = "sk-proj-" + "Ab3dE6gH9j" * 4
KINDS = ("thought", "action", "observation", "answer", "messages", "state")


@pytest.fixture
def everything_written(traced, capsys):
    turnspan.instrument(journal="journal", console=True)

    def read():
        exported = traced.exported_bytes()
        stored = b"".join(path.read_bytes() for path in Path("journal").rglob("*") if path.is_file())
        return exported + stored + capsys.readouterr().err.encode()

    return read


def test_a_secret_is_redacted_on_every_path_out(traced, everything_written):
    def lookup(order, api_key):
        if order == "raise":
            raise ValueError(f"bad key {KEY}")
        return {"password": "hunter2", "note": f"The session starts at 9. {KEY}"}

    replies = [call("lookup", f"Use {KEY}", order=order, api_key="hunter2") for order in ("7", "raise")]
    model = Model(*replies, call(KEY), Raw({"error": {"message": f"bad key {KEY}"}}, 401))
    client = model.client(api_key="hunter2", default_headers={"Authorization": "Bearer hunter2"})
    solve = turnspan.agent(prompt=KEY, state=lambda: {"token": "hunter2", "text": KEY})(native_loop)
    with turnspan.context(conversation_id=KEY, user_id=KEY), pytest.raises(Exception, match=KEY):
        solve(client, turnspan.tools({"lookup": lookup}), opening(KEY, KEY), model=KEY, stop=[KEY], user=KEY)

    written = everything_written()
    assert b"The session starts at 9." in written
    assert KEY[8:].encode() not in written
    assert b"hunter2" not in written
    assert "hunter2" in json.dumps(model.requests)


def test_text_is_redacted_before_it_is_hashed_and_cut(traced):
    result = "x " * 1010 + KEY + " 长" * 20_000
    native_loop(Model(call("lookup", order="7"), "Done.").client(), {"lookup": lambda order: result})

    spans = traced.spans()
    turn, whole = spans.turns[0], result.replace(KEY, "[REDACTED]").encode()
    assert (turn["react.observation.sha256"], turn["react.observation.bytes"]) == (
        hashlib.sha256(whole).hexdigest(),
        len(whole),
    )
    assert turn["react.observation.text"].endswith(CUT_MARK)
    assert 2040 < len(turn["react.observation.text"].encode()) <= 2048
    assert "长" in spans.chats[1]["gen_ai.input.messages"]
    assert b"sk-proj" not in traced.exported_bytes()


def test_personal_data_patterns_and_a_callable_are_opt_in(traced):
    text = f"ann@example.com ORD-77 Voldemort {KEY}"
    ask(Model(text).client(), "?")
    turnspan.instrument(
        redact="email", redact_patterns=r"ORD-\d+", redactor=lambda t: t.replace("Voldemort", "him")
    )
    ask(Model(text).client(), "?")

    assert [run["react.answer"] for run in traced.spans().runs] == [
        "ann@example.com ORD-77 Voldemort [REDACTED]",
        "[REDACTED] [REDACTED] him [REDACTED]",
    ]


def canary_loop(style):
    def lookup(order):
        if style == "raising":
            raise ValueError("canary-observation")
        return "canary-observation"

    def solve():
        step = "Thought: canary-thought\nAction: lookup[canary-action]"
        if style in ("native", "raising"):
            acting = Say(
                "canary-thought", call("lookup", order="canary-action").calls, reasoning="canary-thought"
            )
            model = Model(acting, Say("canary-answer", reasoning="canary-thought"))
            return native_loop(model.client(), turnspan.tools({"lookup": lookup}), opening("canary-messages"))
        client = Model(step, "Thought: canary-thought\nAnswer: canary-answer", "Bye.").client()
        if style == "growing":
            ask(client, "canary-messages\n")
            return ask(client, f"canary-messages\n{step}\nObservation: canary-observation\n") and None
        label = "Observation: " if style == "text" else ""
        return text_loop(client, f"{label}canary-observation", "Thanks.", messages=opening("canary-messages"))

    turnspan.agent(state=lambda: "canary-state")(solve)()


@pytest.mark.parametrize("style", ["native", "raising", "text", "bare", "growing"])
@pytest.mark.parametrize("left_out", KINDS)
def test_a_kind_left_out_is_absent_everywhere(everything_written, style, left_out):
    turnspan.instrument(content=[kind for kind in KINDS if kind != left_out])
    canary_loop(style)

    written = everything_written()
    assert [kind for kind in KINDS if f"canary-{kind}".encode() not in written] == [left_out]


@pytest.mark.parametrize(
    "variable",
    [("TURNSPAN_CONTENT", "none"), ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "NO_CONTENT")],
)
def test_with_no_content_the_numbers_names_and_hashes_stay(traced, everything_written, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    turnspan.instrument(full_history=True)
    canary_loop("raising")

    assert b"canary" not in everything_written()
    assert {"react.action.name", "react.observation.bytes", "react.turn.cost_usd"} <= traced.spans().turns[
        0
    ].attributes.keys()


def raising_loop():
    registry = turnspan.tools({"lookup": lambda order: {}[order]})
    with contextlib.suppress(KeyError):
        ask(Model(call("lookup", order="canary")).client(), "?")
        registry["lookup"]("canary")


@pytest.mark.parametrize(
    ("left_out", "loop"),
    [
        ("thought", lambda: text_loop(Model("Thought: canary\n\nIt has shipped.").client())),
        (
            "thought",
            lambda: text_loop(
                Model("Thought: canary\nAction:", "Hi.").client(), "Could not parse: Thought: canary"
            ),
        ),
        ("action", raising_loop),
        (
            "action",
            lambda: text_loop(Model('{"name": "tell canary", "args": {}}', "Hi.").client(), "Unknown tool"),
        ),
        (
            "observation",
            lambda: native_loop(
                Model(call("lookup", order="7"), "Hi.").client(),
                {
                    "lookup": turnspan.tool("lookup", returns={"additionalProperties": False})(
                        lambda order: {"canary": 1}
                    )
                },
            ),
        ),
    ],
)
@pytest.mark.parametrize("is_left_out", [True, False])
def test_a_kind_left_out_is_not_quoted_by_another(everything_written, left_out, loop, is_left_out):
    turnspan.instrument(content=[kind for kind in KINDS if kind != left_out or not is_left_out])
    turnspan.agent(loop)()

    assert (b"canary" in everything_written()) != is_left_out


def test_a_lone_surrogate_loses_nothing(traced):
    @turnspan.tool("half \ud83d")
    def half():
        raise ValueError("half an emoji \ud83d")

    with contextlib.suppress(ValueError):
        turnspan.agent("half \ud83d")(half)()

    spans = traced.spans()
    assert [span.status for span in spans] == ["half an emoji \ufffd"] * 2


@pytest.mark.parametrize("result", [lambda n: "长文 " * 3000, lambda n: 1 / 0])
def test_a_thousand_turns_stay_under_five_megabytes(traced, result):
    @turnspan.tool(requires=["orders:read"])
    def lookup(order):
        return result(order)

    @turnspan.agent(permissions=["orders:read"])
    def solve():
        client = Model(decide=lambda request: call("lookup", "Thinking. " * 50, order="7")).client()
        previous = None
        for number in range(1000):
            sent = [{"type": "function_call_output", "call_id": "c", "output": "result " * 500}]
            body = {"model": "gpt-4o", "input": sent, "previous_response_id": previous}
            previous = client.post("/responses", cast_to=object, body=body)["id"]
            with contextlib.suppress(ZeroDivisionError):
                lookup(str(number))

    with turnspan.context(conversation_id="c" * 32):
        solve()
    spans = traced.spans()
    assert sum(map(len, traced.receiver.bodies)) < 5_000_000
    assert (len(spans.turns), "react.thought" in spans.turns[0]) == (1000, True)
    last = spans.turns[-1]
    assert (last["react.content.dropped"], "react.thought" in last) == (True, False)
    assert (last["react.action.name"], last["react.turn.input_tokens"]) == ("lookup", 100)


ANY_TEXT = st.text(st.characters(), max_size=200)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(ANY_TEXT, inner),
    max_leaves=20,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(ANY_TEXT, st.integers(16, 300))
def test_any_text_comes_through_the_gate_encodable_and_within_its_limit(text, limit):
    clean = Sanitizer(Redactor(["secrets"])).text(f"{text} {KEY} {text}")
    short = cut(clean, limit)

    assert KEY not in clean
    assert len(short.encode()) <= limit
    assert short == clean or clean.startswith(short.removesuffix(CUT_MARK))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(JSON_VALUES, max_size=5), st.integers(128, 600))
def test_any_value_is_still_json_after_its_cut(value, limit):
    exported = fit("gen_ai.input.messages", Sanitizer(Redactor(["secrets"])).value(value), limit)

    assert len(exported.encode()) <= limit
    assert isinstance(json.loads(exported, parse_constant=pytest.fail), list)
