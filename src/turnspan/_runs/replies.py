"""Reading a model's reply into the record that the state machine takes. It may call the user's parser."""

from collections.abc import Callable, Mapping
from typing import Any

from turnspan._base.faults import contained
from turnspan._model.records import Message, Part, parts_of, text_of
from turnspan._model.values import Snapshot
from turnspan._read import grammar
from turnspan._read.grammar import ParsedAction, Reading
from turnspan._turns.actions import Action, native_action
from turnspan._turns.guesses import text_replies
from turnspan._turns.inputs import ReadReply
from turnspan._turns.prompts import PromptState, tools_added_by
from turnspan._turns.states import ReadAs

_PARSER_KEYS = frozenset({"thought", "action", "input", "answer"})
_PAUSES = ("pause_turn", "compaction")


def read_message(
    message: Message,
    cue: str | None = None,
    offered: Mapping[str, Any] | None = None,
    parser: Callable[[str], Any] | None = None,
    prompts: PromptState | None = None,
    on_fault: Callable[[Exception], None] | None = None,
) -> ReadReply:
    """Read a reply by its native tool calls, else by the user's parser, else by the grammars.

    `cue` is the label that the prompt ended in. `offered` has the schema of each tool on offer.
    `on_fault` hears of a reader that failed, and so may have missed an action.
    """
    if is_to_be_continued(message):  # it is read once it is whole
        return ReadReply("", Reading("unparsed"), [], ReadAs.PAUSED)
    reply = _read_parts(message, cue, offered or {}, parser, on_fault)
    if prompts is not None and not (offered or parser or reply.actions):
        with contained("reading a reply", on_fault):
            reply = text_replies.as_taught(reply, prompts) or reply
    reason, stopped_short = message.get("finish_reason"), None
    if reason in _PAUSES and not parts_of(message, "tool_call"):
        stopped_short = ReadAs.PAUSED
    elif reason in ("content_filter", "error") or (
        reason == "length" and not _is_whole(reply, message, offered or {})
    ):
        stopped_short = ReadAs.CUT_OFF
    return ReadReply(reply.text, reply.reading, reply.actions, stopped_short, tools_added_by([message]))


def is_to_be_continued(message: Message) -> bool:
    """Whether a reply is only a start. One with a tool call is not, since the program may act on it."""
    return message.get("finish_reason") == "continuation" and not parts_of(message, "tool_call")


def _is_whole(reply: ReadReply, message: Message, offered: Mapping[str, Any]) -> bool:
    """Whether a reply that ran out of tokens can be acted on all the same."""
    if calls := parts_of(message, "tool_call"):
        first = calls[0]
        is_parsed = type(first.get("arguments")) is not str
        # A call that was cut before its first argument looks like one that has none.
        has_arguments = is_parsed and bool(first.get("arguments")) and not _is_incomplete(first, offered)
        return len(calls) > 1 or has_arguments
    return text_replies.is_whole(reply)


def _read_parts(
    message: Message,
    cue: str | None,
    offered: Mapping[str, Any],
    parser: Callable[[str], Any] | None,
    on_fault: Callable[[Exception], None] | None,
) -> ReadReply:
    text, reasoning = text_of(message), text_of(message, "reasoning")
    if calls := parts_of(message, "tool_call"):
        return _read_calls(calls, text, reasoning, offered)
    reading = None
    if parser is not None:
        with contained("the parser", on_fault):
            reading = _from_parser(parser(text))
    if reading is None:
        reading = Reading("unparsed", tentative=True)
        with contained("reading a reply", on_fault):
            if text.strip():
                reading = grammar.read_reply(text, cue, offered)
    if offered:
        reading = text_replies.given_tools(reading, text, offered)
    if reasoning:
        reading.thought = reasoning
    actions = [Action(asked.name, asked.input, asked_name=asked.name) for asked in reading.actions]
    return ReadReply(text, reading, actions)


def _read_calls(calls: list[Part], text: str, reasoning: str, offered: Mapping[str, Any]) -> ReadReply:
    thought = reasoning or (grammar.bare_thought(text) if text else None)
    actions = [
        native_action(call)
        for call in calls
        if not grammar.is_finish(call["name"]) or _is_incomplete(call, offered)
    ]
    if not actions:
        final = Reading("final", thought, answer=grammar.finish_answer(calls[0].get("arguments")))
        return ReadReply(text, final, [])
    answer = grammar.submitted_answer(actions[0].name, actions[0].input) if len(actions) == 1 else None
    return ReadReply(text, Reading("action", thought, answer=answer, tentative=answer is not None), actions)


def _is_incomplete(call: Part, offered: Mapping[str, Any]) -> bool:
    """Whether a call lacks a required field. A loop sends such an answer back, as it does any bad call."""
    schema, arguments = offered.get(call["name"]), call.get("arguments")
    required = schema.get("required") if type(schema) is dict else None
    if type(required) is not list or type(arguments) is not dict:
        return False
    return any(type(name) is str and name not in arguments for name in required)


def _from_parser(parsed: Mapping[str, Any] | None) -> Reading | None:
    if parsed is None:
        return None
    if not _PARSER_KEYS.issuperset(parsed.keys()):
        raise KeyError(f"a parser returns only {sorted(_PARSER_KEYS)}")
    thought = None if parsed.get("thought") is None else str(parsed["thought"])
    if parsed.get("action"):
        asked = ParsedAction(str(parsed["action"]), Snapshot(parsed.get("input")).value)
        return Reading("action", thought, [asked])
    if parsed.get("answer") is not None:
        return Reading("final", thought, answer=str(parsed["answer"]))
    return Reading("unparsed", thought)
