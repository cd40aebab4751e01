"""The Claude Agent SDK, whose loop runs in another program.

Its messages are read where they cross the `Transport`, so their times and their order do not depend on how
fast the program reads them. `claude_session.py` makes runs of them.
"""

import dataclasses
import functools
import json
import sys
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._base.patching import Patches
from turnspan._integrations.frameworks.claude_session import Session
from turnspan._read.formats.wire import Body
from turnspan._runs import active, scope
from turnspan._wrap.declared import FrameworkPatches

_HOOK_SECONDS = 86_400  # a hook that times out lets its tool run, and `approve` may wait for a person
_SPEECH = ("assistant", "user", "stream_event")
# In force while the SDK connects, and so in every task that it starts for that connection.
_connection: ContextVar["_Connection | None"] = ContextVar("turnspan.claude", default=None)


def _refuse_replay() -> None:
    if active.replayer is not None:
        active.replayer.refuse("the Claude Agent SDK runs its model and its tools in another program")


class _Connection:
    """One `query`, or one client from `connect` to `disconnect`."""

    def __init__(self, patches: FrameworkPatches, sdk: Any, options: Any) -> None:
        _refuse_replay()
        self.runtime, self.options, self.session = patches.runtime, options, Session(patches, options)
        self._patches, self._is_interrupted = Patches(), False
        self.is_tapped = self._is_closed = False
        self._unsent: Blocked | None = None  # the refusal of a prompt, which the SDK hides if it was streamed
        if self.runtime.settings.guards or scope.live().principal.guards:
            hooks, ours = (
                options.hooks or {},
                sdk.HookMatcher(hooks=[self._before_tool], timeout=_HOOK_SECONDS),
            )
            hooks = {**hooks, "PreToolUse": [*hooks.get("PreToolUse", ()), ours]}
            self.options, self.session.is_hooked = dataclasses.replace(options, hooks=hooks), True

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _connection.set(self)
        try:
            yield
        finally:
            _connection.reset(token)

    def tap(self, transport: Any) -> None:
        """Follow what is written to a transport and read from it, until `close`."""
        self.is_tapped, self._write, read = True, transport.write, transport.read_messages

        async def write(data: str) -> None:
            _refuse_replay()
            self._unsent = None
            with contained("reading a prompt", self.session.on_fault):
                self._unsent = None if self.runtime.stopped else self.session.on_sent(json.loads(data))
            if self._unsent is not None:
                raise self._unsent
            await self._write(data)

        self._patches.replace(transport, "write", write)
        self._patches.replace(transport, "read_messages", lambda: self._read(read()))

    async def _read(self, messages: AsyncIterator[Body]) -> AsyncIterator[Body]:
        session = self.session
        try:
            async for message in messages:
                if not (self.runtime.stopped or self._is_closed):
                    with contained("reading a message", session.on_fault):
                        await session.on_received(message)
                if session.refusal is None:
                    yield message
                elif message.get("type") == "result":
                    # The SDK needs the result, to stay in step. `_unless_refused` takes it from there.
                    refusal, session.refusal, self._is_interrupted = session.refusal, None, False
                    yield {**message, "result": refusal}
                else:
                    await self._interrupt()
                    if message.get("type") not in _SPEECH:
                        yield message
        except Exception as error:
            self._end_runs(error)
            raise
        self._end_runs(None)
        if (unraised := session.refusal or self._unsent) is not None:
            raise unraised

    async def _interrupt(self) -> None:
        if not self._is_interrupted:
            self._is_interrupted, request = True, {"subtype": "interrupt"}
            message = {"type": "control_request", "request_id": uuid.uuid4().hex, "request": request}
            try:
                await self._write(json.dumps(message) + "\n")
            except Exception:  # the input is closed, so only closing the transport can stop the loop
                raise self.session.refusal or Blocked("the query was stopped", "guard") from None

    async def _before_tool(self, asked: Body, call_id: str | None, _context: object) -> Body:
        reason: str | None = "the Guard could not check the call"
        if not (self.runtime.stopped or self._is_closed):
            with contained("checking a tool call", self.session.on_fault):
                reason = await self.session.reason_to_refuse(call_id or asked["tool_use_id"], asked)
        if reason is None or self.runtime.stopped:
            return {}  # an "allow" would overrule the program's own permissions
        said = {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny",
            "permissionDecisionReason": reason,
        }
        stop = {} if self.session.refusal is None else {"continue_": False, "stopReason": reason}
        return {"hookSpecificOutput": said, **stop}

    def _end_runs(self, error: BaseException | None) -> None:
        # The garbage collector may be what closes a generator.
        self.runtime.runs.reaper.run_outside_gc(functools.partial(self.session.close, error))

    def close(self, error: BaseException | None) -> None:
        self._is_closed = True
        self._patches.undo()
        self._end_runs(error)


def _unless_refused(message: Any) -> Any:
    if isinstance(refusal := getattr(message, "result", None), Blocked):
        raise refusal
    return message


def _patch_query(patches: FrameworkPatches, sdk: Any) -> None:
    original = sdk.query

    @functools.wraps(original)
    async def query(*, options: Any = None, transport: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        connection = _Connection(patches, sdk, options or sdk.ClaudeAgentOptions())
        if transport is not None:
            connection.tap(transport)
        async with aclosing(original(options=connection.options, transport=transport, **kwargs)) as messages:
            try:
                while True:
                    with connection.in_force():
                        message = await anext(messages, None)
                    if message is None:
                        break
                    yield _unless_refused(message)
            except BaseException as error:
                connection.close(error)
                raise
        connection.close(None)

    patches.replace_copies("query", original, query)


def _patch_client(patches: FrameworkPatches, sdk: Any) -> None:
    kind = sdk.ClaudeSDKClient
    create, connect, disconnect = kind.__init__, kind.connect, kind.disconnect
    transports: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    connections: WeakKeyDictionary[Any, _Connection] = WeakKeyDictionary()

    @patches.replacing(kind, "__init__")
    def _create(self: Any, options: Any = None, transport: Any = None, *args: Any, **kwargs: Any) -> None:
        create(self, options, transport, *args, **kwargs)
        transports[self] = transport

    @patches.replacing(kind, "connect")
    async def _connect(self: Any, /, *args: Any, **kwargs: Any) -> None:
        connection = connections[self] = _Connection(patches, sdk, options := self.options)
        if (transport := transports.get(self)) is not None:
            connection.tap(transport)
        self.options = connection.options
        try:
            with connection.in_force():
                await connect(self, *args, **kwargs)
        finally:
            self.options = options

    @patches.replacing(kind, "disconnect")
    async def _disconnect(self: Any, /) -> None:
        if (connection := connections.pop(self, None)) is not None:
            connection.close(GeneratorExit())
        await disconnect(self)

    def patch_reader(name: str) -> None:
        original = getattr(kind, name)

        @patches.replacing(kind, name)
        async def _receive(self: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async for message in original(self, *args, **kwargs):
                yield _unless_refused(message)

    patch_reader("receive_messages")
    patch_reader("receive_response")


def _patch_transport(patches: Patches, kind: Any) -> None:
    """Tap a transport that the SDK makes for itself, which the program never sees."""
    original = kind.connect

    @patches.replacing(kind, "connect")
    async def _connect(self: Any, /) -> None:
        if (connection := _connection.get()) is not None and not connection.is_tapped:
            connection.tap(self)
        await original(self)


def _patch_servers(patches: Patches, sdk: Any) -> None:
    """Run each in-process tool inside its span, so that what it calls goes under that."""
    original = sdk.create_sdk_mcp_server

    def followed(tool: Any) -> Any:
        async def handler(arguments: Any) -> Any:
            inside = None
            if (connection := _connection.get()) is not None:
                with contained("finding a tool's call"):
                    inside = connection.session.inside_tool(tool.name, arguments)
            if inside is None:
                return await tool.handler(arguments)
            with inside.activation:
                try:
                    return await tool.handler(arguments)
                except Exception as error:
                    inside.fail(error)
                    raise

        return dataclasses.replace(tool, handler=handler)

    @functools.wraps(original)
    def create(name: str, version: str = "1.0.0", tools: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(name, version, tools and list(map(followed, tools)), *args, **kwargs)

    patches.replace_copies("create_sdk_mcp_server", original, create)


def install(patches: FrameworkPatches) -> None:
    """Trace the queries and the clients that connect from here on."""
    sdk = sys.modules["claude_agent_sdk"]
    _patch_query(patches, sdk)
    _patch_client(patches, sdk)
    _patch_servers(patches, sdk)
    for kind in sdk.Transport.__subclasses__():
        _patch_transport(patches, kind)
