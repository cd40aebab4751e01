"""Joining a reply that Gemini gives in several calls, each of which sends a token from the one before."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from turnspan._model.records import Part, Reply, Request
from turnspan._read.formats.wire import with_texts_joined
from turnspan._runs.replies import is_to_be_continued
from turnspan._runs.run import Run

_unfinished: WeakKeyDictionary[Run, list[Part]] = WeakKeyDictionary()


def said_so_far(run: Run, request: Request) -> list[Part]:
    """The start of the reply, if the request asks for its rest."""
    has_token = request.parameters.get("continuationToken") or request.parameters.get("continuation_token")
    return _unfinished.get(run, []) if has_token else []


def joined(run: Run, start: list[Part], reply: Reply) -> Reply:
    """The reply with its start put before it. If more is to come, it is kept for the next call."""
    if start:
        message = {**reply.message, "parts": with_texts_joined(start + reply.message["parts"])}
        reply = replace(reply, outputs=[message, *reply.outputs[1:]])
    if is_to_be_continued(reply.message):
        _unfinished[run] = reply.message["parts"]
    elif start:
        _unfinished.pop(run, None)
    return reply
