"""The keys by which a request is recognised as the next of a run that no wrapper marks."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from turnspan._model.records import Message, Reply, Request, parts_of, text_of
from turnspan._read import grammar
from turnspan._runs.principal import Owner
from turnspan._turns.actions import Action, input_key
from turnspan._turns.guesses.requests import last_reply, prompt_text
from turnspan._turns.history import fingerprint
from turnspan._turns.prompts import SYSTEM_ROLES

Key = tuple[Hashable, ...]

_LOOKBACK = 8
_SNIPPET = 48
_MOST_TRIES = 64
_SAID = ("content", "name", "arguments", "response")
_BEFORE_PARTING, _AFTER_PARTING = 512, 8192


class HistoryPosition(NamedTuple):
    """Where a history stands: whose it is, how it began, how long it is, and its last message."""

    owner: Owner
    opening: int
    length: int
    anchor: int


def _opening(request: Request) -> int:
    for position in range(len(request.items)):
        if (message := request.message(position))["role"] not in SYSTEM_ROLES:
            return fingerprint(message)
    return 0


def position_of(request: Request, owner: Owner) -> HistoryPosition:
    """Where a request's history stands."""
    length = len(request.items)
    return HistoryPosition(
        owner, _opening(request), length, fingerprint(request.message(length - 1)) if length else 0
    )


def _echo(messages: Sequence[Message]) -> Hashable:
    """What stays the same when a loop sends a reply back."""
    calls = [part for message in messages for part in message["parts"] if part["type"] == "tool_call"]
    if calls:
        return hash(tuple([(call.get("id"), call["name"], repr(call.get("arguments"))) for call in calls]))
    # A loop that parses a reply and prints it again chooses its own quotes and spacing.
    text = grammar.split_reasoning(text_of(messages[-1]))[1]
    return hash("".join(text.replace('"', "").replace("'", "").split()))


def expected_keys(where: HistoryPosition, reply: Reply, server_conversation: str | None) -> list[Key]:
    """The keys that the request which follows this reply may have."""
    keys: list[Key] = [("place", where)]
    for echo in {_echo([choice]) for choice in reply.outputs or [reply.message]}:
        keys += [("exact", where, echo), ("echo", where.owner, where.opening, echo)]
        keys.append(("trimmed", where.owner, echo))
    if reply.id:
        keys.append(("response", where.owner, reply.id))
    if server_conversation:
        keys.append(("conversation", where.owner, server_conversation))
    return keys


def _cut_at(request: Request, where: HistoryPosition, length: int) -> HistoryPosition:
    """Where the request's history stood when it had only so many messages."""
    return HistoryPosition(where.owner, where.opening, length, fingerprint(request.message(length - 1)))


def _echo_in(request: Request, start: int, end: int) -> Hashable:
    return _echo([request.message(position) for position in range(start, end)])


def sure_keys(request: Request, where: HistoryPosition) -> Iterator[Key]:
    """The keys of a run that the request names, or whose whole history and reply it repeats."""
    if request.previous_response_id:
        yield ("response", where.owner, request.previous_response_id)
    if request.server_conversation:
        yield ("conversation", where.owner, request.server_conversation)
    start, end = (0, 0) if request.chained else last_reply(request)
    if start:
        yield ("exact", _cut_at(request, where, start), _echo_in(request, start, end))


def earlier_positions(request: Request, where: HistoryPosition) -> Iterator[HistoryPosition]:
    """Where a run may have stood, if the loop has reworded its reply or left it out. Latest first."""
    start, end = last_reply(request)
    for length in range(where.length - 1, max((start if end else where.length) - _LOOKBACK, 0), -1):
        yield _cut_at(request, where, length)


def reply_keys(request: Request, where: HistoryPosition) -> Iterator[Key]:
    """The keys of a run whose reply the request repeats, though the history before that has changed."""
    start, end = last_reply(request)
    if end:
        echo = _echo_in(request, start, end)
        yield ("echo", where.owner, where.opening, echo)
        yield ("trimmed", where.owner, echo)
        calls = [call for at in range(start, end) for call in parts_of(request.message(at), "tool_call")]
        if calls:
            yield from action_keys(where, start, calls[0]["name"], calls[0].get("arguments"))


class LatestMessages:
    """The end of a request, where its run's last reply and results are. It is read only when asked."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._read: tuple[str, frozenset[str]] | None = None

    @property
    def text(self) -> str:
        """All that the messages say, with the names and arguments of their calls."""
        return self._read_once()[0]

    @property
    def call_ids(self) -> frozenset[str]:
        """The ids of their native tool calls."""
        return self._read_once()[1]

    def _read_once(self) -> tuple[str, frozenset[str]]:
        if self._read is None:
            request, length = self._request, len(self._request.items)
            start, end = last_reply(request)
            first = max((start if end else length) - _LOOKBACK, 0)
            parts = [part for at in range(first, length) for part in request.message(at)["parts"]]
            said = [str(part[key]) for part in parts for key in _SAID if key in part]
            ids = [part["id"] for part in parts if part["type"] == "tool_call" and part.get("id")]
            self._read = "\n".join(said), frozenset(ids)
        return self._read


def action_keys(where: HistoryPosition, position: int, name: str, arguments: Any) -> list[Key]:
    """The keys for a loop that sends an action back as a native call, and rewords the message before it."""
    action = (where.owner, position, hash((name, input_key(arguments))))
    # Early on, the message that is reworded is the opening itself.
    return [("action", *action, where.opening), *([("action", *action)] if position <= 2 else [])]


def expected_snippets(actions: list[Action], reply: str) -> list[str]:
    """What a growing prompt will hold if it follows this reply, however the loop words its copy."""
    if not actions or actions[0].name == "code":
        return [reply.strip()[:_SNIPPET]]
    values = _values_in(actions[0].input)
    # Quoting and escapes differ between a reply and a loop's copy of it.
    plain = [v[:_SNIPPET] for v in values if type(v) is str and v.isascii() and v.isprintable()]
    return [actions[0].name, *[value for value in plain if not set(value) & set("\\\"'")]]


def _values_in(given: Any) -> list[Any]:
    """The values of an action's arguments, with the first item standing for each list."""
    values = given.values() if type(given) is dict else [given]
    return [value[0] if type(value) is list and value else value for value in values]


def growing_text(request: Request) -> str:
    """The prompt in which a scratchpad may be growing. The instructions may say whose it is."""
    text = prompt_text(request)
    return f"{request.instructions}\n{text}" if request.instructions else text


def holds(text: str, snippet: str) -> bool:
    """Whether the text has the snippet as whole words, so that `2-0` is not found in `22-0`."""
    opens, closes = _is_word(snippet[:1]), len(snippet) < _SNIPPET and _is_word(snippet[-1:])
    at = -1
    for _ in range(_MOST_TRIES):
        if (at := text.find(snippet, at + 1)) < 0:
            return False
        # The letter of an escape, as in `\\nsearch`, is no part of a word.
        joined = opens and at > 0 and _is_word(text[at - 1]) and text[max(at - 2, 0)] != "\\"
        if not (joined or (closes and _is_word(text[at + len(snippet) : at + len(snippet) + 1]))):
            return True
    return False


def _is_word(character: str) -> bool:
    return character.isascii() and character.isalnum()


def line_with(reply: str, snippet: str) -> str:
    """The last line of a reply that holds the snippet, or else its last line."""
    reply = reply.strip()
    at = reply.rfind(snippet) % (len(reply) + 1)
    return reply[reply.rfind("\n", 0, at) + 1 :].partition("\n")[0].strip()


def window(text: str, parting: int) -> str:
    """The text round the point where a prompt parts from the one most like it. The last reply is there."""
    return text[max(parting - _BEFORE_PARTING, 0) : parting + _AFTER_PARTING]
