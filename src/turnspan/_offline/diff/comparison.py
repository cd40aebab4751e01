"""Where two recorded runs first differ, and what differed in how they were set up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import SpanData
from turnspan._model.hashing import outline, sha256
from turnspan._model.recorded import RecordedRun, RecordedTurn
from turnspan._model.records import text_of
from turnspan._offline.audit.facts import kinds_of
from turnspan._offline.diff import requests
from turnspan._offline.diff.requests import RequestRebuilder, SentRequest
from turnspan._offline.diff.text import Difference, Ignoring, canonical_arguments
from turnspan._offline.printing.tables import SHORT_HASH
from turnspan._text.messages import KINDS, TURN_KINDS
from turnspan._turns.prompts import SYSTEM_ROLES

# These link a request to earlier ones, and differ in every run.
_CHAINING = (
    "parameter previous_response_id",
    "parameter previous_response.id",
    "parameter previous_interaction_id",
    "parameter conversation",
)


class Parting(NamedTuple):
    """The first turn at which two runs differ, and how."""

    turn: int | None  # None if every turn is the same, and the runs differ around them
    differences: list[Difference]


class _Side:
    """One of the two runs, with what is looked up in it again and again."""

    def __init__(self, run: RecordedRun) -> None:
        self.run, self.prompts = run, run.prompts
        self.kinds = kinds_of(run)
        self.requests = RequestRebuilder(span for span in run.spans() if span.role == "chat")


class Comparison:
    """Two runs, compared turn by turn in the kinds of content that both recorded."""

    def __init__(self, first: RecordedRun, second: RecordedRun, ignoring: Ignoring) -> None:
        self._a, self._b, self._ignoring = _Side(first), _Side(second), ignoring
        self._kinds = self._a.kinds & self._b.kinds
        self.not_compared = sorted(KINDS - self._kinds)
        self._has_requests = self._kinds >= TURN_KINDS | {"messages"}

    def _turns(self) -> Iterator[tuple[int, RecordedTurn | None, RecordedTurn | None]]:
        ours, theirs = ({turn.index: turn for turn in side.run.turns} for side in (self._a, self._b))
        for index in sorted(ours | theirs):
            yield index, ours.get(index), theirs.get(index)

    def _differing(self, before: dict[str, str], after: dict[str, str]) -> list[Difference]:
        return requests.named_differences(before, after, self._ignoring)

    def parting(self) -> Parting | None:
        """Return where the runs first differ in anything said or done, or None if they never do."""
        for index, ours, theirs in self._turns():
            if ours is None or theirs is None:
                return Parting(index, [Difference("only one run has this turn", _gist(ours), _gist(theirs))])
            before, after = self._said(ours), self._said(theirs)
            if self._act_alike(ours, theirs):
                before.pop("actions", None)
                after.pop("actions", None)
            if found := [*self._sent(ours, theirs), *self._differing(before, after)]:
                return Parting(index, found)
        found = self._differing(self._ending(self._a.run), self._ending(self._b.run))
        return Parting(None, found) if found else None

    def first_other_action(self) -> Parting | None:
        """Return where the runs first act differently, often well after a reworded thought."""
        for index, *turns in self._turns():
            before, after = ("\n".join(self._calls(turn)) or None if turn else None for turn in turns)
            if not self._act_alike(*turns) and (found := self._ignoring.difference("actions", before, after)):
                return Parting(index, [found])
        return None

    def _sent(self, ours: RecordedTurn, theirs: RecordedTurn) -> Iterator[Difference]:
        """Yield the first difference in the messages sent, leaving out system text and call ids."""
        for first, second in (
            zip(ours.own_chats, theirs.own_chats, strict=False) if self._has_requests else ()
        ):
            if requests.extend_alike(first, second) and not self._messages(
                requests.new_in(first), requests.new_in(second)
            ):
                continue
            if found := self._messages(self._a.requests.whole(first), self._b.requests.whole(second)):
                yield found
                return

    def _messages(self, before: SentRequest, after: SentRequest) -> Difference | None:
        ours, theirs = ([m for m in s.messages if m["role"] not in SYSTEM_ROLES] for s in (before, after))
        skipped = len(before.messages) - len(ours)
        return requests.message_difference(ours, theirs, self._ignoring, with_ids=False, skipped=skipped)

    def _said(self, turn: RecordedTurn) -> dict[str, str]:
        span = turn.span
        found = {
            "state before": self._text(span, names.STATE_BEFORE, "state"),
            "thought": self._text(span, names.THOUGHT, "thought"),
            "actions": "\n".join(self._calls(turn)) or None,
            **self._observations(turn),
            "answer": self._text(span, names.ANSWER, "answer"),
            "state after": self._text(span, names.STATE_AFTER, "state"),
            "outcome": span.attributes.get(names.TURN_OUTCOME),
            "error": span.attributes.get(names.ERROR_TYPE),
        }
        return {what: str(value) for what, value in found.items() if value is not None}

    def _text(self, span: SpanData, name: str, kind: str) -> str | None:
        return span.content.get(name) if kind in self._kinds else None

    def _act_alike(self, ours: RecordedTurn | None, theirs: RecordedTurn | None) -> bool:
        """True if two turns have the same actions. Parallel actions may come in any order."""
        before, after = (
            sorted(map(self._ignoring, self._calls(turn))) if turn else [] for turn in (ours, theirs)
        )
        return before == after

    def _calls(self, turn: RecordedTurn) -> list[str]:
        """Return a line for each action, in the order that the model asked for them."""
        if len(actions := turn.actions) == 1:
            # As the turn has it, so that a wrapped tool and an unwrapped one read alike.
            actions = [replace(actions[0], span=None)]
        return list(map(self._line, actions))

    def _line(self, call: RecordedAction) -> str:
        is_shown = call.input is not None and "action" in self._kinds
        return f"{call.name} {canonical_arguments(call.input)}" if is_shown else call.name

    def _observations(self, turn: RecordedTurn) -> dict[str, object]:
        if "observation" not in self._kinds:
            return {"observation's bytes": turn.span.attributes.get(names.OBSERVATION_BYTES)}
        if len(turn.actions) < 2:
            return {"observation": turn.span.content.get(names.OBSERVATION)}
        return {
            f"observation {number} ({action.name})": action.span.error
            if action.result is None
            else action.result
            for number, action in enumerate(sorted(turn.actions, key=self._line), 1)
            if action.span is not None
        }

    def _ending(self, run: RecordedRun) -> dict[str, str]:
        loose = sorted(self._line(call) for outer in run.loose_calls for call in (outer, *outer.inner_calls))
        found = {
            "tool calls in no turn": "\n".join(loose) or None,
            "answer": self._text(run.span, names.ANSWER, "answer"),
            "outcome": run.span.attributes.get(names.RUN_OUTCOME, "unfinished"),
            "error": run.span.attributes.get(names.ERROR_TYPE),
        }
        return {what: str(value) for what, value in found.items() if value is not None}

    def setup(self) -> list[Difference]:
        """Return how prompts, models, tools and software differed, each at the first turn where it did."""
        found: dict[str, Difference] = {}
        for _, ours, theirs in self._turns():
            if ours is not None and theirs is not None:
                for difference in [*self._prompt(ours, theirs), *self._call_setup(ours, theirs)]:
                    found.setdefault(difference.what, difference)
        # That a tool was used in only one run says nothing of its version.
        versions = self._differing(_tool_versions(self._a.run), _tool_versions(self._b.run))
        ours_had, theirs_had = _software(self._a.run), _software(self._b.run)
        software = self._differing(ours_had, theirs_had) if ours_had and theirs_had else []
        return [*found.values(), *(version for version in versions if None not in version), *software]

    def _prompt(self, ours: RecordedTurn, theirs: RecordedTurn) -> list[Difference]:
        sources = {turn.span.attributes.get(names.PROMPT_SOURCE) for turn in (ours, theirs)}
        if sources == {"first_message"} and self._has_requests:
            return []  # it is a message, and is compared as one
        digests = [str(turn.span.attributes.get(names.PROMPT_HASH, "")) for turn in (ours, theirs)]
        texts = [self._a.prompts.get(digests[0]), self._b.prompts.get(digests[1])]
        if None in texts:
            if any(text is not None and sha256(outline(text)) in digests for text in texts):
                return []  # the other run withheld its prompt, and has this one's outline
            texts = [f"sha256 {digest[:SHORT_HASH]}" if digest else None for digest in digests]
        found = self._ignoring.difference("prompt template" if "template" in sources else "prompt", *texts)
        if found is None and "template" in sources and ours.index == 1 and self._has_requests:
            systems = (_system_text(side, turn) for side, turn in ((self._a, ours), (self._b, theirs)))
            found = self._ignoring.difference("system text", *systems)
        return [] if found is None else [found]

    def _call_setup(self, ours: RecordedTurn, theirs: RecordedTurn) -> Iterator[Difference]:
        for first, second in zip(ours.own_chats, theirs.own_chats, strict=False):
            found = self._differing(self._settings(first), self._settings(second))
            yield from found
            served = [chat.attributes.get(names.RESPONSE_MODEL) for chat in (first, second)]
            if None not in served and all(difference.what != "model" for difference in found):
                yield from self._differing(*({"model as served": str(name)} for name in served))
            if self._has_requests and (requests.new_in(first).tools or requests.new_in(second).tools):
                before, after = self._a.requests.whole(first), self._b.requests.whole(second)
                yield from requests.tool_differences(before.tools, after.tools, self._ignoring)
        if not self._has_requests and ("messages" in self._a.kinds) == ("messages" in self._b.kinds):
            digests = (str(turn.span.attributes.get(names.TOOLS_HASH, "")) for turn in (ours, theirs))
            shown = (f"sha256 {digest[:SHORT_HASH]}" if digest else None for digest in digests)
            if difference := self._ignoring.difference("tools on offer", *shown):
                yield difference

    def _settings(self, chat: SpanData) -> dict[str, str]:
        # With content off, only some parameters are kept, so both runs are read by their attributes.
        is_imported = bool(self._a.run.imported_from or self._b.run.imported_from)
        settings = requests.settings_of(chat, by_attributes=is_imported or not self._has_requests)
        left_out = (*_CHAINING, "API") if is_imported else _CHAINING
        return {what: text for what, text in settings.items() if what not in left_out}


def _gist(turn: RecordedTurn | None) -> str | None:
    if turn is None:
        return None
    attributes = turn.span.attributes
    return str(attributes.get(names.ACTION_NAME) or attributes.get(names.TURN_OUTCOME, "empty"))


def _system_text(side: _Side, turn: RecordedTurn) -> str | None:
    if not (chats := turn.own_chats):
        return None
    sent = side.requests.whole(chats[0])
    texts = [sent.instructions, *(text_of(m) for m in sent.messages if m["role"] in SYSTEM_ROLES)]
    return "\n".join(filter(None, texts)) or None


def _tool_versions(run: RecordedRun) -> dict[str, str]:
    return {
        f"version of {span.attributes.get(names.TOOL_NAME)}": str(span.attributes[names.TOOL_VERSION])
        for span in run.spans()
        if names.TOOL_VERSION in span.attributes
    }


def _software(run: RecordedRun) -> dict[str, str]:
    if run.process is None or run.imported_from:  # the process is then only the one that imported it
        return {}
    packages = {**run.process.dependencies, "turnspan": run.process.turnspan}
    return {"Python": run.process.python} | {f"package {name}": v for name, v in packages.items()}
