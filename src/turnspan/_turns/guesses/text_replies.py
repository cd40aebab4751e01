"""What a reply in text means, where its grammar alone does not say."""

from collections.abc import Mapping
from typing import Any

from turnspan._read import grammar
from turnspan._read.grammar import Reading
from turnspan._turns.actions import Action
from turnspan._turns.guesses.observations import ends_itself
from turnspan._turns.inputs import ReadReply
from turnspan._turns.prompts import PromptState

_CLOSERS = ("}", "]", ")", ">", "```")


def as_taught(reply: ReadReply, prompts: PromptState) -> ReadReply | None:
    """Read a reply that no grammar takes for an action by the forms that its prompt teaches."""
    reading, text = reply.reading, grammar.split_reasoning(reply.text)[1]
    if (taught := grammar.read_taught(text, prompts.teaching)) is None:
        return None
    asked, before = taught
    call = text.strip()[len(before) :].strip()
    is_marked_answer = (reading.answer or "").strip() not in (text.strip(), call)
    if reading.outcome == "final" and is_marked_answer:
        return None
    thought = reading.thought and reading.thought.partition(call)[0].strip()
    guess = Reading("action", thought or before or None, [asked], reading.answer or text, tentative=True)
    return ReadReply(reply.text, guess, [Action(asked.name, asked.input, asked_name=asked.name)])


def given_tools(reading: Reading, text: str, offered: Mapping[str, Any]) -> Reading:
    """Revise the reading of a text, for a model that had tools on offer and called none natively."""
    is_code_or_prose = reading.tentative or (reading.answer or "").strip() == text.strip()
    if is_code_or_prose and (fenced := grammar.read_named_fence(text, offered)) is not None:
        thought = reading.thought or text.partition("```")[0].strip() or None
        reading = Reading("action", thought, [fenced], text.strip(), tentative=True)
    if reading.actions and not reading.tentative and reading.actions[0].name not in offered:
        # A model with tools calls them natively, so this is more likely an answer that looks like a call.
        reading.tentative, reading.answer = True, text.strip()
    return reading


def is_whole(reply: ReadReply) -> bool:
    """Whether a text that ran out of tokens had already given an action, or closed a marked answer."""
    if reply.actions:
        return not reply.reading.tentative or ends_itself(reply.actions)
    text, answer = reply.text.rstrip(), (reply.reading.answer or "").strip()
    is_closed = not text.endswith(answer) and (answer in text or text.endswith(_CLOSERS))
    return reply.reading.outcome == "final" and is_closed
