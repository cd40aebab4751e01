"""A reply syntax that is added to the list, and nowhere else, works from end to end."""

import re

import pytest
from support.loops import text_loop
from support.model import Model

import turnspan
from turnspan._read.grammar import ParsedAction, Reading, read_reply
from turnspan._read.grammar.call_reader import CallReader
from turnspan._read.grammar.readers import READERS

CALL = re.compile(r"@@(\w+) (.+)")


def read_unlabelled(given):
    found = CALL.search(given.text)
    return found and (Reading("action", actions=[ParsedAction(*found.groups())]), found.start())


def read_labelled(call):
    found = CALL.match(call.body)
    return found and Reading("action", actions=[ParsedAction(*found.groups())])


@pytest.fixture
def listed():
    READERS.append(reader := CallReader(labelled=read_labelled, unlabelled=read_unlabelled, marks=("@@",)))
    yield
    READERS.remove(reader)


REPLIES = ["I should look.\n@@search order 7", "Thought: I should look.\nAction: @@search order 7"]


@pytest.mark.parametrize("reply", REPLIES)
def test_it_is_no_call_until_it_is_listed(reply):
    assert read_reply(reply).actions == []


@pytest.mark.parametrize("reply", REPLIES)
def test_its_call_is_a_turns_action(traced, listed, reply):
    turnspan.agent("solve")(text_loop)(Model(reply, "It has shipped.").client(), "Observation: shipped")

    turn = traced.spans().turns[0]
    assert turn["react.thought"] == "I should look."
    assert turn["react.action.name"] == "search"
    assert turn["react.action.input"] == "order 7"
    assert turn["react.observation.text"] == "shipped"
