"""A history that was shortened on purpose is no finding, and one that lost something is."""

import pytest
from support.loops import LOOKUP, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model.records import Request
from turnspan._offline.journal.reader import Journal
from turnspan._read.formats.openai_items import read_item
from turnspan._turns.guesses.compaction import is_summarised
from turnspan._turns.history import History

SYSTEM, QUESTION = opening()


def user(text):
    return {"role": "user", "content": text}


def cleared(history):
    return [each | {"content": "[cleared]"} if each["role"] == "tool" else each for each in history]


# Each makes the last request from three exchanges, of two messages each.
DELIBERATE = {
    "a summary and the latest": lambda h: [SYSTEM, user("Orders 0 and 1 have shipped."), *h[-2:]],
    "a summary alone": lambda h: [SYSTEM, QUESTION, user("Summary: all three have shipped.")],
    "a summary in the prompt": lambda h: [SYSTEM | {"content": "So far: two shipped."}, QUESTION, *h[-2:]],
    "a second system message": lambda h: [SYSTEM, SYSTEM | {"content": "Two shipped."}, QUESTION, *h[-2:]],
    "a window": lambda h: [SYSTEM, QUESTION, *h[2:]],
    "cleared results": lambda h: [SYSTEM, QUESTION, *cleared(h[:4]), *h[4:]],
    "a window with cleared results": lambda h: [SYSTEM, QUESTION, *cleared(h[2:4]), *h[4:]],
}
LOSSES = {
    "the question": lambda h: [SYSTEM, *h[2:]],
    "the instructions": lambda h: [QUESTION, *h[2:]],
    "an exchange in the middle": lambda h: [SYSTEM, QUESTION, *h[:2], *h[4:]],
    "all but the latest": lambda h: [SYSTEM, QUESTION, *h[-2:]],
    "the same, as the prompt changes": lambda h: [SYSTEM | {"content": "It is noon."}, QUESTION, *h[-2:]],
    "all but a result": lambda h: [SYSTEM, QUESTION, user("shipped")],
    "the words of a reply": lambda h: [SYSTEM, QUESTION, h[2] | {"content": "I refunded it."}, *h[3:]],
}


def test_a_providers_compaction_stands_in_for_the_replies():
    before = [read_item(QUESTION), read_item({"role": "assistant", "content": "Order 7 has shipped."})]
    after = [read_item(QUESTION), read_item({"type": "compaction", "encrypted_content": "gAAA"})]

    def is_summarised_in(messages):
        history = History()
        for sent in (before * 2, messages):
            delta = history.advance(Request("responses", "gpt-4o", sent, dict))
        return is_summarised(delta, messages, "")

    assert is_summarised_in(after) and not is_summarised_in(after[:1])


@pytest.mark.parametrize("case", [*DELIBERATE, *LOSSES])
def test_only_a_loss_is_flagged(case, tmp_path):
    def solve(client):
        history = []
        for order in range(3):
            reply = client.chat.completions.create(model="m", messages=opening() + history, tools=[LOOKUP])
            said = reply.choices[0].message.model_dump(exclude_none=True)
            result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": f"{order} left"}
            history += [said, result]
        messages = (DELIBERATE | LOSSES)[case](history)
        client.chat.completions.create(model="m", messages=messages, tools=[LOOKUP])

    turnspan.instrument(journal=tmp_path, console=False)
    turnspan.agent(solve)(Model(*(call("lookup", order=str(n)) for n in range(3)), "All shipped.").client())
    turnspan.uninstrument()
    with Journal([tmp_path]) as journal:
        flags = [list(turn.flags) for turn in journal.run("last").turns]
    assert flags == [[], [], [], ["history_dropped"] if case in LOSSES else []]
