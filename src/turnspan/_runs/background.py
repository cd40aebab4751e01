"""Model calls whose replies the server works out in the background, and the program fetches later."""

import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakSet, WeakValueDictionary

from turnspan._model.records import Reply

if TYPE_CHECKING:
    from turnspan._runs.model_call import ModelCall

_calls: "WeakValueDictionary[str, ModelCall]" = WeakValueDictionary()  # by the reply's id
_unchecked: "WeakSet[ModelCall]" = WeakSet()  # those that ended before their replies came
_guarded: "deque[ModelCall]" = deque(maxlen=256)  # kept alive, as their replies may be fetched after the run


class _Wait:
    """Holds a call open between polls. Its run ends it as it would a stream that nobody reads."""

    paused_at = None
    is_waiting = False

    def __init__(self, call: "ModelCall", reply: Reply) -> None:
        self._call, self._reply, self.read_at = call, reply, time.monotonic()

    def end(self) -> None:
        if not self._call.ended:
            _unchecked.add(self._call)
            self._call.finish(replace(self._reply, is_queued=False), partial=True)


def keep_waiting(call: "ModelCall", reply: Reply | None) -> bool:
    """Leave a call open if its reply is still to be fetched. False if the call should end."""
    if reply is None or not (reply.is_queued and reply.id) or call.ended or call.run.ended:
        return False
    if call.guards_actions and call not in _guarded:
        _guarded.append(call)
    _calls[reply.id] = call
    call.keep_open(_Wait(call, reply))
    return True


def call_awaiting(reply_id: str) -> "ModelCall | None":
    """The call that must see this reply before the program does. None once it has been read and passed."""
    call = _calls.get(reply_id)
    return call if call and (not call.ended or call.refusal or call in _unchecked) else None


def take(call: "ModelCall", reply: Reply) -> None:
    """Give a call the reply that was fetched for it. The first whole one ends it."""
    if not call.ended:
        call.finish(reply)
    elif call in _unchecked and not reply.is_queued:
        call.check_actions(reply)
        _unchecked.discard(call)
