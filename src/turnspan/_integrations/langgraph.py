"""The patch that notices LangGraph pausing for a person. The graph catches its own exception."""

import functools
from typing import Any

from turnspan._base.faults import contained
from turnspan._base.patching import Patches
from turnspan._runs import active, pauses, scope
from turnspan._runs.carrying import when_imported


def _patch_interrupt(patches: Patches, module: Any) -> None:
    original = module.GraphInterrupt.__init__

    @functools.wraps(original)
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (runtime := active.runtime) is not None:
            with contained("noting a pause"):
                pauses.note_pause(runtime.runs, scope.live())

    patches.replace(module.GraphInterrupt, "__init__", initialise)


def install(patches: Patches) -> None:
    """Patch LangGraph, now or when it is imported."""
    when_imported(patches, "langgraph.errors", _patch_interrupt)
