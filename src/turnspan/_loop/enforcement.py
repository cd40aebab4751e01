"""Applying a `Guard`. Whatever goes wrong in here refuses."""

import inspect
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from turnspan._checks.guard import Guard
from turnspan._errors import Blocked
from turnspan._faults import logger, warn_once

if TYPE_CHECKING:
    from turnspan._loop.run import Run
    from turnspan._loop.tool_call import Execution

# Yields each awaitable that it needs, and is sent the result: one body for sync and async callers.
Check = Generator[Any, Any, None]


def over_budget(run: "Run", turn_index: int) -> Blocked | None:
    """The refusal for a model call in this turn, by the run's guards and those of its callers."""
    for guard, owner in run.guards:
        totals = owner.totals
        if owner is run:
            if guard.max_turns is not None and totals.turns_before + turn_index > guard.max_turns:
                return Blocked(f"the run has reached turn {guard.max_turns}, its limit", "max_turns")
            repeats = run.checker.repeats.count
            if guard.max_repeats is not None and repeats > guard.max_repeats:
                return Blocked(f"the same action came {repeats} times in a row", "max_repeats")
        seconds = time.monotonic() - totals.started
        if guard.max_seconds is not None and seconds >= guard.max_seconds:
            return Blocked(f"the run has taken {seconds:.3g} s of {guard.max_seconds:g}", "max_seconds")
        if guard.max_tokens is not None and totals.spent_tokens >= guard.max_tokens:
            return Blocked(
                f"the run has used {totals.spent_tokens} tokens of {guard.max_tokens}", "max_tokens"
            )
        if guard.max_cost_usd is not None and totals.spent_usd >= guard.max_cost_usd:
            spent = f"${totals.spent_usd:.4g} of ${guard.max_cost_usd:g}"
            return Blocked(f"the run has cost {spent}", "max_cost_usd")
    return None


def note_unmeasured(run: "Run", *, has_usage: bool, has_price: bool) -> None:
    for guard, owner in run.guards:
        for rule, measured in (("max_tokens", has_usage), ("max_cost_usd", has_price)):
            if getattr(guard, rule) is not None and not measured:
                owner.unmeasured.add(rule)
                remedy = "set prices" if has_usage else "for a stream, set stream_usage"
                lacking = "price" if has_usage else "token counts"
                warn_once(
                    rule, f"the Guard's {rule} cannot count a model call that has no {lacking}: {remedy}."
                )


def _ask(rule: str, callback: Callable[..., Any], *arguments: Any) -> Generator[Any, Any, Any]:
    try:
        answer = callback(*arguments)
        return (yield answer) if inspect.isawaitable(answer) else answer
    except Exception as error:
        logger.debug("turnspan: the Guard's %s failed", rule, exc_info=error)
        raise Blocked(f"the Guard's {rule} failed with {type(error).__name__}", rule) from error


def admit_tool(execution: "Execution", arguments: dict[str, Any], *, counted: bool = False) -> Check:
    """`counted` says that the call has already taken its slot, as a dispatcher's has."""
    name = execution.name
    guards = [guard for guard, _ in execution.run.guards]
    for guard in guards:
        _check_call(guard, execution)
    for guard in guards:
        if guard.approve is not None and not execution.aliases.isdisjoint(guard.risky):
            if guard in execution.approved:
                continue
            decision = by = None
            try:
                answer = yield from _ask("approve", guard.approve, name, dict(arguments))
                decision, by = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
            finally:
                # Only True approves: a reply such as "no" is truthy.
                execution.record_approval(decision is True, by)
            if decision is not True:
                raise Blocked(f"{name} was not approved", "approve")
            execution.approved.append(guard)
    for guard in () if counted else guards:
        guard._ledger.admit(guard, name)
    execution.admitted = True


def _check_call(guard: Guard, execution: "Execution") -> None:
    name, permissions = execution.name, execution.permissions
    if guard.allow is not None and name not in guard.allow:
        raise Blocked(f"{name} is not on the list of allowed tools", "allow")
    # What nobody declared was not granted.
    lacking = sorted((permissions.required or frozenset()).difference(permissions.granted or ()))
    if guard.enforce_permissions and lacking:
        raise Blocked(f"{name} requires {', '.join(lacking)}, which was not granted", "enforce_permissions")
    if guard.validate_arguments and (problem := execution.argument_problem()):
        raise Blocked(f"invalid arguments for {name}: {problem}", "validate_arguments")


def admit_answer(run: "Run", answer: Any) -> Check:
    for guard, owner in run.guards:
        if owner is run and guard.check_answer is not None:
            verdict = yield from _ask("check_answer", guard.check_answer, answer)
            if verdict is not True:
                reason = f": {verdict}" if isinstance(verdict, str) else ""
                raise Blocked(f"the answer did not pass its check{reason}", "check_answer")


async def enforce_async(check: Check) -> None:
    resume: Callable[[Any], Any] = check.send
    value = None
    while (awaitable := _advance(resume, value)) is not None:
        try:
            resume, value = check.send, await awaitable
        except Exception as error:
            resume, value = check.throw, error


def enforce(check: Check) -> None:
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
    """Sync code may itself be called from an event loop, so this needs a thread of its own."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if asyncio._get_running_loop() is not None:
        warn_once(
            "blocked loop",
            "a sync function is waiting for a Guard's async callback, and so blocks its event loop. "
            "The callback runs on another loop: if it needs this one, make the tool async.",
        )
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, asyncio.wait_for(awaitable, None)).result()
