"""The state machine alone, on plain records: no client, no span, and times that the test chooses."""

import pytest

from turnspan._model.records import Request, Usage, text_message
from turnspan._runs.replies import read_message
from turnspan._turns import notes
from turnspan._turns.inputs import (
    CallEnd,
    Failure,
    Interruption,
    Refusal,
    RunOptions,
    Spent,
    ToolEnd,
    ToolStart,
)
from turnspan._turns.run_state import RunState
from turnspan._turns.states import CallRole, ReadAs, RunKind, RunPhase, Standing, TurnPhase

CODE = "```python\nprint(6 * 7)\n```"
MARKED_ANSWERS = "Reply with Thought: and Action:, and end with Final Answer:"


class Loop:
    """Feeds a `RunState` as a text loop would. Each step takes 10 ns."""

    def __init__(self, system="You help.", **options):
        self.state = RunState(RunOptions(**options))
        self.messages = [text_message("system", system), text_message("user", "Where is order 7?")]
        self.now = 0

    def tick(self):
        self.now += 10
        return self.now

    def request(self, marked=None):
        request = Request("test", "m", list(self.messages), dict)
        placement = self.state.on_request(request, self.tick(), marked)
        self.state.on_call_start(placement, request)
        return placement

    def reply(self, placement, text, **end):
        self.messages.append(message := text_message("assistant", text))
        self.state.on_reply(placement, CallEnd(self.tick(), [read_message(message, placement.cue)], **end))
        return placement.turn

    def exchange(self, text, *, after=None):
        if after is not None:
            self.messages.append(text_message("user", after))
        return self.reply(self.request(), text)

    def tool(self, name, arguments, result):
        turn = self.state.turn
        action = self.state.on_tool_start(turn, ToolStart(name, arguments))
        self.state.on_tool_end(turn, action, ToolEnd(self.tick(), observation=result, result=result))

    def end(self, **how):
        return self.state.on_end(self.tick(), **how)


def test_a_turn_passes_through_its_phases():
    loop = Loop()
    placement = loop.request()
    turn = placement.turn
    assert turn.phase is TurnPhase.AWAITING_REPLY

    loop.reply(placement, "Thought: Look.\nAction: lookup[7]")
    assert turn.phase is TurnPhase.REPLIED
    assert loop.state.take_closed() == []

    loop.exchange("Final Answer: shipped", after="Observation: it has shipped")
    assert turn.phase is TurnPhase.CLOSED
    assert loop.state.take_closed() == [turn]
    assert (turn.start, turn.end) == (10, 30)
    assert turn.actions[0].observation == "it has shipped"
    assert (turn.actions[0].inferred_start, turn.actions[0].inferred_end) == (20, 30)


@pytest.mark.parametrize(
    ("system", "reply", "read_as", "standing"),
    [
        ("You help.", "Action: lookup[7]", ReadAs.ACTION, Standing.GOES_ON),
        ("You help.", "Final Answer: 4", ReadAs.ANSWER, Standing.ANSWERED),
        ("You help.", "It is 4.", ReadAs.ANSWER, Standing.ANSWERED),
        (MARKED_ANSWERS, "It is 4.", ReadAs.MAYBE_ANSWER, Standing.UNCONFIRMED),
        ("You help.", CODE, ReadAs.MAYBE_ACTION, Standing.UNCONFIRMED),
        ("You help.", "```py\nfinal_answer(add(1, 2))\n```", ReadAs.SELF_ENDING_CODE, Standing.UNCONFIRMED),
        ("You help.", "Thought: only this", ReadAs.FRAGMENT, Standing.UNCONFIRMED),
        ("You help.", "Thought: hm\nAction Input: 7", ReadAs.UNREADABLE, Standing.GOES_ON),
    ],
)
def test_what_a_reply_looks_like(system, reply, read_as, standing):
    turn = Loop(system).exchange(reply)

    assert (turn.read_as, turn.standing) == (read_as, standing)


@pytest.mark.parametrize(
    ("system", "reply", "next_message", "outcome"),
    [
        ("You help.", CODE, "Observation: 42", "action"),
        ("You help.", CODE, "Thanks! Can you add a comment?", "final"),
        ("You help.", CODE, None, "final"),
        (MARKED_ANSWERS, "It is 4.", "Invalid format. Give an Action.", "unparsed"),
        (MARKED_ANSWERS, "It is 4.", "And order 8?", "final"),
        (MARKED_ANSWERS, "It is 4.", None, "final"),
    ],
)
def test_the_loops_next_move_settles_an_unconfirmed_turn(system, reply, next_message, outcome):
    loop = Loop(system)
    turn = loop.exchange(reply)
    if next_message is None:
        loop.end()
    else:
        loop.exchange("Final Answer: done", after=next_message)

    assert turn.facts.outcome == outcome
    assert turn.standing is (Standing.ANSWERED if outcome == "final" else Standing.GOES_ON)


def test_a_tool_that_runs_overrides_what_was_read():
    loop = Loop()
    turn = loop.exchange("I will look it up.")
    loop.tool("lookup", {"order": "7"}, "shipped")
    ending = loop.end()

    assert (turn.facts.outcome, turn.facts.thought) == ("action", "I will look it up.")
    assert [(action.name, action.observation) for action in turn.actions] == [("lookup", "shipped")]
    assert ending.outcome == "unfinished"


def test_a_retry_stays_in_its_turn_and_both_calls_are_counted():
    loop = Loop()
    first = loop.request()
    failed = CallEnd(
        loop.tick(), outcome="error", failure=Failure("Boom", None), spent=Spent(Usage(5, 0), 0.5)
    )
    loop.state.on_reply(first, failed)
    assert first.turn.facts.outcome == "error"

    turn = loop.reply(loop.request(), "Final Answer: 4", spent=Spent(Usage(5, 2), None))

    assert turn is first.turn
    assert (turn.facts.outcome, turn.failure) == ("final", None)
    assert (turn.totals.input, turn.totals.cost, loop.state.totals.calls_without_price) == (10, 0.5, 1)


def test_calls_that_overlap_share_a_turn():
    loop = Loop()
    first, second = loop.request(), loop.request()
    loop.reply(second, "Final Answer: second")
    loop.reply(first, "Final Answer: first")

    assert (first.role, second.role) == (CallRole.MAIN, CallRole.OVERLAPPING)
    assert second.turn is first.turn
    assert first.turn.facts.answer == "second"
    assert loop.state.work_under_way == 0


def test_a_marked_turn_is_sealed_until_its_observation_comes():
    loop = Loop()
    turn = loop.state.on_block_start(loop.tick())
    loop.reply(loop.request(turn), "Action: lookup[7]")
    loop.state.on_block_end(turn, loop.tick())
    assert turn.phase is TurnPhase.SEALED

    loop.exchange("Final Answer: shipped", after="Observation: shipped")

    assert (turn.phase, turn.end) == (TurnPhase.CLOSED, 40)
    assert turn.actions[0].observation == "shipped"


def test_a_note_opens_a_turn_and_a_closed_turn_takes_none():
    loop = Loop()
    turn = loop.state.on_note(None, notes.Answer("4"), loop.tick())
    ending = loop.end()

    assert (ending.outcome, turn.facts.answer) == ("final", "4")
    assert loop.state.on_note(turn, notes.Thought("too late")) is None
    assert loop.state.on_note(None, notes.Thought("too late")) is None
    assert turn.facts.thought is None


def test_a_refused_request_is_a_turn_of_its_own():
    loop, refusal = Loop(), Refusal("Blocked", "max_turns", "enough")
    loop.exchange("Action: lookup[7]")
    loop.messages.append(text_message("user", "Observation: shipped"))
    placement = loop.state.on_request(Request("test", "m", loop.messages, dict), loop.tick())
    assert placement.turns_used == 2
    loop.state.on_call_refused(placement, refusal, loop.now)
    ending = loop.end(interruption=Interruption("blocked", Failure("Blocked", None), refusal))

    assert [turn.facts.outcome for turn in loop.state.take_closed()] == ["action", "blocked"]
    assert ending.outcome == "blocked"
    assert loop.state.work_under_way == 0


def test_a_run_passes_through_its_phases_and_never_back():
    state = Loop().state
    seen = [(state.phase, state.takes_requests)]
    for transition in (state.on_return_of_stream, state.on_ending, lambda: state.on_end(10)):
        transition()
        seen.append((state.phase, state.takes_requests))
    state.on_return_of_stream()
    state.on_ending()

    assert seen == list(zip(RunPhase, (True, True, False, False), strict=True))
    assert state.phase is RunPhase.ENDED


def test_an_inferred_run_ends_when_its_last_turn_did():
    loop = Loop(kind=RunKind.INFERRED)
    loop.exchange(CODE)
    ending = loop.state.on_end(30_000, "idle_timeout")

    assert (ending.at, ending.outcome, ending.reason) == (20, "final", "returned")
