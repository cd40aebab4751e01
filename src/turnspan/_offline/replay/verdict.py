"""How a replay went, in words."""

from typing import NamedTuple

from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._offline.diff.text import Difference, show
from turnspan._offline.replay.matching import Mismatch
from turnspan._offline.replay.recording import Recording
from turnspan._text.redact import MASK
from turnspan._text.terminal import counted, harmless


class Halt(BaseException):
    """Stops the program. It is no `Exception`, so that a loop does not take it for a failure to retry."""


class Refusal(NamedTuple):
    """Why a replay cannot go on, though the program has not departed from the recording."""

    reason: str
    recording: Recording | None = None


def describe(trouble: Mismatch | Refusal, wanted: Recording) -> str:
    """Return the message for a replay that differed or was refused."""
    recording = trouble.recording or wanted
    name = _name(recording, wanted)
    if isinstance(trouble, Refusal):
        return harmless(f"cannot replay {name.removesuffix(',')}: {trouble.reason}.")
    place = "outside its turns" if trouble.turn is None else f"at turn {trouble.turn}"
    lines = [harmless(f"R{name[1:]} differs {place}: {trouble.summary}.")]
    for difference in trouble.differences:
        lines += ["", *show(difference)]
    if trouble.differences:
        lines += ["", "(- recorded, + now)"]
    if any((d.before or "").count(MASK) != (d.after or "").count(MASK) for d in trouble.differences):
        lines.append("Text is compared after redaction. Are the redaction settings those of the recording?")
    return "\n".join(lines)


def _name(recording: Recording, wanted: Recording) -> str:
    if recording is wanted:
        return recording.name
    agent = recording.run.span.attributes.get(names.AGENT_NAME)
    if recording in wanted.family():
        return f"{recording.name} ({agent}), nested in {wanted.name},"
    order = "before" if recording.run.span.start < wanted.run.span.start else "after"
    return f"{recording.name} ({agent}), which the program makes {order} {wanted.name},"


def answer_of(run: RecordedRun) -> str | None:
    """Return a run's answer, if it has one."""
    spans = [run.span, *(turn.span for turn in run.turns[-1:])]
    return next((str(span.content[names.ANSWER]) for span in spans if names.ANSWER in span.content), None)


def summarise_live(wanted: Recording, new: RecordedRun | None) -> str:
    """Return the message for a live replay that acted the same, with the answer if that is another."""
    answers = answer_of(wanted.run), None if new is None else answer_of(new)
    change = [] if answers[0] == answers[1] else ["", *show(Difference("answer", *answers))]
    return "\n".join([f"R{wanted.name[1:]} acts the same.", *change])


def summarise(wanted: Recording) -> str:
    """Return the message for a replay that was the same."""
    family = list(wanted.family())
    taken = [step for recording in family for step in recording.steps if step.is_taken]
    chats = sum(step.is_chat for step in taken)
    counts = [
        counted(sum(len(recording.run.turns) for recording in family), "turn"),
        counted(chats, "model call"),
        counted(len(taken) - chats, "wrapped tool call"),
    ]
    nested = f", with {counted(len(family) - 1, 'nested run')}" if len(family) > 1 else ""
    return f"R{wanted.name[1:]} replayed the same: {', '.join(counts)}{nested}."
