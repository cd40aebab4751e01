"""Asking guards about a tool call or an answer. Whatever goes wrong in here refuses.

With no wrapped agent, a reply that may be the answer is checked at once, since the program could use it
before its next request. That is not possible when the model acts in code.
"""

import inspect
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from turnspan._base.errors import Blocked
from turnspan._base.faults import logger, warn_once
from turnspan._base.workers import block_on, current_worker
from turnspan._checks.guard import Guard
from turnspan._checks.history import RunHistory
from turnspan._checks.permissions import Permissions
from turnspan._checks.tool_names import without_namespace
from turnspan._model.facts import TurnFacts
from turnspan._runs.budgets import admitted_by
from turnspan._runs.run import Run
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.actions import Action
from turnspan._turns.turn import Turn

# Yields each awaitable that it needs, and is sent the result: one body for sync and async callers.
Check = Generator[Any, Any, None]


class Proposal(Protocol):
    """A call of a tool that has yet to run."""

    run: Run
    turn: Turn | None
    action: Action
    name: str
    own_names: set[str] | None  # those that `allow` may list it by; None if `allow` has no say
    aliases: set[str]
    permissions: Permissions
    approved_by: list[Guard]

    def argument_problem(self) -> str | None: ...

    def record_approval(self, approved: bool, by: object) -> None: ...


def _ask(rule: str, callback: Callable[..., Any], *arguments: Any) -> Generator[Any, Any, Any]:
    try:
        answer = callback(*arguments)
        return (yield answer) if inspect.isawaitable(answer) else answer
    except Exception as error:
        logger.debug("turnspan: the Guard's %s failed", rule, exc_info=error)
        raise Blocked(f"the Guard's {rule} failed with {type(error).__name__}", rule) from error


def admit_tool(call: ToolCall, arguments: dict[str, Any], *, counted: bool = False) -> Check:
    """Raise `Blocked` unless every guard lets a tool run. A `counted` call has its slot already."""
    if not counted:
        # At the reply, a person was asked only if the model's name for the tool is a risky one.
        asked = [name := call.action.asked_name or call.name, without_namespace(name)]
        call.approved_by = [guard for guard in call.approved_by if guard._is_risky(asked)]
    yield from admit(
        call, call.guards, arguments, call.guards if counted else admitted_by.get(call.action, ())
    )
    call.admitted = True
    call.record_start()


def admit(
    call: Proposal,
    guards: Sequence[Guard],
    arguments: dict[str, Any],
    counted_by: Sequence[Guard] = (),
    before: Sequence[Action] | None = None,
) -> Check:
    """Raise `Blocked` unless these guards let the call run. A person is asked last.

    Rules see it after the actions `before`, or else after those of its turn that were let through.
    """
    name = call.name
    if call.own_names is not None:
        require_allowed(guards, call.turn, name, *call.own_names)
    for guard in guards:
        _check_call(guard, call)
        for rule in guard.rules:
            if finding := (yield from _ask("rules", rule, _about_to_run(call, before))):
                said = f": {finding}" if isinstance(finding, str) else ""
                raise Blocked(f"{name} breaks the rule {getattr(rule, '__name__', 'given')}{said}", "rules")
    for guard in guards:
        if guard.approve is not None and guard._is_risky(call.aliases):
            if guard in call.approved_by:
                continue
            decision = by = None
            try:
                answer = yield from _ask("approve", guard.approve, name, dict(arguments))
                decision, by = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
            finally:
                # Only True approves: a reply such as "no" is truthy.
                call.record_approval(decision is True, by)
            if decision is not True:
                raise Blocked(f"{name} was not approved", "approve")
            call.approved_by.append(guard)
    for guard in guards:
        if guard not in counted_by:
            guard._ledger.admit(guard, name)


def require_allowed(guards: Sequence[Guard], turn: Turn | None, name: str, *others: str) -> None:
    """Raise `Blocked` unless every guard's `allow` lists a tool, by this name or one of its others."""
    offered = () if turn is None or turn.tools is None else turn.tools.schemas
    if not all(guard._allows([name, *others], offered) for guard in guards):
        raise Blocked(f"{name} is not on the list of allowed tools", "allow")


def _about_to_run(call: Proposal, before: Sequence[Action] | None) -> TurnFacts:
    """The turn as a rule sees it: the actions that have been let through, and then this one."""
    if (turn := call.turn) is None:
        return TurnFacts(1, "action", actions=[call.action], history=RunHistory())
    others = [action for action in turn.actions if action is not call.action]
    passed = [a for a in others if (a.ran or admitted_by.get(a)) and a.error != Blocked.__name__]
    actions = [*(passed if before is None else before), call.action]
    return replace(turn.facts, outcome="action", answer=None, actions=list(actions))


def _check_call(guard: Guard, call: Proposal) -> None:
    name, permissions = call.name, call.permissions
    # What nobody declared was not granted.
    lacking = sorted((permissions.required or frozenset()).difference(permissions.granted or ()))
    if guard.enforce_permissions and lacking:
        raise Blocked(f"{name} requires {', '.join(lacking)}, which was not granted", "enforce_permissions")
    if guard.validate_arguments and (problem := call.argument_problem()):
        raise Blocked(f"invalid arguments for {name}: {problem}", "validate_arguments")


def admit_answer(run: Run, answer: Any) -> Check:
    """Raise `Blocked` unless the answer passes the checks of the run's own guards."""
    for guard, spending in run.principal.guards:
        if spending is run.spending and guard.check_answer is not None:
            verdict = yield from _ask("check_answer", guard.check_answer, answer)
            if verdict is not True:
                reason = f": {verdict}" if isinstance(verdict, str) else ""
                raise Blocked(f"the answer did not pass its check{reason}", "check_answer")


async def enforce_async(check: Check) -> None:
    """Carry out a check, awaiting its async callbacks."""
    resume: Callable[[Any], Any] = check.send
    value = None
    while (awaitable := _advance(resume, value)) is not None:
        try:
            resume, value = check.send, await awaitable
        except Exception as error:
            resume, value = check.throw, error


def enforce(check: Check) -> None:
    """Carry out a check, blocking on its async callbacks."""
    resume: Callable[[Any], Any] = check.send
    value = None
    while (awaitable := _advance(resume, value)) is not None:
        try:
            resume, value = check.send, _wait(awaitable)
        except Exception as error:
            resume, value = check.throw, error


def _advance(resume: Callable[[Any], Any], value: Any) -> Any:
    try:
        return resume(value)
    except StopIteration:
        return None
    except Blocked:
        raise
    except Exception as error:
        raise Blocked(f"the Guard failed with {type(error).__name__}", "guard") from error


def _wait(awaitable: Any) -> Any:
    """Block until a callback's awaitable is done."""
    if current_worker().is_coroutine:
        warn_once(
            "blocked loop",
            "a sync function is waiting for a Guard's async callback, and so blocks its event loop. "
            "The callback runs on another loop: if it needs this one, make the tool async.",
        )
    return block_on(awaitable)
