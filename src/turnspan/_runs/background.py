"""Model calls whose replies the server works out in the background, and the program fetches later."""

import time
from collections import deque
from dataclasses import replace
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from turnspan._model.records import Reply
from turnspan._runs import budgets
from turnspan._runs.run import OpenStream, Run


class Call(Protocol):
    """What is needed here of a `ModelCall`."""

    run: Run
    refusal: BaseException | None

    @property
    def ended(self) -> bool: ...

    @property
    def guards_actions(self) -> bool: ...

    def keep_open(self, stream: OpenStream) -> None: ...

    def finish(self, reply: Reply | None, *, partial: bool = False) -> None: ...

    def check_actions(self, reply: Reply) -> None: ...


_NEED_THE_REPLY = ("max_tokens", "max_cost_usd", "check_answer", "allow", "approve")

_calls: WeakValueDictionary[str, Call] = WeakValueDictionary()  # by the reply's id
_unchecked: WeakSet[Call] = WeakSet()  # those that ended before their replies came
_guarded: deque[Call] = deque(maxlen=256)  # kept alive, as their replies may be fetched after the run


class _Wait:
    """Holds a call open between polls. Its run ends it as it would a stream that nobody reads."""

    paused_at = None
    is_waiting = False

    def __init__(self, call: Call, reply: Reply) -> None:
        self._call, self._reply, self.read_at = call, reply, time.monotonic()

    def end(self) -> None:
        if not self._call.ended:
            _unchecked.add(self._call)
            why = "a background response was not fetched through the openai client while its run was open"
            budgets.note_unenforced(self._call.run.principal.guards, _NEED_THE_REPLY, why)
            self._call.finish(replace(self._reply, is_queued=False), partial=True)


def keep_waiting(call: Call, reply: Reply | None) -> bool:
    """Leave a call open if its reply is still to be fetched. False if the call should end."""
    if reply is None or not (reply.is_queued and reply.id) or call.ended or call.run.ended:
        return False
    if call.guards_actions and call not in _guarded:
        _guarded.append(call)
    _calls[reply.id] = call
    call.keep_open(_Wait(call, reply))
    return True


def call_awaiting(reply_id: str) -> Call | None:
    """The call that must see this reply before the program does. None once it has been read and passed."""
    call = _calls.get(reply_id)
    return call if call and (not call.ended or call.refusal or call in _unchecked) else None


def take(call: Call, reply: Reply) -> None:
    """Give a call the reply that was fetched for it. The first whole one ends it."""
    if not call.ended:
        call.finish(reply)
    elif call in _unchecked and not reply.is_queued:
        call.check_actions(reply)
        _unchecked.discard(call)
