"""An MCP server, for mcp 1 and 2 alike. As a script, it serves over stdio."""

import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager

import anyio
import mcp
import uvicorn
from mcp import types
from mcp.client.streamable_http import streamable_http_client

import turnspan

IS_MCP_1 = not hasattr(mcp, "Client")
if IS_MCP_1:
    from mcp import McpError
    from mcp.server.fastmcp import Context, Image
    from mcp.server.fastmcp import FastMCP as Server
else:
    from mcp import MCPError as McpError
    from mcp.server.mcpserver import Context, Image
    from mcp.server.mcpserver import MCPServer as Server

__all__ = ["IS_MCP_1", "McpError", "connected", "serving", "shop", "wire"]

SECRET = "sk-proj-" + "a1B2c3D4" * 6


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def shop(ran):
    """`ran` gets the name and the `_meta` of each call."""
    server = Server("shop", log_level="CRITICAL")

    def note(name, ctx):
        meta = ctx.request_context.meta or {}
        ran.append((name, meta if isinstance(meta, dict) else wire(meta)))

    @server.tool()
    async def lookup(order: str, ctx: Context) -> str:
        note("lookup", ctx)
        await anyio.sleep(0.02)
        return f"order {order} has shipped"

    @server.tool()
    def stock(order: str, ctx: Context) -> dict[str, int]:
        note("stock", ctx)
        return {"left": 3}

    @server.tool()
    def refund(order: str, ctx: Context) -> types.CallToolResult:
        note("refund", ctx)
        text = f"too late for {SECRET}" if order == "secret" else "too late"
        return types.CallToolResult.model_validate(
            {"content": [{"type": "text", "text": text}], "isError": True}
        )

    @server.tool()
    def sign_in(order: str, ctx: Context) -> str:
        note("sign_in", ctx)
        message = f"sign in with {SECRET}" if order == "secret" else "sign in first"
        raise mcp.UrlElicitationRequiredError([], message)

    @server.tool()
    def photo(order: str) -> Image:
        return Image(data=bytes(range(256)) * 8, format="png")

    @turnspan.tool
    def read_ledger(order):
        return "paid"

    @server.tool()
    async def audit(order: str) -> str:
        return read_ledger(order)

    return server


@contextmanager
def serving(app):
    """The URL of a server's ASGI app, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, loop="asyncio", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@asynccontextmanager
async def connected(transport):
    """A session, given a transport or a URL."""
    transport = streamable_http_client(transport) if isinstance(transport, str) else transport
    async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session


if __name__ == "__main__":
    turnspan.instrument()
    shop([]).run()
