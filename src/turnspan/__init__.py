"""OpenTelemetry-native tracing for ReAct agents: one span for each turn."""

import importlib
from typing import TYPE_CHECKING

from turnspan._version import VERSION

if TYPE_CHECKING:
    from turnspan._checks.guard import Guard
    from turnspan._errors import Blocked
    from turnspan._instrument.context import context
    from turnspan._instrument.decorators import agent, llm, tool
    from turnspan._instrument.manual import current_turn, score, turn
    from turnspan._instrument.registry import tools
    from turnspan._instrument.targets import patch
    from turnspan._lifecycle import flush, instrument, uninstrument

__version__ = VERSION
__all__ = [
    "Blocked",
    "Guard",
    "agent",
    "context",
    "current_turn",
    "flush",
    "instrument",
    "llm",
    "patch",
    "score",
    "tool",
    "tools",
    "turn",
    "uninstrument",
]

# Each name is imported when first used, so the commands that only read a journal start quickly.
_HOMES = {
    "_checks.guard": ("Guard",),
    "_errors": ("Blocked",),
    "_lifecycle": ("flush", "instrument", "uninstrument"),
    "_instrument.context": ("context",),
    "_instrument.manual": ("current_turn", "score", "turn"),
    "_instrument.targets": ("patch",),
    "_instrument.decorators": ("agent", "llm", "tool"),
    "_instrument.registry": ("tools",),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, exported in _HOMES.items():
            if name in exported:
                value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
