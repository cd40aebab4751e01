"""Closing the ways to a model that do not pass through a patched transport."""

import sys
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from typing import Any

from turnspan._base.patching import Patches
from turnspan._offline.replay.player import Player
from turnspan._runs import scope

_on_connection: list[Callable[[Any], None]] = []
_is_hooked = False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _on_connection and event in ("socket.connect", "socket.getaddrinfo"):
        _on_connection[0](arguments[1] if event == "socket.connect" else arguments[:2])


def install(patches: Patches, servers: Collection[tuple[str, str]], player: Player) -> None:
    """Refuse worker processes, and connections to `servers`, the hosts and ports of the recorded models."""
    global _is_hooked

    def connecting(address: Any) -> None:
        if player.awaits_model():
            return
        place = tuple(map(_text, address[:2])) if type(address) is tuple else (_text(address),)
        if scope.in_force().llm is not None:
            player.refuse(
                f"a function wrapped with llm connects to {':'.join(place)} by itself, where the "
                "recording has a call of a traced client"
            )
        if place in servers:
            player.refuse(
                f"the program connects to the model's server, {':'.join(place)}, past the traced clients"
            )

    def start(process: BaseProcess) -> None:
        player.refuse(
            "the program starts a worker process, where a replay cannot stand in for models and tools"
        )

    if not _is_hooked:
        sys.addaudithook(_audit)  # which cannot be removed, so it is added once and left idle
        _is_hooked = True
    _on_connection.append(connecting)
    patches.on_undo(_on_connection.clear)
    patches.replace(BaseProcess, "start", start)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if type(value) is bytes else str(value)
