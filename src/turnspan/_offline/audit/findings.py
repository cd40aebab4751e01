"""Auditing one run: its findings, and what could not be checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from turnspan._checks.policy import Policy
from turnspan._checks.rules import REPEATED_ACROSS_RUNS, Checker, all_rules, tuned
from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.facts import TurnFacts
from turnspan._model.recorded import RecordedRun, RecordedTurn, flags_of
from turnspan._offline.audit.claims import SuccessClaimChecker
from turnspan._offline.audit.facts import as_text, facts_of, facts_of_pending, input_of, kinds_of
from turnspan._offline.audit.grounding import Claim, GroundingChecker
from turnspan._offline.audit.policy import Breaches, breaches_of
from turnspan._offline.verdicts import failures
from turnspan._text.fit import cut

ACROSS_RUNS = REPEATED_ACROSS_RUNS.name
_EVIDENCE_BYTES = 300
_CLAIMS_NAMED = 5


@dataclass(slots=True)
class Finding:
    """One rule that fired on a run: where, why, and the text that shows it."""

    rule: str
    turn: int | None  # None if it belongs to no turn in the record
    reason: str
    evidence: dict[str, str] = field(default_factory=dict)
    model_labelled: bool = False


@dataclass(slots=True)
class Audit:
    """One run's findings, and the rules that could not be applied to it."""

    findings: list[Finding] = field(default_factory=list)  # by turn
    not_checked: dict[str, str] = field(default_factory=dict)  # rule -> why


@dataclass(slots=True, frozen=True)
class Rules:
    """The rules that an audit applies, with their thresholds."""

    in_force: Mapping[str, float]
    changed: frozenset[str]  # what the caller tuned, which overrides the recorded flags
    policy: Policy | None = None

    @classmethod
    def tuned(cls, changes: Mapping[str, Any], policy: Policy | None = None) -> "Rules":
        changed = frozenset(name for name, change in changes.items() if change is not True)
        return cls(tuned(changes, all_rules()), changed, policy)


def audit_run(run: RecordedRun, rules: Rules) -> Audit:
    """Apply the rules to every turn of a run, and to how it ended."""
    kinds, in_force = kinds_of(run), rules.in_force
    audit = Audit(not_checked=_unchecked_rules(run, in_force))
    checker, claims, grounding = Checker(in_force), SuccessClaimChecker(), GroundingChecker()
    checks_grounding = "ungrounded" in in_force and run.whole and kinds >= {"messages", "observation"}
    verdicts = failures(run) if "judge" in in_force else {}
    breaches = Breaches()
    if rules.policy is not None:
        breaches = breaches_of(run, rules.policy, checks_permissions="missing_permission" in in_force)
    for turn in run.turns:
        facts = facts_of(turn, kinds)
        fired = checker.check(facts)
        for rule, reason in turn.flags.items():
            if rule not in rules.changed or (rule in audit.not_checked and rule in in_force):
                fired[rule] = reason or "flagged as it ran"
        fired |= breaches.by_turn.pop(turn.index, {})
        if "blocked" in in_force and names.GUARD_RULE in turn.span.attributes:
            fired["blocked"] = _refusal(turn.span)
        evidence = _evidence(turn, facts) if fired or turn.index in verdicts else {}
        found = [Finding(rule, turn.index, reason, evidence) for rule, reason in fired.items()]
        if checks_grounding and (unsourced := grounding.check(turn, facts)):
            found.append(_ungrounded(turn, facts, unsourced))
        if "false_success" in in_force and run.whole and (claim := claims.check(facts)):
            found.append(Finding("false_success", turn.index, claim[0], {"claim": _short(claim[1])}))
        if turn.index in verdicts:
            found.append(Finding("judge", turn.index, verdicts[turn.index], evidence, model_labelled=True))
        audit.findings += found
    audit.findings += _of_pending_calls(run, audit.findings, in_force)
    audit.findings += _ending(run, audit.findings, in_force)
    if not run.whole:
        audit.findings += _of_lost_turns(run, rules)
    audit.findings += _outside_turns(breaches, audit.findings)
    audit.not_checked |= breaches.not_checked
    if grounding.blind is not None:
        audit.not_checked.setdefault("ungrounded", grounding.blind)
    return audit


def _unchecked_rules(run: RecordedRun, in_force: Mapping[str, float]) -> dict[str, str]:
    """Return the rules that cannot be fully applied to this record, each with the reason."""
    kinds, reasons = kinds_of(run), {}
    if not run.whole:
        reasons["whole_run"] = "part of the record is lost, pruned or damaged"
    elif not (run.finished or run.is_lone_call):
        reasons["whole_run"] = "the run is still going, or its process died"
    # Those that need least are listed first.
    for rule in sorted(all_rules().values(), key=lambda rule: (len(rule.needs), rule.name)):
        if rule.name not in in_force:
            continue
        if absent := set(rule.needs) - kinds:
            reasons[rule.name] = f"content was not recorded ({', '.join(sorted(absent))})"
        elif rule.needs_whole_run and not run.whole:
            reasons[rule.name] = reasons["whole_run"]
    return reasons


def _refusal(span: SpanData) -> str:
    return f"{span.attributes[names.GUARD_RULE]}: {span.attributes.get(names.GUARD_REASON, 'refused')}"


def _of_pending_calls(
    run: RecordedRun, earlier: list[Finding], in_force: Mapping[str, float]
) -> list[Finding]:
    """Apply the rules about one action to each pending call. A rule fires once for a turn."""
    rules = all_rules()
    of_actions = {
        name: limit for name, limit in in_force.items() if name in rules and rules[name].check_action
    }
    seen, found = {(finding.rule, finding.turn) for finding in earlier}, []
    for group in run.pending:
        for call in group.with_inner_calls():
            fired = Checker(of_actions).check(facts_of_pending(call, group.turn, kinds_of(run)))
            if "blocked" in in_force and call.span and names.GUARD_RULE in call.span.attributes:
                fired["blocked"] = _refusal(call.span)
            shown = {"action": f"{call.name} {call.input or ''}".rstrip(), "observation": call.result}
            evidence = {label: _short(text) for label, text in shown.items() if text}
            for rule, reason in fired.items():
                if (rule, group.turn) not in seen:
                    seen.add((rule, group.turn))
                    found.append(Finding(rule, group.turn, f"{reason} ({group.place})", evidence))
    return found


def _outside_turns(breaches: Breaches, earlier: list[Finding]) -> list[Finding]:
    """Return a finding for each breach by a call that is in no recorded turn."""
    seen = {(finding.rule, finding.turn) for finding in earlier}
    return [
        Finding(rule, turn, reason)
        for turn, fired in breaches.by_turn.items()
        for rule, reason in fired.items()
        if (rule, turn) not in seen
    ]


def _ending(run: RecordedRun, earlier: list[Finding], in_force: Mapping[str, float]) -> Iterator[Finding]:
    attributes, last = run.span.attributes, run.turns[-1].index if run.turns else None
    if "run_failed" in in_force and attributes.get(names.RUN_OUTCOME) == "error":
        evidence = {"error": _short(run.span.error)} if run.span.error else {}
        yield Finding("run_failed", last, f"the run ended in {attributes.get(names.ERROR_TYPE)}", evidence)
    refused = "blocked" in in_force and names.GUARD_RULE in attributes
    if refused and not any(finding.rule == "blocked" and finding.turn == last for finding in earlier):
        yield Finding("blocked", last, _refusal(run.span))


def _of_lost_turns(run: RecordedRun, rules: Rules) -> Iterator[Finding]:
    """Yield a finding for each flag on the run's span whose turn is missing from the record."""
    present = {rule for turn in run.turns for rule in flags_of(turn.span.attributes)}
    for rule in flags_of(run.span.attributes):
        if rule not in present and (rule in rules.in_force or rule not in rules.changed):
            yield Finding(rule, None, "flagged on a turn that is missing from the record")


def _short(text: str) -> str:
    return cut(text, _EVIDENCE_BYTES)


def _evidence(turn: RecordedTurn, facts: TurnFacts) -> dict[str, str]:
    """Return excerpts of what the turn did. Of parallel actions, the first with something amiss is shown."""
    shown = {"thought": facts.thought, "answer": facts.answer}
    if actions := [*facts.actions, *(call for call in facts.provider_calls if call.error)]:
        amiss = (
            action
            for action in actions
            if action.error
            or action.known is False
            or action.bad_arguments
            or action.bad_result
            or action.missing
        )
        action = next(amiss, actions[0])
        arguments = input_of(action)
        shown["action"] = action.name if arguments is None else f"{action.name} {as_text(arguments)}"
        shown["observation"] = action.observation
    elif facts.outcome in ("unparsed", "incomplete"):
        said = (
            part
            for chat in turn.chats[-1:]
            for m in chat.content.get(names.OUTPUT_MESSAGES, ())
            for part in m["parts"]
        )
        shown["reply"] = next((part["content"] for part in said if part["type"] == "text"), None)
    return {label: _short(text) for label, text in shown.items() if text}


def _ungrounded(turn: RecordedTurn, facts: TurnFacts, unsourced: dict[str, list[Claim]]) -> Finding:
    said = [
        f"the {kind} {cut(text, 80)!r} in the {place}"
        for place, found in unsourced.items()
        for kind, text in found
    ]
    more = f" and {len(said) - _CLAIMS_NAMED} more" if len(said) > _CLAIMS_NAMED else ""
    texts = {
        "thought": facts.thought,
        "action": " ".join(f"{action.name} {as_text(input_of(action))}" for action in facts.actions),
        "answer": facts.answer,
        "summary": turn.span.content.get(names.OBSERVATION_SHOWN),
    }
    evidence = {place: _around(texts[place] or "", found[0][1]) for place, found in unsourced.items()}
    return Finding(
        "ungrounded", turn.index, f"nothing earlier holds {', '.join(said[:_CLAIMS_NAMED])}{more}", evidence
    )


def _around(text: str, claim: str) -> str:
    start = max(text.find(claim) - 60, 0)
    return _short(("…" if start else "") + text[start:])
