"""Applying a policy to a run that may have been recorded before the policy was written."""

import asyncio
import contextlib
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnspan._checks.policy import Policy
from turnspan._checks.rules import MISSING_PERMISSION
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import SpanData
from turnspan._model.facts import TurnFacts
from turnspan._model.recorded import RecordedRun
from turnspan._offline.audit.facts import calls_in, tools_of
from turnspan._offline.audit.rule_view import RuleView, as_guard_sees
from turnspan._text.fit import cut
from turnspan._text.sanitizer import fix_surrogates

_REASON_BYTES = 512


@dataclass(slots=True)
class Breaches:
    """Where one run breaks a policy, and which of the policy's rules could not be applied in full."""

    by_turn: dict[int | None, dict[str, str]] = field(default_factory=dict)  # each rule's reason
    not_checked: dict[str, str] = field(default_factory=dict)  # rule -> why

    def add(self, turn: int | None, rule: str, reason: str) -> None:
        self.by_turn.setdefault(turn, {}).setdefault(rule, cut(fix_surrogates(reason), _REASON_BYTES))


def breaches_of(run: RecordedRun, policy: Policy, *, checks_permissions: bool = True) -> Breaches:
    """Apply the policy's permissions, its rules and its guard's rules."""
    breaches = Breaches()
    if checks_permissions:
        _check_permissions(run, policy, breaches)
    # What a rule prints must not land in the command's JSON.
    with contextlib.redirect_stdout(sys.stderr):
        _apply_rules(run, policy, breaches)
    return breaches


def _calls(run: RecordedRun) -> Iterator[tuple[int | None, SpanData, RecordedAction]]:
    """Yield every tool call, with its turn's index and the span that it stands under."""
    for turn in run.turns:
        yield from ((turn.index, turn.span, call) for call in calls_in(turn))
    for group in run.pending:
        yield from ((group.turn, run.span, call) for call in group.with_inner_calls())
    for outer in run.loose_calls:
        yield from ((None, run.span, call) for call in (outer, *outer.inner_calls))


def _listed(span: SpanData | None, attribute: str) -> frozenset[str] | None:
    listed: Any = None if span is None else span.attributes.get(attribute)
    return None if listed is None else frozenset(listed)


def _check_permissions(run: RecordedRun, policy: Policy, breaches: Breaches) -> None:
    """Find missing permissions. If both the record and the policy give some, the stricter applies."""
    agent, program = (str(run.span.attributes.get(key, "")) for key in (names.AGENT_NAME, names.RUN_PROGRAM))
    rule, by_policy = MISSING_PERMISSION.name, policy.grant(agent, program)
    for index, owner, call in _calls(run):
        asked = policy.of_tool(*tools_of(call)).requires or frozenset()
        if call.name == "code" and call.input is None and policy.tools:
            breaches.not_checked[rule] = "content was not recorded (action)"
        if not asked and by_policy is None:
            continue
        required = asked.union(_listed(call.span, names.PERMISSIONS_REQUIRED) or ())
        recorded = [_listed(span, names.PERMISSIONS_GRANTED) for span in (call.span, owner)]
        grants = [by_policy, next((grant for grant in recorded if grant is not None), None)]
        if not (known := [grant for grant in grants if grant is not None]):
            breaches.not_checked[rule] = "neither the policy nor the record says what the agent may do"
        elif missing := required - frozenset.intersection(*known):
            breaches.add(index, rule, f"{call.name} requires {', '.join(sorted(missing))}")


def _apply_rules(run: RecordedRun, policy: Policy, breaches: Breaches) -> None:
    name_of = {id(rule): name for name, rule in policy.rules.items()}
    guarding = [
        (name_of.get(id(rule)) or getattr(rule, "__name__", "guard_rule"), rule)
        for rule in (policy.guard.rules if policy.guard else ())
    ]
    if not policy.rules and not guarding:
        return
    view = RuleView(run)
    for turn in view.turns():
        for name, rule in policy.rules.items():
            _ask(name, rule, turn, view, breaches)
        for about_to_run in as_guard_sees(turn) if guarding else ():
            for name, rule in guarding:
                _ask(name, rule, about_to_run, view, breaches)
    if reason := _hidden_from_rules(run):
        for name in [*policy.rules, *dict(guarding)]:
            breaches.not_checked.setdefault(name, reason)


def _hidden_from_rules(run: RecordedRun) -> str | None:
    """Say what no rule can see of this run, whichever fields it reads."""
    if not run.whole:
        return "part of the record is lost, pruned or damaged"
    if run.cut_texts:
        return "texts were cut or dropped before the run was imported"
    return "a tool call is in no recorded turn" if run.pending or run.loose_calls else None


def _ask(name: str, rule: Callable[..., Any], turn: TurnFacts, view: RuleView, breaches: Breaches) -> None:
    view.gaps_met.clear()
    reason = failure = None
    try:
        answer = rule(turn)
        if answer := asyncio.run(_awaited(answer)) if inspect.isawaitable(answer) else answer:
            reason = answer if isinstance(answer, str) else f"the rule {name} fired"
    except (Exception, SystemExit) as error:
        failure = _raised(error)
    # Report missing content in preference to the rule's exception, which it probably caused.
    gap = max(view.gaps_met, key=lambda gap: gap.is_absent, default=None)
    if why := gap.reason if gap and (gap.is_absent or not failure) else failure:
        breaches.not_checked.setdefault(name, why)
    if reason and not (gap and gap.is_absent):
        breaches.add(turn.index, name, f"{reason} (but {gap.reason})" if gap else reason)


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer


def _raised(error: BaseException) -> str:
    """Name the error and its line in the rule. Its text is left out, so that runs can be counted by it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"the rule raised {type(error).__name__}{place}"
