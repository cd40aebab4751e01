"""The patches on the MCP client and server."""

from turnspan._integrations.mcp import clients, connections, propagation
from turnspan._runs.runtime import Runtime


def install(runtime: Runtime) -> None:
    """Patch each of mcp's modules, now or when it is imported."""
    for part in (clients, connections, propagation):
        part.install(runtime.patches)
