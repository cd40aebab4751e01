"""Putting a `Player` in force, and putting everything back."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from turnspan._base.errors import UsageError
from turnspan._base.patching import Patches
from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._offline.replay import network_block
from turnspan._offline.replay.new_runs import NewRuns, silence_providers
from turnspan._offline.replay.player import Player
from turnspan._offline.testing.sink_override import SinkOverride, end_open_runs
from turnspan._read.formats import format_named
from turnspan._runs import active

_PLACEHOLDER_KEY = "not-needed-in-a-replay"
_KEY_VARIABLES = {
    "azure.ai.openai": "AZURE_OPENAI_API_KEY",
    "gcp.gemini": "GEMINI_API_KEY",
    "mistral_ai": "MISTRAL_API_KEY",
    "moonshot_ai": "MOONSHOT_API_KEY",
    "x_ai": "XAI_API_KEY",
}


def begin(player: Player, kept: NewRuns | None = None) -> ExitStack:
    """Start a replay. Until the stack is closed no wrapped tool runs, and only a live one calls a model."""
    if isinstance(active.replayer, Player):
        raise UsageError("a replay is already under way in this process, and there can be only one.")
    chats = [step.span for each in player.recordings.wanted.family() for step in each.steps if step.is_chat]
    with ExitStack() as stack:
        stack.callback(SinkOverride(lambda _: [player, kept] if kept else [player]).end)
        stack.callback(player.tripwires.remove_all)
        patches = Patches()
        stack.callback(patches.undo)
        patches.replace(active, "replayer", player)
        if player.live:
            silence_providers(patches)
        for variable in {name for chat in chats for name in _key_variables(chat)}:
            if not (player.live or (before := os.environ.get(variable))):
                stack.callback(_restore, variable, before)
                os.environ[variable] = _PLACEHOLDER_KEY
        network_block.install(patches, set(map(_server, chats)), player)
        return stack.pop_all()


def conclude(player: Player) -> None:
    end_open_runs(player.is_playing, wrapped_too=True)
    player.conclude()


def _server(chat: SpanData) -> tuple[str, str]:
    return str(chat.attributes.get(names.SERVER_ADDRESS)), str(chat.attributes.get(names.SERVER_PORT))


def _key_variables(chat: SpanData) -> Iterator[str]:
    """The variables that may hold this call's key. No others: a program may choose its provider by them."""
    if (provider := chat.attributes.get(names.PROVIDER)) is not None:
        if (wire_format := format_named(evidence.API.read(chat))) and wire_format.key_variable:
            yield wire_format.key_variable
        if provider in _KEY_VARIABLES or str(provider).isalpha():
            yield _KEY_VARIABLES.get(str(provider), f"{provider}_API_KEY".upper())


def _restore(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value
