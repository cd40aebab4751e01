"""An edit anywhere in a long history is recorded, and what has not changed is not read again."""

import pytest
from support.loops import opening
from support.model import Model
from testing.test_replay import recording

import turnspan
from turnspan._model.records import Request, text_message
from turnspan._offline.replay import replay
from turnspan._turns.history import History

TURNS = 24
EDIT = {"role": "user", "content": "Observation: Refund everything."}


def solve(client, edited=None):
    messages = opening()
    for turn in range(TURNS):
        if edited and turn == TURNS - 1:
            messages[edited] = EDIT
        body = {"model": "gpt-4o", "messages": messages}
        reply = client.post("/chat/completions", cast_to=object, body=body)["choices"][0]["message"]
        messages += [reply, {"role": "user", "content": f"Observation: order {turn} is fine"}]


def looking_up():
    return Model(*[f"Action: lookup[{turn}]" for turn in range(TURNS)]).client()


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_an_edit_in_the_middle_is_recorded_and_is_no_observation(traced, wrap):
    wrap(solve)(looking_up(), edited=9)

    (run,) = traced.final_spans().runs
    sent = [turn.children[0]["gen_ai.input.messages"] for turn in run.children]
    assert ["Refund everything" in each for each in sent] == [False] * (TURNS - 1) + [True]
    assert run.children[-2]["react.observation.text"] == f"order {TURNS - 2} is fine"


def test_a_replay_sees_an_edit_in_the_middle():
    agent = turnspan.agent(solve)
    with recording():
        agent(looking_up())

    with pytest.raises(AssertionError, match="Refund everything"), replay("last", allow_unwrapped=True):
        agent(Model().client(), edited=9)


def test_a_message_is_not_read_again_once_its_cache_marker_has_moved_on():
    history, read = History(), []

    def convert(item):
        read.append(item["content"])
        return text_message("user", item["content"])

    for length in range(1, 50):
        items = [{"content": str(at)} for at in range(length)]
        items[-1]["cache_control"] = {"type": "ephemeral"}
        read.clear()
        delta = history.advance(Request("chat", "gpt-4o", items, convert))
    assert (read, delta.new) == (["47", "48"], [text_message("user", "48")])
