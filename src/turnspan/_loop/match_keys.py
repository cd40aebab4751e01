"""The keys by which a request is recognised as the next of a run that no wrapper marks."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from turnspan import _grammar as grammar
from turnspan._loop.actions import Step, input_key
from turnspan._loop.history import fingerprint
from turnspan._loop.prompts import SYSTEM_ROLES
from turnspan._model.records import Message, Reply, Request, parts_of, text_of

Key = tuple[Hashable, ...]

_LOOKBACK = 8
_PROMPT_MESSAGES = 4
_SIGN = 48
_MOST_TRIES = 64
_BEFORE_PARTING, _AFTER_PARTING = 512, 8192


class HistoryPosition(NamedTuple):
    """Where a history stands: how it began, how long it is, and its last message."""

    conversation: str | None
    opening: int
    length: int
    anchor: int


def _opening(request: Request) -> int:
    for position in range(len(request.items)):
        if (message := request.message(position))["role"] not in SYSTEM_ROLES:
            return fingerprint(message)
    return 0


def place_of(request: Request, conversation: str | None) -> HistoryPosition:
    length = len(request.items)
    return HistoryPosition(
        conversation, _opening(request), length, fingerprint(request.message(length - 1)) if length else 0
    )


def _echo(messages: Sequence[Message]) -> Hashable:
    """What stays the same when a loop sends a reply back."""
    calls = [part for message in messages for part in message["parts"] if part["type"] == "tool_call"]
    if calls:
        return hash(tuple([(call.get("id"), call["name"], repr(call.get("arguments"))) for call in calls]))
    # A loop that parses a reply and prints it again chooses its own quotes and spacing.
    text = grammar.split_reasoning(text_of(messages[-1]))[1]
    return hash("".join(text.replace('"', "").replace("'", "").split()))


def _last_reply(request: Request) -> tuple[int, int]:
    end = len(request.items)
    while end and request.message(end - 1)["role"] != "assistant":
        end -= 1
    start = end
    while start and end - start < 128 and request.message(start - 1)["role"] == "assistant":
        start -= 1
    return start, end


def has_history(request: Request) -> bool:
    return request.chained or _last_reply(request)[1] > 0


def expected_keys(place: HistoryPosition, reply: Reply, server_conversation: str | None) -> list[Key]:
    echo = _echo([reply.message])
    keys: list[Key] = [
        ("exact", place, echo),
        ("echo", place.conversation, place.opening, echo),
        ("place", place),
        ("trimmed", place.conversation, echo),
    ]
    if reply.id:
        keys.append(("response", reply.id))
    if server_conversation:
        keys.append(("conversation", server_conversation))
    return keys


def request_keys(request: Request, place: HistoryPosition) -> Iterator[Key]:
    """From the surest to the least sure."""
    if request.previous_response_id:
        yield ("response", request.previous_response_id)
    if request.server_conversation:
        yield ("conversation", request.server_conversation)
    yield ("retry", place)
    if request.chained:
        return

    def before(position: int) -> HistoryPosition:
        return HistoryPosition(
            place.conversation, place.opening, position, fingerprint(request.message(position - 1))
        )

    start, end = _last_reply(request)
    echo = _echo([request.message(position) for position in range(start, end)]) if end else None
    if start:
        yield ("exact", before(start), echo)
    # The loop rewrote the reply, or left it out.
    for position in range(place.length - 1, max((start if end else place.length) - _LOOKBACK, 0), -1):
        yield ("place", before(position))
    if end:
        yield ("echo", place.conversation, place.opening, echo)
        yield ("trimmed", place.conversation, echo)
        calls = [call for at in range(start, end) for call in parts_of(request.message(at), "tool_call")]
        if calls:
            yield from action_keys(place, start, calls[0]["name"], calls[0].get("arguments"))


def action_keys(place: HistoryPosition, position: int, name: str, arguments: Any) -> list[Key]:
    """For a loop that sends an action back as a native call, and rewords the message before it."""
    action = (place.conversation, position, hash((name, input_key(arguments))))
    # Early on, the message that is reworded is the opening itself.
    return [("action", *action, place.opening), *([("action", *action)] if position <= 2 else [])]


def looks_like_agent_request(request: Request) -> bool:
    """Whether a fresh conversation can act: it offers tools, or its prompt teaches a text loop."""
    return bool(request.tools) or grammar.teaches_a_loop(f"{request.instructions}\n{prompt_text(request)}")


def task_of(request: Request) -> str:
    """What a fresh conversation was asked."""
    return text_of(request.message(len(request.items) - 1)).strip() if request.items else ""


def prompt_text(request: Request) -> str:
    """The text in which a scratchpad may be growing."""
    length = len(request.items)
    positions = range(max(length - _PROMPT_MESSAGES, 0), length)
    return "\n".join([text_of(request.message(position)) for position in positions])


def signs_of(steps: list[Step], reply: str) -> list[str]:
    """What a growing prompt will hold if it follows this reply, however the loop words its copy."""
    if not steps or steps[0].name == "code":
        return [reply.strip()[:_SIGN]]
    given = steps[0].input
    values = given.values() if type(given) is dict else [given]
    # Quoting and escapes differ between a reply and a loop's copy of it.
    plain = [v[:_SIGN] for v in values if type(v) is str and v.isascii() and v.isprintable()]
    return [steps[0].name, *[value for value in plain if not set(value) & set("\\\"'")]]


def holds(text: str, sign: str) -> bool:
    """As whole words, so that `2-0` is not found in `22-0`. A sign that was cut has no end."""
    opens, closes = _is_word(sign[:1]), len(sign) < _SIGN and _is_word(sign[-1:])
    at = -1
    for _ in range(_MOST_TRIES):
        if (at := text.find(sign, at + 1)) < 0:
            return False
        # The letter of an escape, as in `\\nsearch`, is no part of a word.
        joined = opens and at > 0 and _is_word(text[at - 1]) and text[max(at - 2, 0)] != "\\"
        if not (joined or (closes and _is_word(text[at + len(sign) : at + len(sign) + 1]))):
            return True
    return False


def _is_word(character: str) -> bool:
    return character.isascii() and character.isalnum()


def line_with(reply: str, sign: str) -> str:
    """The last line of a reply that holds the sign, or else its last line."""
    reply = reply.strip()
    at = reply.rfind(sign) % (len(reply) + 1)
    return reply[reply.rfind("\n", 0, at) + 1 :].partition("\n")[0].strip()


def window(text: str, parting: int) -> str:
    """Where a prompt parts from the one most like it, the loop has put the last reply."""
    return text[max(parting - _BEFORE_PARTING, 0) : parting + _AFTER_PARTING]
