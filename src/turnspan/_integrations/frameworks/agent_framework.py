"""The session of a Microsoft Agent Framework run. `agent_spans` reads all the rest.

Its span has the server's id for the conversation, which on the Responses API changes with each reply.
"""

import sys
from typing import Any

from opentelemetry import trace

from turnspan._deliver.held_span import HeldSpan
from turnspan._model import names
from turnspan._wrap.declared import FrameworkPatches


def _has_lasting_id(span: HeldSpan) -> bool:
    """Whether it names a conversation that the server keeps, which several sessions may take up."""
    said = span.attributes.get(names.CONVERSATION_ID)
    return bool(said) and not str(said).startswith("resp_")


def install(patches: FrameworkPatches) -> None:
    """Add the session to what we read of an agent's span. The application's provider gets it unchanged."""
    agent = sys.modules["agent_framework"].RawAgent
    original = agent.run

    @patches.replacing(agent, "run")
    def run(*args: Any, **kwargs: Any) -> Any:
        with patches.fitting():
            span, session = trace.get_current_span(), kwargs.get("session")
            if session is not None and isinstance(span, HeldSpan) and not _has_lasting_id(span):
                span.attributes[names.CONVERSATION_ID] = session.session_id
        return original(*args, **kwargs)
