"""What a wire format must provide. `__init__.py` lists the formats."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from turnspan._model.records import Reply, Request, Server
from turnspan._read.formats.wire import Body


class Accumulator(Protocol):
    """Builds, from a stream's events, the body that the call would have had without streaming."""

    @property
    def complete(self) -> bool:
        """Whether the reply is whole, though its usage may be still to come."""

    def add(self, event: Body) -> bool:
        """Take the next event. True if no more is to be expected."""

    def body(self) -> Body:
        """The reply as far as it has come."""


@dataclass(slots=True, frozen=True)
class Framing:
    """How a stream's bytes divide into frames, each holding at most one JSON event."""

    content_type: str
    # Where each whole frame in the buffer ends. The number is how many bytes were already searched.
    frame_ends: Callable[[bytearray, int], list[int]]
    payload: Callable[[bytes], bytes]  # the JSON text in a frame, or nothing
    end_mark: bytes | None = None  # a payload that says the stream is over


@dataclass(slots=True, frozen=True)
class UsageOption:
    """How to get token counts from a format whose streams leave them out unless asked."""

    fields_to_add: Callable[[Body], Body]  # given a request's body; empty if it already asks for usage
    is_usage_event: Callable[[Body], bool]  # whether an event came only because it was asked for
    home: str  # the domain whose servers are known to accept those fields


class Paths:
    """The URL paths of an API: those with one of these endings, just after a match for the pattern `after`.

    Nearly every path that a program asks for is ruled out by its ending alone.
    """

    __slots__ = ("endings", "pattern")

    def __init__(self, *endings: str, after: str = "(?:^|/)") -> None:
        self.endings = endings
        self.pattern = re.compile(f"{after}(?:{'|'.join(map(re.escape, endings))})$")


@dataclass(slots=True, frozen=True, kw_only=True)
class WireFormat:
    """One model API: how to recognise its calls, read them, and write its replies for a replay."""

    api_names: tuple[str, ...]  # what `read_request` puts in `Request.api`, which journals store
    provider: str  # for a server whose host is not a known provider's
    key_variable: str | None  # a replay sets it, since clients refuse to start without a key

    paths: Paths  # compared with the URL, less its query and any final slash
    is_request: Callable[[Body], bool]
    read_request: Callable[[str, Body, Server], Request]  # from the URL, the body and the server

    is_reply: Callable[[Body], bool]  # for what an `llm` function returns, which has no URL
    read_reply: Callable[[Body], Reply]

    framing: Framing
    accumulator: Callable[[], Accumulator]
    is_event: Callable[[Body], bool] | None = None  # for what an `llm` function yields
    usage_option: UsageOption | None = None
    # Found in each server-sent event that may end the stream or be the usage event. Others are read later.
    urgent_mark: re.Pattern[bytes] | None = None
    # Fewer frames that add up to the same reply as those left for later, given the event that follows them.
    condense: Callable[[bytes, Body], bytes] = lambda frames, next_event: frames

    # A recorded reply as frames, given the request's body and whether the stream ran to its end.
    write_stream: Callable[[Body, Body, bool], Iterator[bytes]]
