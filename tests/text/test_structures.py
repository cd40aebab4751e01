"""Secrets in lists, dicts and the pieces of a stream. All of them are made up."""

import contextlib
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnspan
from turnspan._text.messages import sanitized
from turnspan._text.redact import MASK, Redactor
from turnspan._text.sanitizer import Sanitizer

SECRET = "Hb4tWq9Zc2Lp7Vx5"
KEY_FILE = ["-----BEGIN RSA PRIVATE KEY-----", SECRET * 4, SECRET, "-----END RSA PRIVATE KEY-----"]
SPLIT = ["Try sk-", "proj-" + SECRET[:8], SECRET[8:], " today."]


def sanitizer(**options):
    return Sanitizer(Redactor(["secrets"], **options))


def leaks(value):
    return SECRET[:8] in str(value) or SECRET[8:] in str(value)


@pytest.mark.parametrize(
    "value",
    [
        KEY_FILE,
        {"file": [line + "\n" for line in KEY_FILE]},
        [{"number": number, "line": line} for number, line in enumerate(KEY_FILE)],
        {"value": SECRET, "name": "DB_PASSWORD"},
        [{"ParameterKey": "ApiKey", "Type": "String", "ParameterValue": SECRET}],
        [["Accept", "*/*"], ["X-Api-Key", SECRET]],
        [["Authorization", SECRET], ["Accept", "*/*"]],
        ["token", SECRET],
        ["psql", "--port", 5432, "--password", f"a {SECRET}"],
        ["curl", "-u", f"ann:{SECRET}", "https://shop.example"],
        [["user", "password", "age"], ["ann", SECRET, 7]],
        [["password", "user"], [SECRET, "ann"]],
        {"columns": ["id", "api_key"], "rows": [[1, SECRET]]},
        {"password": {"value": SECRET}},
        {"auth": ["ann", SECRET]},
        {"auth": {"status": "ok", "github": SECRET}},
        {"secrets": {"production": {"database": SECRET}}},
        {"cookies": [{"name": "sid", "value": SECRET}]},
    ],
)
def test_a_secret_in_a_structure_is_masked(value):
    before = json.dumps(value)
    assert not leaks([sanitizer().value(value), sanitizer().rendered(value)])
    assert not leaks(sanitizer().parameters({"extra": value}))
    assert json.dumps(value) == before


@pytest.mark.parametrize(
    "value",
    [
        {"auth": {"status": "approved", "amount": 12.5, "network": "Visa", "captured": False}},
        {"token": {"type": "NUMBER", "line": 3}},
        {"credentials": {"user": "ann", "expires_at": "2030-01-01T00:00:00Z"}, "cookies": []},
        {"required": ["password", "email"]},
        [{"name": "LOG_LEVEL", "value": "debug"}],
        [["name", "age"], ["ann", 7]],
        ["psql", "--no-password", "shop"],
        ["mkdir", "-p", "build/out"],
    ],
)
def test_a_structure_with_no_secret_stays_as_it_is(value):
    each = sanitizer()
    assert each.value(value) == value
    assert json.loads(each.text(each.rendered(value))) == value


def test_only_the_secret_is_lost():
    lines = ["before", *KEY_FILE, "after"]
    assert sanitizer().value(lines) == ["before", *[MASK] * 4, "after"]
    assert sanitizer().pieces(SPLIT) == [f"Try {MASK}", "", "", " today."]
    assert sanitizer().pieces(["first", f"sk-proj-{SECRET}"]) == ["first", MASK]


@pytest.mark.parametrize(
    "options",
    [
        {"patterns": [re.compile(r'(?<="badge": ")\w+')]},
        {"custom": lambda text: re.sub(r'"badge": "\w+"', "gone", text)},
    ],
)
def test_the_users_own_redaction_sees_the_json_text(options):
    value = {"auth": {"status": "ok"}, "staff": [{"badge": SECRET, "floor": 2}]}
    expected = {"auth": {"status": "ok"}, "staff": [{"badge": MASK, "floor": 2}]}
    assert sanitizer(**options).value(value) == expected
    assert not leaks(sanitizer(**options).rendered(value))


def test_a_key_split_over_a_messages_parts_is_masked():
    message = {"role": "user", "parts": [{"type": "text", "content": line} for line in KEY_FILE]}
    assert not leaks(sanitized([message], sanitizer()))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.integers(0, 260), max_size=30), st.booleans())
def test_pieces_join_to_the_masked_text_wherever_they_are_cut(cuts, is_rewritten):
    text = "\n".join([f"DB_PASSWORD={SECRET}", "Voldemort", *KEY_FILE, "".join(SPLIT)])
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    each = sanitizer(custom=(lambda said: said.replace("Voldemort", "him")) if is_rewritten else None)
    clean = each.pieces(pieces)
    assert (len(clean), "".join(clean)) == (len(pieces), each.text(text))


def test_pieces_with_no_secret_stay_as_they_are():
    pieces = ["", "login(password=No", "ne)", "\n"]
    assert sanitizer().pieces(pieces) == pieces


def tool_call_chunks(text):
    return [
        {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": n, "function": {"arguments": part}}]}}]}
        for n, part in enumerate([text, " "])
    ]


@pytest.mark.parametrize("wrap", [turnspan.tool, turnspan.llm])
@pytest.mark.parametrize("ending", ["whole", "fails", "left"])
@pytest.mark.parametrize(
    "pieces",
    [
        SPLIT,
        [text.encode() for text in SPLIT],
        [{"index": n, "text": text} for n, text in enumerate(SPLIT)],
        [("stdout", text) for text in SPLIT],
        [chunk for text in SPLIT for chunk in tool_call_chunks(text)],
    ],
    ids=["text", "bytes", "numbered", "tuples", "interleaved"],
)
def test_a_split_secret_is_neither_stored_nor_sent(traced, wrap, ending, pieces):
    turnspan.instrument(journal="journal")

    @wrap
    def stream(prompt):
        yield from pieces
        if ending == "fails":
            raise OSError("cut off")

    @turnspan.agent
    def solve():
        with contextlib.suppress(OSError), contextlib.closing(stream("Go")) as items:
            return [next(items) for _ in pieces[1:]] if ending == "left" else list(items)

    solve()
    sent = traced.exported_bytes()
    stored = "".join(path.read_text() for path in Path("journal").glob("*.jsonl"))
    assert "pieces" in stored
    assert not leaks([sent, stored])
