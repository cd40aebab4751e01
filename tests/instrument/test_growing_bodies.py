"""A long body that goes through a plain HTTP library is decoded only where it is new."""

import gc
import json

import httpx
import pytest
from support.loops import opening
from support.model import Model

import turnspan
from turnspan._turns.history import History
from turnspan._wrap.requests import growing_bodies
from turnspan._wrap.requests.growing_bodies import decode, keep

MESSAGES = [{"role": "user", "content": f"{at} é😀 " + "word " * 400} for at in range(40)]


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_late_request_decodes_only_its_last_messages(traced, monkeypatch, wrap):
    decoded, read_value = [], growing_bodies._read_value

    def counted(text, at):
        decoded[-1] += 1
        return read_value(text, at)

    def solve(url):
        messages = opening()
        with httpx.Client(verify=False, trust_env=False) as http:
            for turn in range(25):
                decoded.append(0)
                reply = http.post(url, json={"model": "gpt-4o", "messages": messages}).json()
                seen = {"role": "user", "content": f"Observation: {turn} é" + " fine" * 800}
                messages += [reply["choices"][0]["message"], seen]

    monkeypatch.setattr(growing_bodies, "_read_value", counted)
    with Model(*[f"Action: lookup[{turn}]" for turn in range(25)]) as model:
        wrap(solve)(f"{model.url}/chat/completions")

    (run,) = traced.final_spans().runs
    assert [turn["react.observation.text"].split()[0] for turn in run.children[:-1]] == [*map(str, range(24))]
    assert 0 < decoded[-1] == decoded[14] <= 8


BODIES = {
    "longer": {"model": "a", "messages": [*MESSAGES, {"role": "user"}], "tools": [{"input": [{}]}]},
    "shorter": {"messages": MESSAGES[:34]},
    "edited": {"messages": [*MESSAGES[:9], {"role": "user"}, *MESSAGES[10:]]},
    "after another prompt": {"system": "é", "messages": MESSAGES},
    "nested": {"requests": {"messages": MESSAGES}, "messages": []},
    "under a longer key": {'my "messages': MESSAGES, "messages": [0]},
    "with an odd item": {"messages": [*MESSAGES, 7, {}]},
}


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False, "separators": (",", ":")}, {"indent": 1}])
@pytest.mark.parametrize("name", BODIES)
def test_a_body_is_decoded_as_it_would_be_whole(name, options):
    history, content = History(), json.dumps(BODIES[name], **options).encode()
    if "indent" not in options:
        keep(decode(json.dumps({"messages": MESSAGES}, **options).encode()).settled, history)

    assert json.dumps(decode(content)) == json.dumps(BODIES[name])
    assert decode(content[:-1]) == decode(content[:-900]) == decode(b"[" + content + b"]") == {}


def test_messages_are_kept_within_a_limit_and_no_longer_than_their_runs(monkeypatch):
    settled = decode(json.dumps({"messages": MESSAGES}).encode()).settled
    monkeypatch.setattr(growing_bodies, "_MOST_KEPT_BYTES", 2 * len(settled.content))
    histories = [History() for _ in range(3)]
    for at in range(3):
        keep(settled, histories[at])
    assert list(growing_bodies._kept) == histories[1:]

    histories.clear()
    gc.collect()
    assert not growing_bodies._kept
