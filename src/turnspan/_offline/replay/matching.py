"""Comparing what the program asks for with the steps that are recorded."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.records import Message, Request
from turnspan._offline.diff import requests
from turnspan._offline.diff.requests import SentRequest
from turnspan._offline.diff.text import Difference, Ignoring, canonical_arguments
from turnspan._offline.replay.recording import Recording, ReplayStep, is_wrapped, was_refused
from turnspan._record.chat_span import whole_request
from turnspan._runs.model_call import ModelCall
from turnspan._runs.run import Run
from turnspan._runs.tool_call import ToolCall
from turnspan._text.messages import sanitized

_MOST_DIFFERENCES = 5
_OTHER_REQUEST = "the request is not the recorded one"
# For each of the program's runs, by position: a message as it was sent, and once sanitized.
_gated_before: "WeakKeyDictionary[Run, dict[int, tuple[Any, Message]]]" = WeakKeyDictionary()


class Mismatch(NamedTuple):
    """The place where the program departs from a recording, and how."""

    recording: Recording
    turn: int | None
    summary: str
    differences: list[Difference]

    @property
    def recorded(self) -> str | None:
        """What the recorded run did there."""
        return self.differences[0].before if self.differences else None

    @property
    def now(self) -> str | None:
        """What the program does in its place."""
        return self.differences[0].after if self.differences else None


def recorded_call(step: ReplayStep) -> str:
    """Return a recorded tool call as one line: its name and its arguments."""
    return f"{step.name} {canonical_arguments(step.span.content.get(names.TOOL_ARGUMENTS)) or ''}"


def _instead(recording: Recording, did: str, live_call: str | None) -> Mismatch:
    """Describe a program that did one kind of thing where the recording has another, or nothing more."""
    due = recording.due_step()
    if due is not None and not due.is_chat:
        summary = f"the recording has a call of {due.name} here, but the program {did}"
        return Mismatch(
            recording, due.turn, summary, [Difference("tool call", recorded_call(due), live_call)]
        )
    expected = "ends here" if due is None else "has a model call here"
    turn = due.turn if due is not None and (live_call is None or recording.turn is None) else recording.turn
    differences = [] if live_call is None else [Difference("tool call", None, live_call)]
    return Mismatch(recording, turn, f"the recording {expected}, but the program {did}", differences)


def left_undone(recording: Recording) -> Mismatch | None:
    """Return a mismatch if the recording still has a step that the program should have taken."""
    if recording.due_step() is None:
        return None
    return _instead(recording, "ends the run" if recording.is_begun else "never starts the run", None)


class ModelCallMatcher:
    """A model call that the program is making now, to be matched with a recorded step."""

    def __init__(self, call: ModelCall, request: Request, ignoring: Ignoring) -> None:
        self.call, self.run, self.request, self._ignoring = call, call.run, request, ignoring
        self._span = call.span.data
        self._settings = requests.settings_of(self._span)

    @cached_property
    def _whole(self) -> SentRequest:
        """The whole request, sanitized. Messages that the last request had too are not redone."""
        request, sanitizer = self.request, self.run.sanitizer
        known = _gated_before.setdefault(self.run, {})
        for position, item in enumerate(request.items):
            if position not in known or known[position][0] != item:
                wire, message = request.read(position)
                known[position] = wire, sanitized([message], sanitizer)[0]
        setup = SentRequest(**whole_request(replace(request, items=()), sanitizer))
        return setup._replace(messages=[known[position][1] for position in range(len(request.items))])

    def match(self, recording: Recording) -> ReplayStep | Mismatch:
        """Return the open step with the same request, or else how the closest one differs."""
        if self.request.is_billed_only:
            return self._match_billed(recording)
        closest: Mismatch | None = None
        for step in recording.open_steps():
            if not (step.is_chat and step.is_due):
                continue
            if self._skips_a_tool(recording, step):
                break
            if not (differences := self._differences(recording, step)):
                return step
            closest = closest or Mismatch(recording, step.turn, _OTHER_REQUEST, differences)
        if closest is not None:
            return closest
        mismatch = _instead(recording, "calls the model", None)
        if mismatch.differences:
            return mismatch
        return mismatch._replace(turn=(recording.turn or 0) + 1, differences=[self.shown()])

    def _match_billed(self, recording: Recording) -> ReplayStep | Mismatch:
        """Return the call of this kind with the same input, in any turn, or else one of unknown input."""
        operation, query, unknown, closest = self.request.operation, _query(self._span), None, None
        for step in recording.steps:
            if step.is_taken or step.span.attributes.get(names.OPERATION) != operation:
                continue
            if evidence.QUERY.read(step.span) is None:
                unknown = unknown or step
            elif differences := requests.named_differences(_query(step.span), query, self._ignoring):
                closest = closest or Mismatch(recording, step.turn, _OTHER_REQUEST, differences)
            else:
                return step
        return unknown or closest or _instead(recording, f"makes a call for {operation}", None)

    def shown(self) -> Difference:
        """Return the last message sent, to show where the recording has nothing to compare."""
        return Difference(
            "last message sent", None, "".join(map(requests.written, self._whole.messages[-1:]))
        )

    def _skips_a_tool(self, recording: Recording, step: ReplayStep) -> bool:
        """True if a tool call in no turn, recorded before this request, has been left out."""
        due = recording.due_step()
        return due is not None and due.turn is None and not due.is_chat and due.span.end < step.span.start

    def _differences(self, recording: Recording, step: ReplayStep) -> list[Difference]:
        ignoring, recorded, live = self._ignoring, step.span, self._span
        settings = requests.settings_of(recorded)
        if self.request.api == "function" and "model" not in self._settings:
            settings.pop("model", None)  # the function named it from inside, and now does not run
        found = requests.named_differences(settings, self._settings, ignoring)
        # Where both spans add the same to requests that matched, the history need not be read again.
        is_same = requests.extend_alike(recorded, live) and not any(
            requests.sent_differences(requests.new_in(recorded), requests.new_in(live), ignoring)
        )
        if not is_same:
            sent = recording.requests.whole(recorded)
            found += requests.sent_differences(sent, requests.with_call_ids_of(sent, self._whole), ignoring)
        return found[:_MOST_DIFFERENCES]

    def likeness(self, recording: Recording) -> float:
        """Rate from 0 to 1 how much this request resembles the recording's next one."""
        chat = next((step.span for step in recording.open_steps() if step.is_chat), None)
        if chat is None:
            return 0.0
        return _overlap(_text_of(recording.requests.whole(chat)), _text_of(self._whole))


class ToolCallMatcher:
    """A call of a wrapped tool that the program is making now, to be matched with a recorded step."""

    def __init__(self, call: ToolCall, ignoring: Ignoring) -> None:
        self.call, self.run, self._ignoring = call, call.run, ignoring
        self._name = self.run.sanitizer.name(call.name)
        self._names = (self._name, call.span.data.attributes[names.TOOL_NAME])  # the model's may differ
        self._arguments = canonical_arguments(self.run.sanitizer.rendered(call.arguments))

    def match(self, recording: Recording) -> ReplayStep | Mismatch:
        """Return the open step with the same tool and arguments, or else how the closest differs."""
        steps, closest = recording.open_steps(), None
        for step in steps:
            if step.is_chat or step.name not in self._names or _awaits_a_reply(step, steps):
                continue
            if not is_wrapped(step.span):
                return step  # its arguments are known only as the model wrote them
            recorded = canonical_arguments(step.span.content.get(names.TOOL_ARGUMENTS))
            found = self._ignoring.difference(f"arguments of {self._name}", recorded, self._arguments)
            if found is not None:
                summary = f"{self._name} is called with other arguments"
                closest = closest or Mismatch(recording, step.turn, summary, [found])
            elif was_refused(step.span) and not (
                evidence.DISPATCHED.read(step.span) and self.run.principal.guards
            ):
                summary = f"a Guard refused the recorded call of {self._name}, and nothing refuses it now"
                return Mismatch(recording, step.turn, summary, [])
            else:
                return step
        return closest or _instead(recording, f"calls {self._name}", self.shown().after)

    def shown(self) -> Difference:
        return Difference("tool call", None, f"{self._name} {self._arguments}")

    def likeness(self, recording: Recording) -> float:
        """Rate from 0 to 1 how much this call resembles the step that is due."""
        due = recording.due_step()
        if due is None or due.is_chat:
            return 0.0
        return _overlap(recorded_call(due), f"{self._name} {self._arguments}")


def _query(span: SpanData) -> dict[str, str]:
    what = f"input for {span.attributes[names.OPERATION]}"
    return {**requests.settings_of(span), what: evidence.QUERY.read(span) or ""}


def _awaits_a_reply(tool: ReplayStep, steps: list[ReplayStep]) -> bool:
    """True if the reply that asks for the tool has not been given yet."""
    return tool.turn is not None and any(
        step.is_chat
        and step.is_due
        and step.turn == tool.turn
        and step.span.end <= tool.span.start
        and not evidence.ASIDE.read(step.span)
        for step in steps
    )


def _text_of(sent: SentRequest) -> str:
    return "\n".join([sent.instructions or "", *map(requests.written, sent.messages)])


def _overlap(first: str, second: str) -> float:
    """Return the share of the two texts' words that both have."""
    ours, theirs = set(first.split()), set(second.split())
    return len(ours & theirs) / (len(ours | theirs) or 1)
