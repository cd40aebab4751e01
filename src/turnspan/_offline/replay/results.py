"""Recorded results and exceptions as Python values again. Nothing is imported, unpickled or evaluated."""

import json
import re
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import WrapperDescriptorType
from typing import Any

from turnspan._base import workers
from turnspan._model import evidence, mcp, names, vectors
from turnspan._model.entries import SpanData
from turnspan._model.records import BILLED_ONLY

# What the sanitizer leaves in place of base64 data.
_SUMMARISED = re.compile(
    r", \d+ bytes, sha256 (?:[0-9a-f]{64}|\[withheld\])\]"
    r'|"(?:data|b64_json|base64|image|audio|blob)": \{"size": \d+, "sha256"'
)
# Of asyncio, of trio, and of a task group in which nothing else was raised.
_CANCELLATIONS = ("CancelledError", "Cancelled", "BaseExceptionGroup")
_GREENLET_CANCELLATIONS = (("gevent.timeout", "Timeout"), ("greenlet", "GreenletExit"))
_made: "weakref.WeakSet[type]" = weakref.WeakSet()


class Unrestorable(Exception):
    """A recorded result cannot be made again. The text says why, and reads on from the call's name."""


class RecordedResult:
    """What one recorded call of a tool, an `llm` function or a client gave, and how it ended."""

    def __init__(self, span: SpanData) -> None:
        self.seconds = (span.end - span.start) / 1e9
        self.deferred = evidence.DEFERRED.read(span)
        self.failure = evidence.EXCEPTION.read(span) or evidence.ERROR.read(span)
        self._mcp_result, self._mcp_error = mcp.RESULT.read(span), mcp.ERROR.read(span)
        self.value: Any = None
        self.pieces: list[Any] | None = None
        if span.role == "tool":
            self._read_tool(span)
        elif evidence.API.read(span) == evidence.FUNCTION_API:
            self._read_function(evidence.REPLY.read(span))
        else:
            reply, query = evidence.REPLY.read(span), evidence.QUERY.read(span)
            self.value = reply if query is None else vectors.unpacked(reply)
            is_kept = query is not None and (reply or self.failure)
            if span.attributes.get(names.OPERATION) in BILLED_ONLY and not is_kept:
                raise Unrestorable(
                    "has only its usage recorded, and this replay does not send it. "
                    "Wrap the function that makes it with @turnspan.tool, and record the run again"
                )
            if self.value is None and self.failure is None:
                raise Unrestorable("has no recorded reply")
        if self.failure is not None and self.failure["type"] == "GeneratorExit":
            self.failure, self.pieces = None, self.pieces or []  # the program read no further

    def _read_tool(self, span: SpanData) -> None:
        result, text = evidence.RESULT.read(span), span.content.get(names.TOOL_RESULT)
        if result is not None and "type" in result:
            self.failure = None  # its framework caught the exception, and returned this
        if span.attributes.get(names.INFERRED) and text is not None:
            self.value = text
        elif result is None or (text is None and self.failure is None):
            if self.failure is None:
                raise Unrestorable("has no recorded result")
        elif not result["exact"]:
            if "pieces" in result:
                what = "items that JSON cannot hold"
            elif result["type"] in ("dict", "list"):
                what = f"a {result['type']} that JSON cannot hold"
            else:
                what = f"an object of type {result['type']}"
            raise Unrestorable(f"gave {what}, and only text and plain JSON values can be restored")
        elif _SUMMARISED.search(json.dumps(self._mcp_result) if self._mcp_result else text or ""):
            raise Unrestorable("gave base64 data, of which only the size and hash are recorded")
        elif "pieces" in result:
            self.pieces = result["pieces"]
        elif text is not None:
            try:
                self.value = text if result["is_text"] else json.loads(text)
            except ValueError:
                raise Unrestorable("gave a result that redaction has left unreadable") from None

    def _read_function(self, reply: dict[str, Any] | None) -> None:
        if reply is None:
            if self.failure is None:
                raise Unrestorable("has no recorded reply")
        elif not reply["exact"]:
            raise Unrestorable("gave an object, and only text and plain JSON values can be restored")
        else:
            self.value, self.pieces = reply["result"], reply.get("pieces")

    def give(self) -> Any:
        """Return or raise as the recorded function did."""
        if self.deferred == "async_generator" or (self.deferred == "coroutine" and self.pieces is not None):
            return self._items_async()
        if self.deferred == "generator" or self.pieces is not None:
            return self._items()
        self.block_if_cancelled()
        self.raise_failure()
        return (self._mcp_result and mcp.restored(self._mcp_result)) or self.value

    def _items(self) -> Iterator[Any]:
        yield from self.pieces or ()
        self.raise_failure()

    async def _items_async(self) -> AsyncIterator[Any]:
        for piece in self.pieces or ():
            yield piece
        await self.wait_if_cancelled()
        self.raise_failure()

    def exception(self) -> BaseException:
        assert self.failure is not None
        if self._mcp_error is None:
            return restore_exception(self.failure)
        attributes = {**self.failure.get("attributes", {}), "error": mcp.restored(self._mcp_error)}
        return restore_exception({**self.failure, "attributes": attributes})

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.exception()

    @property
    def was_cancelled(self) -> bool:
        """Whether an event loop cancelled the call."""
        return self.failure is not None and self.failure["type"] in _CANCELLATIONS

    async def wait_if_cancelled(self) -> None:
        """If the recorded call was cancelled, wait so that the program's timeout can fire.

        A timeout turns only its own cancellation into `TimeoutError`.
        """
        if self.was_cancelled:
            await workers.sleep(self.seconds + 1)

    def block_if_cancelled(self) -> None:
        """The same, for a greenlet that was killed or ran into a `gevent.Timeout`."""
        failure = self.failure
        if failure is not None and (failure["module"], failure["type"]) in _GREENLET_CANCELLATIONS:
            time.sleep(self.seconds + 1)


def restore_exception(recorded: evidence.RaisedException) -> BaseException:
    """Make an exception of the recorded class, with the recorded message and attributes.

    The class's own `__init__` is not called: its arguments are not known, and it may do anything.
    """
    kind, message = _exception_class(recorded["module"], recorded["type"]), recorded["message"]
    arguments = recorded.get("arguments", [message])
    try:
        error = _allocate(kind, arguments, recorded)
        with suppress(Exception):  # its own `__str__` may need an attribute that was not kept
            if str(error) == message:
                return error
        saying = _subclass(kind, kind.__module__, kind.__qualname__, __str__=lambda _: message)
        return _allocate(saying, arguments, recorded)
    except Exception:
        raise Unrestorable(f"raised {recorded['type']}, which cannot be made from what is recorded") from None


def _allocate(
    kind: type[BaseException], arguments: list[Any], recorded: evidence.RaisedException
) -> BaseException:
    error = kind.__new__(kind, *arguments)
    if isinstance(kind.__init__, WrapperDescriptorType):
        with suppress(TypeError):
            kind.__init__(error, *arguments)  # a built-in one only fills fields, such as `code`
    error.args = tuple(arguments)
    vars(error).update(recorded.get("attributes", {}))
    return error


def _exception_class(module: str, name: str) -> type[BaseException]:
    """Find the class among those that the program has loaded, or else make one of that name."""
    known: list[type[BaseException]] = [BaseException]
    for kind in known:
        known += type.__subclasses__(kind)
    named = [kind for kind in known if kind.__qualname__ == name and kind not in _made]
    # A script's classes are in `__main__` when it is run, and in its own module when a test imports it.
    found = [kind for kind in named if kind.__module__ == module] or [
        kind for kind in named if "__main__" in (module, kind.__module__)
    ]
    return found[-1] if found else _subclass(Exception, module, name)


def _subclass(base: type[BaseException], module: str, name: str, **members: Any) -> type[BaseException]:
    kind = type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name, **members})
    _made.add(kind)
    return kind
