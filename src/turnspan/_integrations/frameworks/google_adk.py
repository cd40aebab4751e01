"""The user of a Google ADK session, which its spans leave out. `agent_spans` reads all the rest."""

from typing import Any

from turnspan._base.patching import when_imported
from turnspan._deliver.held_span import HeldSpan
from turnspan._model import names
from turnspan._wrap.declared import FrameworkPatches


def install(patches: FrameworkPatches) -> None:
    """Add the user to what we read of an agent's span. The application's provider does not get it there."""

    def patch_tracing(_: object, tracing: Any) -> None:
        original = tracing.trace_agent_invocation

        @patches.replacing(tracing, "trace_agent_invocation")
        def trace_agent_invocation(*args: Any, **kwargs: Any) -> Any:
            with patches.fitting():
                span, _, invocation = [*args, *kwargs.values()]
                if isinstance(span, HeldSpan):
                    span.attributes[names.USER_ID] = invocation.session.user_id
            return original(*args, **kwargs)

    when_imported(patches, "google.adk.telemetry.tracing", patch_tracing)
