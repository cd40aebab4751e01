"""Asking a stream for the token counts that it would leave out, unless its server rejects that."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from turnspan._base.steps import Steps
from turnspan._model.records import Request
from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import UsageOption
from turnspan._runs.runtime import Runtime

# A server may not know the field, or the request may have been signed without it.
_REJECTIONS = (400, 401, 403, 422)
_MOST_SERVERS = 1024
# Whether each server, for each model, has accepted the added fields.
_accepts_fields: "weakref.WeakKeyDictionary[Runtime, dict[object, bool]]" = weakref.WeakKeyDictionary()


class UsageRequest:
    """The `fields` that are added to one request. There are none once its server has rejected them."""

    def __init__(self, fields: Body, known: dict[object, bool], server: object, *, is_sure: bool) -> None:
        self.fields = fields
        self._known, self._server, self._is_sure = known, server, is_sure

    @classmethod
    def of(
        cls, runtime: Runtime, option: UsageOption, request: Request, body: Body, *, has_budget: bool
    ) -> "UsageRequest | None":
        """None if the request is to be sent as it is."""
        server, setting = request.server, runtime.settings.stream_usage
        is_own_host = f".{server.address}".endswith(f".{option.home}")
        if not ((is_own_host or has_budget) if setting is None else setting):
            return None
        known, key = _accepts_fields.setdefault(runtime, {}), (server.url, server.port, request.model)
        fields = option.fields_to_add(body) if known.get(key, True) else {}
        return cls(fields, known, key, is_sure=is_own_host or key in known) if fields else None

    def send(self, send: Callable[[Body], Any], discard: Callable[[Any], object]) -> Steps:
        """Send the request with the fields added, and again without them if they may be why it failed."""
        try:
            if not self._is_rejected(response := (yield partial(send, self.fields))):
                return self._learn(response)
            yield partial(discard, response)
        except Exception as error:
            if not self._is_rejected(error):
                raise
        self.fields = {}
        return self._learn((yield partial(send, {})))

    def _is_rejected(self, outcome: object) -> bool:
        return not self._is_sure and _status(outcome) in _REJECTIONS

    def _learn(self, response: Any) -> Any:
        if _status(response) == 200:
            if len(self._known) >= _MOST_SERVERS:
                self._known.clear()
            self._known[self._server] = bool(self.fields)
        return response


def _status(outcome: Any) -> object:
    """The HTTP status of any library's response, or of a stream or an error that holds one."""
    holders = (outcome, getattr(outcome, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next(filter(None, found), None)
