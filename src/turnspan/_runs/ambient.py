"""What OpenTelemetry's own context says of the work here: whose it is, and whether to record it."""

from collections.abc import Sequence
from functools import partial

from opentelemetry import baggage

from turnspan._base.patching import Patches
from turnspan._deliver import sdk_compat
from turnspan._model import names
from turnspan._model.tags import joined
from turnspan._runs import scope
from turnspan._runs.principal import Principal


def install(patches: Patches, baggage_keys: Sequence[str], *, is_recorded: bool) -> None:
    """Have every scope take in the context round it. `is_recorded` holds for the whole process."""
    patches.replace(scope, "with_ambient", partial(_with_ambient, baggage_keys, is_recorded))


def _with_ambient(baggage_keys: Sequence[str], is_recorded: bool, here: scope.Scope) -> Principal:
    """Add the suppression key and these keys of the baggage. What `context` declares comes first."""
    principal = here.principal
    if principal.is_traced and (not is_recorded or sdk_compat.is_instrumentation_suppressed()):
        principal = principal._replace(is_traced=False)
    if not baggage_keys or not (carried := baggage.get_all(here.trace_context())):
        return principal
    found = {key: str(carried[key]) for key in baggage_keys if carried.get(key) not in (None, "")}
    user_id, conversation_id = found.pop(names.USER_ID, None), found.pop(names.CONVERSATION_ID, None)
    return principal._replace(
        user_id=principal.user_id or user_id,
        conversation_id=principal.conversation_id or conversation_id,
        tags=joined(found.items(), principal.tags),
    )
