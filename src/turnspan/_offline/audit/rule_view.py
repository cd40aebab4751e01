"""Recorded turns as a user's rule saw them live, noting when it reads what the record does not hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from turnspan._checks.history import RunHistory
from turnspan._model import evidence, names
from turnspan._model.facts import ActionFacts, TurnFacts
from turnspan._model.recorded import RecordedRun, RecordedTurn
from turnspan._model.values import CUT_MARK, WITHHELD
from turnspan._offline.audit.facts import UnseenInput, decoded, error_of, facts_of, input_of, kinds_of
from turnspan._text.messages import TURN_KINDS
from turnspan._text.redact import MASK


@dataclass(frozen=True, slots=True)
class Gap:
    """Why a field may not hold what it held live."""

    reason: str
    is_absent: bool = True  # or else only some of its text was altered


_ALTERED = Gap("it read text that was redacted or cut", is_absent=False)
_LOST = Gap("part of the record is lost, pruned or damaged")
_TOO_LONG = Gap("the run is longer than the history that is kept for a rule", is_absent=False)


def _unrecorded(*kinds: str) -> Gap:
    return Gap(f"content was not recorded ({', '.join(sorted(kinds))})")


def _altered(value: Any) -> Gap | None:
    text = str(value)
    return _ALTERED if MASK in text or CUT_MARK in text or WITHHELD in text else None


@dataclass(slots=True)
class _Watch:
    gaps: dict[str, Gap | None]  # by field
    met: list[Gap]  # shared by the whole run

    def note(self, name: str) -> None:
        if (gap := self.gaps.get(name)) is not None and gap not in self.met:
            self.met.append(gap)


class _Watched:
    """Notes each read of a field that has a gap, so that only gaps which a rule uses are reported."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "watch").note(name)
        return object.__getattribute__(self, name)


@dataclass(slots=True, eq=False)
class _Action(_Watched, ActionFacts):
    watch: _Watch = field(kw_only=True, repr=False)


@dataclass(slots=True, eq=False)
class _Turn(_Watched, TurnFacts):
    watch: _Watch = field(kw_only=True, repr=False)


class RuleView:
    """Rebuilds one run for rules. `gaps_met` grows as they read; clear it before each rule."""

    def __init__(self, run: RecordedRun) -> None:
        self._run, self._kinds, self._history = run, kinds_of(run), RunHistory()
        self._has_opened = False
        self._earlier_gap = self._user_gap = None if run.whole else _LOST
        if "messages" not in self._kinds:  # which also hold the turns of the chat before this run
            self._earlier_gap = self._user_gap = _unrecorded("messages")
        self.gaps_met: list[Gap] = []

    def turns(self) -> Iterator[TurnFacts]:
        """Yield each turn, with the history that it had."""
        for recorded in self._run.turns:
            self._take_requests(recorded)
            turn = self._turn(recorded)
            self._history.on_turn(turn)
            yield turn

    def _take_requests(self, turn: RecordedTurn) -> None:
        previous = None
        for chat in turn.own_chats:
            messages = chat.content.get(names.INPUT_MESSAGES)
            if messages is None or messages == previous or evidence.ASIDE.read(chat):
                continue
            self._history.on_request(turn.index, messages, is_first=not self._has_opened)
            if not self._has_opened and (replies := [m for m in messages if m["role"] == "assistant"]):
                absent = TURN_KINDS - self._kinds
                results = [message for message in messages if message["role"] == "tool"]
                gap = _unrecorded(*absent) if absent else _altered([replies, results])
                self._earlier_gap = self._earlier_gap or gap
            self._user_gap = self._user_gap or _altered([m for m in messages if m["role"] == "user"])
            previous, self._has_opened = messages, True

    def _gap(self, kind: str, value: Any) -> Gap | None:
        return _altered(value) if kind in self._kinds else _unrecorded(kind)

    def _turn(self, recorded: RecordedTurn) -> TurnFacts:
        facts, actions = facts_of(recorded, self._kinds), list[ActionFacts]()
        for action, stored in zip(facts.actions, recorded.actions, strict=False):
            # A rule sees what the model asked for, which a tool's wrapper may have bound or added to.
            given = input_of(action) if stored.asked_input is None else decoded(stored.asked_input)
            is_unseen = given is None and isinstance(action.input, UnseenInput)
            if action.error is not None:  # the turn's observation may be the loop's report of an exception
                action.observation = stored.result
            gaps = {
                "input": _unrecorded("action") if is_unseen else self._gap("action", given),
                "observation": self._gap("observation", action.observation),
            }
            error, watch = error_of(stored, recorded), _Watch(gaps, self.gaps_met)
            actions.append(_Action(action.name, given, action.observation, error, watch=watch))
        dropped = None if self._history.is_whole else _TOO_LONG
        gaps = {
            "thought": self._gap("thought", facts.thought),
            "answer": None if actions else self._gap("answer", facts.answer),
            "earlier": self._earlier_gap or dropped,
            "user_messages": self._user_gap or dropped,
        }
        watch = _Watch(gaps, self.gaps_met)
        return _Turn(facts.index, facts.outcome, facts.thought, facts.answer, actions, watch=watch)


def as_guard_sees(turn: TurnFacts) -> list[TurnFacts]:
    """The turn once for each action, as it stood when that was about to run."""
    assert isinstance(turn, _Turn)
    views: list[TurnFacts] = []
    passed: list[ActionFacts] = []
    for action in turn.actions:
        assert isinstance(action, _Action)
        watch = _Watch({"input": action.watch.gaps["input"]}, action.watch.met)
        actions = [*passed, _Action(action.name, action.input, watch=watch)]
        views.append(
            _Turn(turn.index, "action", turn.thought, None, actions, history=turn.history, watch=turn.watch)
        )
        passed += [] if action.error == "Blocked" else [action]
    return views
