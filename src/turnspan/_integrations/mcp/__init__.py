"""The patches on the MCP client and server."""
