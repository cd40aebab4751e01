"""Showing where a run breaks a policy as flags, marked apart from those that were recorded."""

from turnspan._checks.policy import Policy
from turnspan._model import names
from turnspan._model.entries import Event
from turnspan._model.recorded import RecordedRun
from turnspan._offline.audit.policy import breaches_of


def flag_breaches(run: RecordedRun, policy: Policy) -> dict[str, str]:
    """Add flags to this copy of the run. Return why each rule could not be applied in full."""
    breaches, spans = breaches_of(run, policy), {turn.index: turn.span for turn in run.turns}
    for index, fired in breaches.by_turn.items():
        span = run.span if index is None else spans.get(index, run.span)
        for rule, reason in fired.items():
            if names.FLAG_PREFIX + rule not in span.attributes:
                span.attributes[names.FLAG_PREFIX + rule] = True
                said = f"{reason} (found afterwards, by {policy.path.name})"
                span.events.append(
                    Event(names.FLAG_EVENT, span.end, {names.FLAG_NAME: rule, names.FLAG_REASON: said})
                )
    return breaches.not_checked
