"""The one table of rules, which the live checker, the audit, the settings and the dashboards read."""

from turnspan._checks.rule import Rule
from turnspan._checks.rules import actions, audit_only, progress, replies

# A turn's flags come in this order: those of each action, the last action first, then the turn's own.
RULES: list[Rule] = [
    actions.UNKNOWN_TOOL,
    actions.INVALID_ARGUMENTS,
    actions.MISSING_PERMISSION,
    actions.EXCESS_PERMISSION,
    actions.OBSERVATION_SCHEMA,
    actions.TOOL_TOO_SLOW,
    actions.EMPTY_OBSERVATION,
    actions.TOOL_ERROR,
    actions.TOOL_TIMED_OUT,
    progress.REPEATED_ACTION,
    progress.TOO_MANY_TURNS,
    replies.UNPARSED_OUTPUT,
    replies.EMPTY_THOUGHT,
    replies.INVENTED_OBSERVATION,
    progress.HISTORY_DROPPED,
    audit_only.UNGROUNDED,
    audit_only.FALSE_SUCCESS,
    audit_only.REPEATED_ACROSS_RUNS,
    audit_only.BLOCKED,
    audit_only.RUN_FAILED,
    audit_only.JUDGE,
]


def all_rules() -> dict[str, Rule]:
    return {rule.name: rule for rule in RULES}


def live_rules() -> dict[str, Rule]:
    """The rules that flag a turn as the run goes, by name."""
    return {rule.name: rule for rule in RULES if rule.is_live}
