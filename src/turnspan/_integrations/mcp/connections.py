"""The patches that note the transport and server of each MCP session, for `_wrap/mcp_servers.py`."""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._model import names
from turnspan._wrap import mcp_servers
from turnspan._wrap.mcp_servers import Description


def _over_http(url: Any, session_id: str | None = None) -> Description:
    parts = urlsplit(str(url))
    return {
        names.NETWORK_TRANSPORT: "tcp",
        names.NETWORK_PROTOCOL: "http",
        names.SERVER_ADDRESS: parts.hostname,
        names.SERVER_PORT: parts.port or {"http": 80, "https": 443}.get(parts.scheme),
        names.MCP_SESSION_ID: session_id,
    }


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


@contextmanager
def _noted(write_stream: Any, describe: Callable[[], Description]) -> Iterator[None]:
    mcp_servers.transports[id(write_stream)] = describe
    try:
        yield
    finally:
        mcp_servers.transports.pop(id(write_stream), None)


def _patch_opener(patches: Patches, module: Any, name: str, describe: Callable[..., Description]) -> None:
    """Patch a function that opens a transport. `describe` is given its arguments."""
    original = getattr(module, name)

    @functools.wraps(original)
    def opener(*args: Any, **kwargs: Any) -> Any:
        return noting(original(*args, **kwargs), lambda: describe(args, kwargs))

    @asynccontextmanager
    async def noting(transport: Any, description: Callable[[], Description]) -> AsyncIterator[Any]:
        async with transport as streams:
            with _noted(streams[1], description):
                yield streams

    patches.replace_copies(name, original, opener)


def _patch_stdio(patches: Patches, module: Any) -> None:
    _patch_opener(patches, module, "stdio_client", lambda *_: {names.NETWORK_TRANSPORT: "pipe"})


def _patch_sse(patches: Patches, module: Any) -> None:
    _patch_opener(
        patches, module, "sse_client", lambda args, kwargs: _over_http(_argument(args, kwargs, 0, "url"))
    )


def _patch_streamable_http(patches: Patches, module: Any) -> None:
    original = module.StreamableHTTPTransport.post_writer

    @patches.replacing(module.StreamableHTTPTransport, "post_writer")
    async def post_writer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _noted(
            _argument(args, kwargs, 3, "write_stream"), lambda: _over_http(self.url, self.session_id)
        ):
            return await original(self, *args, **kwargs)


def _patch_constructor(patches: Patches, kind: Any) -> None:
    original = kind.__init__

    @patches.replacing(kind, "__init__")
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with suppress(TypeError):  # the program's own subclass or dispatcher, which cannot be a weak key
            stream = _argument(args, kwargs, 1, "write_stream")
            mcp_servers.write_streams[self] = (
                mcp_servers.write_streams.get(kwargs.get("dispatcher")) if stream is None else stream
            )


def _patch_session(patches: Patches, module: Any) -> None:
    _patch_constructor(patches, module.ClientSession)
    if hasattr(module.ClientSession, "server_info"):
        return
    original = module.ClientSession.initialize  # mcp 1 does not keep what the server said of itself

    @patches.replacing(module.ClientSession, "initialize")
    async def initialize(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = await original(self, *args, **kwargs)
        with contained("reading an MCP handshake"):
            mcp_servers.handshakes[self] = {
                names.MCP_PROTOCOL_VERSION: str(result.protocolVersion),
                names.PEER_NAME: result.serverInfo.name,
            }
        return result


def _patch_dispatcher(patches: Patches, module: Any) -> None:
    _patch_constructor(patches, module.JSONRPCDispatcher)


def install(patches: Patches) -> None:
    """Note the transports and sessions that are opened from now on."""
    when_imported(patches, "mcp.client.stdio", _patch_stdio)
    when_imported(patches, "mcp.client.sse", _patch_sse)
    when_imported(patches, "mcp.client.streamable_http", _patch_streamable_http)
    when_imported(patches, "mcp.client.session", _patch_session)
    when_imported(patches, "mcp.shared.jsonrpc_dispatcher", _patch_dispatcher)
