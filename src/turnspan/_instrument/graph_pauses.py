"""The patch that notices LangGraph pausing for a person. The graph catches its own exception."""

import functools
from typing import Any

from turnspan import _active
from turnspan._faults import contained
from turnspan._instrument.carrying import when_imported
from turnspan._loop import pauses, scope
from turnspan._patching import Patches


def _patch_interrupt(patches: Patches, module: Any) -> None:
    original = module.GraphInterrupt.__init__

    @functools.wraps(original)
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (runtime := _active.runtime) is not None:
            with contained("noting a pause"):
                pauses.note_pause(runtime.runs, scope.live())

    patches.replace(module.GraphInterrupt, "__init__", initialise)


def install(patches: Patches) -> None:
    """Patch LangGraph, now or when it is imported."""
    when_imported(patches, "langgraph.errors", _patch_interrupt)
