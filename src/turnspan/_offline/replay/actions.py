"""The actions of a recorded run and its nested runs, which a live replay may take in any order."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from turnspan._checks.specs import wrapped_tools
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.recorded import RecordedTurn
from turnspan._model.values import Snapshot, from_json
from turnspan._offline.diff.text import Difference, Ignoring, canonical, canonical_arguments
from turnspan._offline.replay.matching import Mismatch, recorded_call
from turnspan._offline.replay.recording import Recording, ReplayStep, is_wrapped, was_refused
from turnspan._offline.replay.verdict import answer_of
from turnspan._read.formats.wire import mapping
from turnspan._runs.model_call import ModelCall
from turnspan._runs.run import Run
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.actions import Action


class PastAction(NamedTuple):
    """An action that a recorded reply asked for."""

    recording: Recording
    turn: RecordedTurn
    action: RecordedAction

    @property
    def is_answer(self) -> bool:
        """Whether the call only carried the run's answer, as one for structured output does."""
        if self.action.span is not None:
            return False
        answer = canonical_arguments(answer_of(self.recording.run))  # a graph's turn stays an action
        is_final = self.turn.span.attributes.get(names.TURN_OUTCOME) == "final"
        return is_final or (answer is not None and answer == canonical_arguments(self.action.input))


def was_withheld(turn: RecordedTurn) -> bool:
    """Whether a guard kept a reply with actions from the program."""
    is_blocked = turn.span.attributes.get(names.TURN_OUTCOME) == "blocked"
    return is_blocked and bool(turn.actions) and not any(action.span for action in turn.actions)


def turn_of(call: ModelCall | ToolCall) -> int | None:
    return None if call.turn is None else call.turn.facts.index


def written(run: Run, name: str, arguments: Any) -> str:
    """Return one of the program's calls as a line like `recorded_call`'s."""
    return f"{run.sanitizer.name(name)} {canonical_arguments(run.sanitizer.rendered(arguments))}"


class ActionPool:
    """Finds the recorded action that one of the program's is. Each stands for one call only."""

    def __init__(self, ignoring: Ignoring) -> None:
        self._ignoring = ignoring
        self.asked: set[RecordedAction] = set()  # by a reply that the program has been given

    def named(self, recording: Recording, name: str) -> list[PastAction]:
        return [past for past in _actions(recording) if past.action.name == name]

    def action_for(self, named: list[PastAction], run: Run, action: Action) -> PastAction | None:
        """Return the first action with the same input, among those that no reply has asked for yet."""
        for past in named:
            inputs = (past.action.asked_input, past.action.input)
            is_same = any(self._is_same(run, action.name, each, action.input) for each in inputs)
            if past.is_answer or (is_same and past.action not in self.asked):
                return past
        return None

    def step_for(self, recording: Recording, call: ToolCall) -> tuple[Recording, ReplayStep] | None:
        """Return the first call of the same tool with the same arguments, among those not yet taken."""
        known_as = (call.run.sanitizer.name(call.name), call.span.data.attributes[names.TOOL_NAME])
        for owner, step in _tool_steps(recording):
            if not step.is_taken and step.name in known_as:
                recorded = step.span.content.get(names.TOOL_ARGUMENTS)
                # Of a tool that was not wrapped, the record has the arguments as the model wrote them.
                forms = [call.arguments] if is_wrapped(step.span) else [call.arguments, call.action.input]
                if any(self._is_same(call.run, call.name, recorded, given) for given in forms):
                    return owner, step
        return None

    def _is_same(self, run: Run, name: str, recorded: str | None, given: Any) -> bool:
        defaults = mapping(from_json(run.sanitizer.rendered(_defaults(run, name))))
        now = None if given is None else run.sanitizer.rendered(given)
        return self._ignoring.difference(name, _filled(recorded, defaults), _filled(now, defaults)) is None

    def undone(self, recording: Recording, *, unasked: bool = False) -> list[tuple[int | None, str]]:
        """Return the turn and text of each recorded action yet to be taken, or only of the `unasked`."""
        coming = {action.span.span_id for action in self.asked if unasked and action.span}
        found = [
            (step.span.start, step.turn, recorded_call(step))
            for _, step in _tool_steps(recording)
            if step.is_due or (was_refused(step.span) and not step.is_taken)
            if step.span.span_id not in coming
        ]
        for past in _actions(recording):
            span, text = past.action.span, canonical_arguments(past.action.input) or ""
            if not (past.is_answer or past.action in self.asked or (span and is_wrapped(span))):
                found.append((past.turn.span.start, past.turn.index, f"{past.action.name} {text}"))
        return [(turn, text) for _, turn, text in sorted(found, key=lambda each: each[0])]

    def lacks(self, recording: Recording, turn: int | None, call: str) -> Mismatch:
        """Describe a call that the record lacks, beside what the recorded run did in its place."""
        name, undone = call.partition(" ")[0], [text for _, text in self.undone(recording, unasked=True)]
        alike = [text for text in undone if text.startswith(f"{name} ")]
        recorded = next(iter(alike or undone), None) or answer_of(recording.run)
        summary = f"the agent would make a call of {name} that is not recorded"
        return Mismatch(recording, turn, summary, [Difference("action", recorded, call)])


def _relatives(recording: Recording) -> list[Recording]:
    """Return a recording, and then the others under the same outermost run."""
    return list(dict.fromkeys([recording, *recording.outermost.family()]))


def _tool_steps(recording: Recording) -> Iterator[tuple[Recording, ReplayStep]]:
    return ((each, step) for each in _relatives(recording) for step in each.steps if step.span.role == "tool")


def _actions(recording: Recording) -> Iterator[PastAction]:
    for each in _relatives(recording):
        yield from (PastAction(each, turn, action) for turn in each.run.turns for action in turn.actions)


def _defaults(run: Run, name: str) -> dict[str, Any]:
    """Return the values of the arguments that a call may leave out, by the tool's schema and signature."""
    offered = run.state.turn and run.state.turn.tools
    fields = mapping(mapping(offered.schemas.get(name) if offered else None).get("properties"))
    found = {key: field["default"] for key, field in fields.items() if "default" in mapping(field)}
    for spec in wrapped_tools.named(name):
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            parameters = inspect.signature(spec.function).parameters.values()
            found |= {p.name: Snapshot(p.default).value for p in parameters if p.default is not p.empty}
    return found


def _filled(text: str | None, defaults: dict[str, Any]) -> str | None:
    """Return arguments in a form that is equal for equal values."""
    value = from_json(text or "{}")
    return canonical(_whole_numbers(defaults | value)) if type(value) is dict else text


def _whole_numbers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _whole_numbers(item) for key, item in value.items()}
    if type(value) is list:
        return [_whole_numbers(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() else value
