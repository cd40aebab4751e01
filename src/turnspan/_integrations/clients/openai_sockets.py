"""The Responses API over the openai client's WebSocket, where each `response.create` is a model call."""

import functools
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import Steps, run_steps, run_steps_async
from turnspan._integrations.clients.openai_polls import MODULES
from turnspan._model.records import Server, frozen
from turnspan._read.formats import server_sent_events
from turnspan._read.formats.openai_responses import TERMINAL_EVENTS
from turnspan._read.formats.servers import server_at
from turnspan._read.formats.wire import Body, json_body, mapping, string, without
from turnspan._runs import active, budgets
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests.exchanges import Exchange, trace_request
from turnspan._wrap.requests.response_body import Head
from turnspan._wrap.requests.stream_reader import StreamReader

PATCH_POINTS = ()  # older clients have no WebSocket, and miss no call for that
_LEFT_OUT = ("Omit", "NotGiven")

_sockets: "weakref.WeakKeyDictionary[Any, _Socket]" = weakref.WeakKeyDictionary()  # by manager or connection


def install(runtime: Runtime) -> None:
    for name in MODULES:
        for kind in ("", "Async"):
            when_imported(runtime.patches, name, functools.partial(_patch, runtime, kind))


def _patch(runtime: Runtime, kind: str, patches: Patches, module: ModuleType) -> None:
    if (connection := getattr(module, f"{kind}ResponsesConnection", None)) is None:
        return
    manager = getattr(module, f"{kind}ResponsesConnectionManager")
    create = manager.__init__

    @patches.replacing(manager, "__init__")
    def traced_create(self: Any, **options: Any) -> None:
        create(self, **options)
        with contained("watching a WebSocket"):
            _sockets[self] = _Socket(runtime, options["client"])

    # A manager's `send` only queues, so it is never awaited.
    _replace(patches, manager, "send", _Socket.send, is_async=False)
    for owner, name, steps in (
        (manager, "__aenter__" if kind else "__enter__", _Socket.enter),
        (manager, "enter", _Socket.enter),
        (connection, "send", _Socket.send),
        (connection, "send_raw", _Socket.send),
        (connection, "recv_bytes", _Socket.receive),
        (connection, "close", _Socket.close),
    ):
        _replace(patches, owner, name, steps, is_async=bool(kind))


def _replace(
    patches: Patches, owner: type, name: str, steps: Callable[..., Steps], *, is_async: bool
) -> None:
    """Have a method run as `steps` of its socket, which are given the unpatched call."""
    if (original := getattr(owner, name, None)) is None:
        return

    def traced(self: Any, *args: Any, **options: Any) -> Any:
        call, socket = functools.partial(original, self, *args, **options), _sockets.get(self)
        if socket is None:
            return call()
        return (run_steps_async if is_async else run_steps)(steps(socket, call, is_async))

    async def traced_async(self: Any, *args: Any, **options: Any) -> Any:
        return await traced(self, *args, **options)

    patches.replacing(owner, name)(traced_async if is_async else traced)


class _Reply:
    """The messages of one response. Under a guard, some wait here until the whole has been checked."""

    def __init__(self, reader: StreamReader, *, may_hold: bool) -> None:
        self.reader, self._may_hold = reader, may_hold
        self._held: deque[Any] = deque()

    def pass_on(self, message: Any, event: Body) -> list[Any]:
        """The messages that the program may have now. Raises `Blocked` if a guard refuses the reply."""
        self._held.append(message)
        self.reader.saw(server_sent_events.frame(event))
        count = self.reader.take().count(b"\n\n") if self.reader.filters else 1
        return [self._held.popleft() for _ in range(count if self._may_hold else 1)]


_Lanes = dict[str | None, deque[_Reply]]  # by `stream_id`. A lane's responses come in the order asked for.


def _end_all(lanes: _Lanes, error: Exception | None = None) -> None:
    for lane in list(lanes.values()):
        while lane:
            lane.popleft().reader.end(error)


class _Socket:
    """The model calls under way on one connection."""

    def __init__(self, runtime: Runtime, client: Any) -> None:
        self.runtime = runtime
        self.server = server_at(re.sub("^ws", "http", str(client.websocket_base_url or client.base_url)))
        self.lanes: _Lanes = defaultdict(deque)
        self._ready: deque[Any] = deque()
        self._last_request: dict[str | None, Body] = {}  # by lane, without its input
        self._steering: list[Any] = []  # input that the server will start a response for by itself
        end = functools.partial(_end_all, self.lanes)
        weakref.finalize(self, runtime.runs.reaper.run_outside_gc, end).atexit = False

    def enter(self, connect: Callable[[], Any], is_async: bool) -> Steps:
        _refuse_in_replay()
        connection = yield connect
        _sockets[connection] = self
        return connection

    def close(self, close: Callable[[], Any], is_async: bool) -> Steps:
        _end_all(self.lanes)
        return (yield close)

    def send(self, send: functools.partial[Any], is_async: bool) -> Steps:
        _refuse_in_replay()
        event: Body = {}
        with contained("reading a request"):
            event = _event_in([*send.args[1:], *send.keywords.values()][0])
        if event.get("type") == "response.create":
            self._steering.clear()
            self._last_request[string(event.get("stream_id"))] = without(event, "input")
            yield from trace_request(_SocketExchange(self, event, send, is_async=is_async))
            return
        yield send
        if event.get("type") == "response.steer":
            given = event.get("input")
            self._steering += given if type(given) is list else [{"role": "user", "content": given}]

    def receive(self, receive: Callable[[], Any], is_async: bool) -> Steps:
        while not self._ready:
            readers = [reply.reader for lane in list(self.lanes.values()) for reply in list(lane)]
            for reader in readers:
                reader.is_waiting = True
            try:
                message = yield receive
            except Exception as error:  # not a cancelled wait, after which the program may read on
                _end_all(self.lanes, error)
                raise
            finally:
                for reader in readers:
                    reader.is_waiting = False
            self._ready += yield from self._pass_on(message, is_async=is_async)
        return self._ready.popleft()

    def _pass_on(self, message: Any, *, is_async: bool) -> Steps:
        event = _event_in(message)
        kind, name = string(event.get("type")) or "", string(event.get("stream_id"))
        if kind == "response.created" and not self.lanes.get(name) and self._steering:
            previous = mapping(event.get("response")).get("previous_response_id")
            asked = {**self._last_request.get(name, {}), "previous_response_id": previous}
            asked["input"], self._steering = self._steering, []
            yield from trace_request(_SocketExchange(self, asked, lambda: None, is_async=is_async))
        if not (lane := self.lanes.get(name)) or kind.startswith("response.steer"):
            return [message]
        reply = lane.popleft() if kind in (*TERMINAL_EVENTS, "error") else lane[0]
        try:
            return reply.pass_on(message, event)
        except Blocked:
            if lane and lane[0] is reply:
                lane.popleft()
            raise


def _event_in(given: Any) -> Body:
    if isinstance(given, str | bytes):
        return json_body(given.encode(errors="replace") if isinstance(given, str) else given)
    return {
        key: value for key, value in mapping(frozen(given)).items() if type(value).__name__ not in _LEFT_OUT
    }


def _refuse_in_replay() -> None:
    if active.replayer is not None:
        active.replayer.refuse("the program calls its model over a WebSocket, which cannot be replayed")


class _SocketExchange(Exchange):
    """One `response.create`. Its reply is a stream, which the program reads from the connection."""

    can_add_fields = False

    def __init__(self, socket: _Socket, event: Body, send: Callable[[], Any], *, is_async: bool) -> None:
        super().__init__(socket.runtime, is_async=is_async)
        self._socket, self._event, self._send = socket, event, send
        self._lane = socket.lanes[string(event.get("stream_id"))]
        self._reply: _Reply | None = None

    def read(self) -> tuple[str, Body, Server]:
        return "/responses", {**without(self._event, "type"), "stream": True}, self._socket.server

    def prepare(self) -> None:
        # With sub-agents, the server waits in mid-response for the results of the calls that it has sent.
        may_hold = not mapping(self.body.get("multi_agent")).get("enabled")
        for held in self.call.run.principal.guards if self.request.tools and not may_hold else ():
            why = "a response with sub-agents gives its tool calls before it ends"
            budgets.note_unenforced([held], ["allow", "approve", *held.guard._rules_for("")], why)
        # Before the request is sent, as another thread may be reading the connection.
        self._reply = _Reply(self.stream(Head(200, {}), is_framed=True), may_hold=may_hold)
        self._lane.append(self._reply)

    def send(self, added: Body) -> Any:
        return self._send()

    def follow(self, response: Any) -> Any:
        return self

    def fail(self, error: BaseException) -> None:
        if self._reply is not None and self._reply in self._lane:
            self._lane.remove(self._reply)
        super().fail(error)
