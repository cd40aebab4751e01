"""A summary of a run, for comparing it with its siblings: other tries at the same task."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from turnspan._checks.policy import Policy
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.hashing import sha256
from turnspan._model.recorded import RecordedRun, scores_of
from turnspan._offline.audit.facts import calls_in, error_of, kinds_of, tools_of
from turnspan._offline.journal.questions import question_of
from turnspan._text.sanitizer import fix_surrogates

_WORD = re.compile(r"\w{1,40}")
_MOST_WORDS = 100


class Write(NamedTuple):
    """One call of a tool that changes something."""

    turn: int
    tool: str
    digest: str  # equal for the same call in another run
    worked: bool


class Try(NamedTuple):
    """What is kept of a run until all its siblings have been read."""

    turns: int
    last_turn: int | None
    writes: list[Write]
    has_arguments: bool  # or else its writes are known by their tools alone
    answer: list[str] | None  # its words; None if answers were not recorded
    passed: bool | None  # None if no score says

    def encoded(self) -> str:
        return json.dumps(self)

    @classmethod
    def decoded(cls, text: str) -> "Try":
        stored = cls(*json.loads(text))
        return stored._replace(writes=[Write(*write) for write in stored.writes])

    @property
    def effect(self) -> frozenset[str]:
        """The writes that worked, in any order."""
        return frozenset(write.digest for write in self.writes if write.worked)


def task_of(run: RecordedRun, siblings: str | None) -> str | None:
    """Return a key that the run shares with its siblings, or None if it lacks what `siblings` names."""
    attributes = run.span.attributes
    task: object = None
    if siblings == "question":
        task = " ".join((question_of(run) or "").casefold().split()) or None
    elif siblings == "conversation":
        task = attributes.get(names.CONVERSATION_ID)
    elif siblings is not None:
        task = attributes.get(names.TAG_PREFIX + siblings.removeprefix("tag:"))
    # A nested run has its caller's tags and conversation, but another job.
    role = attributes.get(names.AGENT_NAME) if names.RUN_PARENT_ID in attributes else None
    return None if task is None else sha256(json.dumps([str(task), role]))


def try_of(run: RecordedRun, policy: Policy | None) -> Try:
    kinds = kinds_of(run)
    answers = (span.content.get(names.ANSWER) for span in (run.span, *(t.span for t in run.turns[::-1])))
    words = (found[0] for found in _WORD.finditer(str(next(filter(None, answers), "")).casefold()))
    verdicts = [bool(value) for value in scores_of(run.span.attributes).values() if value in (0, 1)]
    return Try(
        turns=len(run.turns),
        last_turn=run.turns[-1].index if run.turns else None,
        writes=list(_writes(run, policy)),
        has_arguments="action" in kinds,
        answer=sorted(set(itertools.islice(words, _MOST_WORDS))) if "answer" in kinds else None,
        passed=all(verdicts) if verdicts else None,
    )


def _writes(run: RecordedRun, policy: Policy | None) -> Iterator[Write]:
    done: Counter[str] = Counter()
    for turn in run.turns:
        for call in calls_in(turn):
            is_declared = call.span is not None and call.span.attributes.get(names.TOOL_WRITES)
            if is_declared or (policy is not None and policy.of_tool(*tools_of(call)).writes):
                what, worked = _canonical(call), error_of(call, turn) is None
                # Number repeats, so that two identical refunds differ from one.
                yield Write(turn.index, call.name, sha256(f"{done[what]} {what}")[-16:], worked)
                done[what] += worked


def _canonical(call: RecordedAction) -> str:
    """The call as text that does not depend on the order of its keys, on spacing, or on 5 against 5.0."""
    try:
        arguments = json.dumps(json.loads(call.input or "null", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        arguments = fix_surrogates(call.input or "").strip()
    return f"{call.name} {arguments}"


def _number(written: str) -> float:
    number = float(written)
    return int(number) if number.is_integer() else number
