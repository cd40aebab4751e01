"""What is new in a request, as pieces that each have one source and a size in bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from turnspan._model.charges import Source
from turnspan._model.records import Message, Part, text_of
from turnspan._read import grammar
from turnspan._turns.history import Delta, reply_group
from turnspan._turns.prompts import SYSTEM_ROLES

LABEL_BYTES = 32  # what a loop may put round a reply or a result, such as "Observation:"
_MEDIA_BYTES = 3000  # the text that has about as many tokens as an image
_MEDIA = ("blob", "uri", "file")
_RESULTS = ("tool_call_response", "server_tool_call_response")

Acted = Sequence[tuple[str, int]]  # each tool of a turn, and the size of its observation


class Piece(NamedTuple):
    """A part of a request that has one source."""

    source: Source
    tool: str | None
    size: int


class Sent(NamedTuple):
    """How a request differs from the one before it, and what it was answered with."""

    new: Sequence[Sequence[Piece]]  # for each message that `carried` leaves out
    carried: Sequence[Sequence[int]] | None = None  # as in `Delta`; None if every message is sent again
    instructions: int = 0
    tools: int = 0
    is_chained: bool = False  # the server supplies the history, with the last reply
    has_grown: bool = False  # `new` adds to the message whose place it takes
    kept: int | None = None  # how much of that message is left, if it may have lost some
    has_reasoning: bool = False  # it sends reasoning back
    reply_size: int | None = None  # without reasoning; None if that is unknown
    reply_has_reasoning: bool = False
    ran_hosted_tools: bool = False  # so the input that was billed is more than was sent


def bytes_in(text: str) -> int:
    """A text's size in UTF-8, which follows its tokens more closely than its length does."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _size(part: Part) -> int:
    kind = part["type"]
    if kind == "text":
        return bytes_in(part["content"])
    if kind == "tool_call":
        return len(part["name"]) + bytes_in(str(part.get("arguments")))
    if kind == "tool_call_response":
        text = str(part.get("response"))
        return bytes_in(text) + _MEDIA_BYTES * text.count('"modality": "image"')
    return 0 if kind == "reasoning" else _MEDIA_BYTES if kind in _MEDIA else bytes_in(str(part))


def _observed(acted: Acted, size: int) -> list[Piece]:
    """A text that holds these tools' results, shared out by their sizes."""
    whole = sum([part + 1 for _, part in acted])
    return [Piece("observation", tool, size * (part + 1) // whole) for tool, part in acted]


class RequestReader:
    """Reads one run's requests, in order, and remembers which tool each call's id stands for."""

    __slots__ = ("_reply_size", "_tools", "_unanswered")

    def __init__(self) -> None:
        self._tools: dict[str, str] = {}
        self._unanswered: list[str] = []  # for an API whose results have no ids
        self._reply_size = 0

    def read(
        self,
        delta: Delta,
        *,
        instructions: int = 0,
        tools: int = 0,
        acted: Acted = (),
        reply: Message | None = None,
        is_chained: bool = False,
    ) -> Sent:
        """Read a request and its reply. `acted` is of the turn before, and the two numbers are sizes."""
        messages, kept = delta.new, None
        kinds = {part["type"] for message in messages for part in message["parts"]}
        acted = () if "tool_call_response" in kinds else acted
        is_rebuilt = delta.shape == "rewritten" and len(messages) == 1 and bool(delta.added or acted)
        if delta.shape == "grown" or is_rebuilt:
            size = bytes_in(text_of(messages[0]))
            if is_rebuilt:
                step = self._reply_size + sum([part + LABEL_BYTES for _, part in acted])
                added = min(step, bytes_in(delta.added) if delta.added else size)
                size, kept = added, size - added
            new = [self._step(size, acted)]
        else:
            new = self._read_messages(messages, None if delta.shape == "first" else acted, is_chained)
        said = [] if reply is None else reply["parts"]
        if is_chained or not new:  # otherwise the next request will show the reply's calls
            self._unanswered = []
        self._reply_size = sum(
            [self._piece(part, "assistant").size for part in said if part["type"] not in _RESULTS]
        )
        replied = {part["type"] for part in said}
        return Sent(
            new,
            None if is_chained else delta.carried,
            instructions,
            tools,
            is_chained,
            delta.shape == "grown" or is_rebuilt,
            kept,
            # Encrypted reasoning is read as a message with no parts.
            is_chained or "reasoning" in kinds or not all(new),
            self._reply_size,
            "reasoning" in replied,
            "server_tool_call" in replied,
        )

    def _read_messages(
        self, messages: list[Message], acted: Acted | None, is_chained: bool
    ) -> list[list[Piece]]:
        """`acted` is None if the messages' own text must show which tools ran."""
        start, end = reply_group(messages)
        new: list[list[Piece]] = []
        for at, message in enumerate(messages):
            role, is_after_reply = message["role"], at > 0 and messages[at - 1]["role"] == "assistant"
            source: Source = (
                "system" if role in SYSTEM_ROLES else "assistant" if role == "assistant" else "user"
            )
            if source == "assistant" and not is_after_reply:
                self._unanswered = []
            pieces = [self._piece(part, source) for part in message["parts"]]
            is_latest = acted is not None and at >= start
            ran = (
                acted
                if is_latest
                else _asked_in(messages[at - 1])
                if is_after_reply and source == "user"
                else ()
            )
            # In a text loop, a result is plain text: after the reply, or in one message with it.
            if ran and (source != "system" or is_after_reply) and role != "tool":
                size = sum([piece.size for piece in pieces])
                if source != "assistant" and (end or is_chained):
                    pieces = _observed(ran, size)
                elif (
                    source != "assistant" or size > self._reply_size + LABEL_BYTES or at == len(messages) - 1
                ):
                    pieces = self._step(size, ran)
            elif role == "tool" and pieces and pieces[0].source == "user":
                pieces = _observed(ran, pieces[0].size) if ran else pieces
            new.append(pieces)
        return new

    def _piece(self, part: Part, source: Source) -> Piece:
        kind, call_id = part["type"], part.get("id")
        if kind in _RESULTS:
            in_order = self._unanswered.pop(0) if self._unanswered else None
            return Piece("observation", self._tools.get(call_id or "") or in_order, _size(part))
        if kind in ("tool_call", "server_tool_call"):
            self._unanswered.append(part["name"])
            if call_id:
                self._tools[call_id] = part["name"]
        return Piece(source, None, _size(part))

    def _step(self, size: int, acted: Acted) -> list[Piece]:
        """Split a text that has the last reply, and then its results or the user's next words."""
        rest = min(size, max(size - self._reply_size, sum([part for _, part in acted])))
        after = _observed(acted, rest) if acted else [Piece("user", None, rest)]
        return [Piece("assistant", None, size - rest), *after]


def _asked_in(reply: Message) -> Acted:
    """The tools that an earlier reply asks for in its text."""
    reading = grammar.read_reply(text_of(reply))
    return () if reading.tentative else [(action.name, 0) for action in reading.actions]
