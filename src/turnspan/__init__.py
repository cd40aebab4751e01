"""OpenTelemetry-native tracing for ReAct agents: one span for each turn."""

import importlib
from typing import TYPE_CHECKING

from turnspan._base import upcalls as _upcalls
from turnspan._base.version import VERSION

if TYPE_CHECKING:
    from turnspan._base.errors import Blocked
    from turnspan._checks.guard import Guard
    from turnspan._process.lifecycle import flush, instrument, uninstrument
    from turnspan._wrap.context import context
    from turnspan._wrap.decorators import agent, llm, tool
    from turnspan._wrap.manual import current_turn, score, turn
    from turnspan._wrap.registry import tools
    from turnspan._wrap.targets import patch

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
    "_base.errors": ("Blocked",),
    "_process.lifecycle": ("flush", "instrument", "uninstrument"),
    "_wrap.context": ("context",),
    "_wrap.manual": ("current_turn", "score", "turn"),
    "_wrap.targets": ("patch",),
    "_wrap.decorators": ("agent", "llm", "tool"),
    "_wrap.registry": ("tools",),
}


def _hold_guards() -> object:
    from turnspan._process import lifecycle

    return lifecycle.hold_guards()


def _teach_picklers(is_restricted: bool) -> None:
    from turnspan._integrations import picklers

    picklers.on_decoration(is_restricted)


def _deliver_score(run_id: str, name: str, value: bool | float) -> None:
    from turnspan._offline import score_delivery

    score_delivery.deliver_now(run_id, name, value)


_upcalls.hold_guards = _hold_guards
_upcalls.teach_picklers = _teach_picklers
_upcalls.deliver_score = _deliver_score

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, exported in _HOMES.items():
            if name in exported:
                value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
