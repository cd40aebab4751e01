"""Which server an MCP session talks to. The patches in `_integrations/mcp/connections.py` fill the tables.

A session shows neither its transport nor its streams. So each transport is noted under the stream that it
writes from, and each session under the stream that it was given.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnspan._model import names

Description = dict[str, Any]

# By the id of the write stream, which takes no weak reference. An entry lasts while its transport is open.
transports: dict[int, Callable[[], Description]] = {}
write_streams: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
handshakes: "weakref.WeakKeyDictionary[Any, Description]" = weakref.WeakKeyDictionary()


def attributes(client: Any) -> Description:
    """What is known of the server of a `ClientSession`, or of a `Client` that holds one."""
    session = client
    with suppress(RuntimeError):  # a `Client` that is not connected
        session = getattr(client, "session", client)
    found = {
        names.MCP_METHOD: "tools/call",
        names.MCP_PROTOCOL_VERSION: getattr(session, "protocol_version", None),
        names.PEER_NAME: getattr(getattr(session, "server_info", None), "name", None),
    }
    if session is not None:
        found |= handshakes.get(session, {})
        if (describe := transports.get(id(write_streams.get(session)))) is not None:
            found |= describe()
    return {key: value for key, value in found.items() if value}
