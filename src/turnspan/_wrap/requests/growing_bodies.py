"""Decoding a long JSON body, without decoding again the messages that an open run has already sent.

Messages are reused only for a body that has the very same bytes, so no request can learn of another's.
"""

import json
import os
import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from turnspan._base.locks import Lock
from turnspan._read.formats.wire import Body, json_body
from turnspan._turns.history import History

_FEWEST_BYTES = 32 * 1024  # a shorter body is quickly decoded whole
_MOST_KEPT_BYTES = 8 * 2**20
_UNSETTLED = 6  # the last messages, which may be temporary or have a cache marker
_HISTORY = re.compile(rb'"(messages|contents|input)": ?\[(?=\{)')
_SEPARATOR = re.compile(r", ?(?=\{)")
_STAND_IN = int.from_bytes(os.urandom(16))  # a value that no body has
_read_value = json.JSONDecoder().raw_decode


class Settled(NamedTuple):
    """The first messages of a history, and their bytes up to the start of the next message."""

    messages: list[Any]
    content: bytes


class GrowingBody(dict[str, Any]):
    """A body, with the part that its run's next request is likely to repeat."""

    settled: Settled


_lock = Lock()
_kept: WeakKeyDictionary[History, Settled] = WeakKeyDictionary()  # a run drops its history when it ends


def decode(content: bytes | bytearray) -> Body:
    """What `json_body` gives."""
    if len(content) >= _FEWEST_BYTES and (history := _HISTORY.search(content)):
        try:
            return _decode_from(content, history[1].decode(), history.end())
        except (ValueError, RecursionError):
            pass  # it is laid out in another way, or is no JSON
    return json_body(content)


def _decode_from(content: bytes | bytearray, key: str, start: int) -> GrowingBody:
    with _lock:
        kept = list(_kept.values())
    repeated = (each for each in kept if content.startswith(each.content, start))
    known = max(repeated, key=lambda each: len(each.content), default=Settled([], b""))
    rest, new, starts = content[start + len(known.content) :].decode(), [], [0]
    while True:
        message, end = _read_value(rest, starts[-1])
        new.append(message)
        if (separator := _SEPARATOR.match(rest, end)) is None:
            break
        starts.append(separator.end())
    # Where the stand-in ends up shows whether the messages were the body's own list, and the whole of it.
    outline = json.loads(f"{content[:start].decode()}{_STAND_IN}{rest[end:]}")
    if type(outline) is not dict or outline.get(key) != [_STAND_IN]:
        raise ValueError("the list is not the history")
    body, count = GrowingBody(outline, **{key: known.messages + new}), max(len(new) - _UNSETTLED, 0)
    body.settled = Settled(known.messages + new[:count], known.content + rest[: starts[count]].encode())
    return body


def keep(settled: Settled, history: History) -> None:
    """Remember a request's messages while its run is open, or until newer ones need the room."""
    with _lock:
        _kept.pop(history, None)
        _kept[history] = settled
        room = _MOST_KEPT_BYTES
        for other, each in reversed(list(_kept.items())):
            if (room := room - max(len(each.content), _FEWEST_BYTES)) < 0:
                del _kept[other]
