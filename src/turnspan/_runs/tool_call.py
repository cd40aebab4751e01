"""`ToolCall`: one call of a wrapped tool."""

import threading
import time
from functools import partial
from typing import Any, NamedTuple

from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._checks import permissions
from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Permissions
from turnspan._checks.policy import ToolPolicy
from turnspan._checks.schema import result_problem, schema_problem
from turnspan._checks.specs import IN_CODE, ToolSpec, wrapped_tools
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, mcp
from turnspan._model.entries import LATE
from turnspan._model.values import Snapshot, result_snapshot
from turnspan._read.failures.exceptions import TOOL_ERROR, outcome_of, signal_of
from turnspan._read.failures.results import looks_failed
from turnspan._record.records import ToolEnded, ToolResult, ToolStarted
from turnspan._record.tool_span import start_tool_span, start_wrapped_tool
from turnspan._runs.budgets import admitted_by, note_unwrapped_action
from turnspan._runs.call_stack import running_functions
from turnspan._runs.opening_calls import OpeningCall, outside_runs, with_call
from turnspan._runs.principal import Principal
from turnspan._runs.run import NestedRuns, Run
from turnspan._turns import notes
from turnspan._turns.actions import input_key, is_passed_whole
from turnspan._turns.inputs import Refusal, ToolEnd, ToolStart
from turnspan._turns.states import RunKind
from turnspan._turns.turn import Turn


class Failed(NamedTuple):
    """A tool's failure that a framework has turned into a result."""

    value: Any = None
    error_type: str = TOOL_ERROR


def _is_same_input(asked: Any, given: Any) -> bool:
    """Whether a call has the arguments that the model gave, which in text may have no names."""
    return bool(asked == given or (type(asked) is not dict and input_key(asked) == input_key(given)))


def _tool_start(turn: Turn | None, spec: ToolSpec, name: str, arguments: Any, is_action: bool) -> ToolStart:
    """What the state machine needs to know of a call. The stack is read only if no action has its name."""
    needs_stack = turn is not None and is_action and not turn.awaits_call_of(name)
    return ToolStart(
        name,
        arguments,
        is_action,
        is_dispatcher=spec.dispatcher,
        is_target=spec.origin != IN_CODE,
        name_on_server=spec.name if spec.on_mcp_server else None,
        running_functions=running_functions() if needs_stack else (),
    )


class ToolCall:
    """A wrapped tool's call under way. It ends by `finish`, `fail` or `refuse`, whichever comes first."""

    def __init__(
        self,
        run: Run,
        turn: Turn | None,
        outer: OpenSpan | Context | None,
        spec: ToolSpec,
        name: str,
        arguments: Any,
        principal: Principal,
        start: int = 0,
        call_id: str | None = None,
    ) -> None:
        """With `outer`, the tool was called by another tool or outside any run, and is no action.

        For a tool on an MCP server, `name` is the model's name for it, and `spec.name` the server's.
        `start`, and `at` in `finish` and `fail`, are for times that were measured elsewhere.
        """
        asked, name = name, spec.name if spec.on_mcp_server else name
        self.own_names: set[str] | None = {asked, name}
        self.run, self.turn, self.spec, self.name, self.arguments = run, turn, spec, name, arguments
        # A `context` entered inside the run narrows the calls made in it.
        self.principal = principal.working_for(run.principal)
        if run.kind is not RunKind.WRAPPED:
            self.principal = self.principal.with_grant(run.policy_grant)
        self.guards = list(dict.fromkeys([guard for guard, _ in self.principal.guards]))
        self.permissions = permissions.UNKNOWN
        self.argument_error: str | None = None  # why the arguments do not fit the function's signature
        self.inner_error: str | None = None  # the type of error of the tool that a dispatcher chose
        self.caught: BaseException | None = None  # an exception that its framework turned into the result
        self.admitted = False  # by its guards
        self.approved_by: list[Guard] = []
        self.approval: notes.Approval | None = None
        self.details: dict[str, Any] = {}  # further attributes for its span
        self.deferred: str | None = None  # the kind of coroutine or generator that the tool returned
        self.methods: set[tuple[object, str]] = set()  # of its framework, which it has passed through
        self.nested = NestedRuns()
        self._writes = self._is_untold = False
        self.ended, self._is_outermost = False, not isinstance(outer, OpenSpan)
        self._finishing = threading.Lock()  # taken once, by whoever ends the call, and never waited for
        with run.changing() as state:
            begun = _tool_start(turn, spec, asked, arguments, outer is None)
            self.action = state.on_tool_start(turn, begun._replace(call_id=call_id) if call_id else begun)
            if turn is not None:
                run.tools_called.add(spec)
        if self.guards and (self.action.written is not None or _is_same_input(self.action.input, arguments)):
            self.approved_by += admitted_by.get(self.action, ())  # the person has seen this very call
        self.aliases = {name, spec.name, self.action.asked_name or name}
        parent = run.writer.turn_span(turn) if outer is None else outer
        self.span = start_wrapped_tool(run.writer, self.action, spec, parent, start or time.time_ns())
        self.adopt(spec)

    def _note(self, note: notes.Note) -> None:
        if self.turn is not None:
            self.run.note(self.turn, note)

    def hands_over_to(self, spec: ToolSpec) -> bool:
        """Whether calling `spec` only carries this call on, as a dispatcher or an async twin does."""
        is_named = spec.name.casefold() in (self.name.casefold(), self.action.name.casefold())
        return self.spec is not spec and not self.ended and is_named

    def is_carried_out_by(self, spec: ToolSpec, name: str, arguments: Any) -> bool:
        """Whether the program's own wrapper, called inside a framework's tool, is round that very tool.

        The framework may know the function by another name, and a target may be on a method of any name.
        """
        if self.ended or not self.spec.is_declared:
            return False
        if name.casefold() == self.name.casefold():
            return True
        is_offered = self.turn is not None and self.turn.tools is not None and name in self.turn.tools.schemas
        is_passed_on = spec.origin != IN_CODE and is_passed_whole(self.arguments, arguments)
        return not is_offered and (arguments == self.arguments or is_passed_on)

    def adopt(self, spec: ToolSpec) -> None:
        """Take on what a tool declares. A dispatcher learns that only when it calls the tool."""
        earlier, self.spec = self.spec.requires, spec
        self.aliases.add(spec.name)
        required = earlier if spec.requires is None else spec.requires.union(earlier or ())
        policy = self.run.settings.policy
        said = ToolPolicy() if policy is None else policy.of_tool(*self.aliases)
        required = required if said.requires is None else said.requires.union(required or ())
        self._writes = self._writes or spec.writes or said.writes
        self.permissions = held = Permissions.of(required, permissions.granted(self.principal.grants))
        unneeded = sorted(excess for excess in held.excess if not self._is_needed(excess))
        passes_it_on = spec.dispatcher or self.action.name.casefold() != spec.name.casefold()
        self._note(
            notes.ToolDeclared(self.action, tuple(sorted(held.missing)), tuple(unneeded), passes_it_on)
        )
        if not self.guards:
            self.record_start()

    def _is_needed(self, permission: str) -> bool:
        """Whether any tool requires it, by its decorator or by the policy."""
        policy = self.run.settings.policy
        in_policy = policy is not None and any(
            permission in (t.requires or ()) for t in policy.tools.values()
        )
        return in_policy or wrapped_tools.any_requires(permission)

    def record_start(self) -> None:
        """Tell the journal that the tool is about to run, in case the process dies inside it."""
        if self.run.writer.journals(tool_writes=self._writes) and not self.ended:
            self.run.recorder.journal_now(self._started())

    def _started(self) -> ToolStarted:
        declared = (self.spec.version, self._writes, self.permissions, self.approval, dict(self.details))
        return ToolStarted(self.span, self.turn, self.action, self.arguments, *declared)

    def argument_problem(self) -> str | None:
        """Why the arguments do not fit the signature or the schema on offer, if they do not."""
        if self.argument_error is not None or self.turn is None:
            return self.argument_error
        if self.action.asked_name is not None:
            return self.action.bad_arguments or self.turn.argument_problem(self.action)
        schema = self.turn.tools and self.turn.tools.schemas.get(self.name)
        return schema_problem(self.arguments, schema) if type(schema) is dict else None

    def record_approval(self, approved: bool, by: object) -> None:
        """Record a guard's decision on this call and on its turn."""
        self.approval = notes.Approval(approved, None if by is None else str(by))
        self._note(self.approval)

    def finish(
        self, result: Any, *, pieces: list[Any] | None = None, exact: bool = True, at: int = 0
    ) -> None:
        """End the call with its result. `pieces` are the items of a tool that is a generator."""
        if self._finishing.acquire(blocking=False):
            end = ToolEnd(at)
            if self._is_untold:
                form, end.error, end.is_untold = ToolResult(), self.inner_error, True
            else:
                form = self._read_result(end, result, pieces, exact=exact)
            self._end(ToolEnded(self._started(), end, form, self.caught, deferred=self.deferred))

    def fail(
        self,
        error: BaseException,
        *,
        error_type: str | None = None,
        pieces: list[Any] | None = None,
        exact: bool = True,
        at: int = 0,
    ) -> None:
        """End the call with the exception that it raised, after any `pieces` that a generator gave.

        `error_type` stands in for the name of the exception's class.
        """
        if self._finishing.acquire(blocking=False):
            end, form = ToolEnd(at), ToolResult(None, exact, pieces)
            outcome = self._read_error(end, error, error_type)
            self._end(ToolEnded(self._started(), end, form, error, outcome, deferred=self.deferred))

    def end_with(self, result: Any, at: int = 0) -> None:
        """End the call with what a framework says of it: a value, an exception or `Failed`."""
        if isinstance(result, BaseException):
            self.fail(result, at=at)
        elif isinstance(result, Failed):
            self.inner_error = self.inner_error or result.error_type
            self.finish(result.value, at=at)
        else:
            self.finish(result, at=at)

    def end_watched(self, result: Any, at: int = 0) -> None:
        """End the call as a hook says, unless a wrapper has taken it over."""
        if self in self.run.watched_calls:
            self.admitted = self.action in admitted_by
            note_unwrapped_action(self.principal.guards, self.action)
            evidence.WATCHED.write(self.span.data, True)
            self._is_untold = (result.value if isinstance(result, Failed) else result) is None
            self.end_with(result, at)

    def refuse(self, refusal: Blocked, returned: str | None) -> None:
        """End the call with a guard's refusal. `returned` is what the loop gets in place of a result."""
        self._note(notes.ToolRefused(said := Refusal.of(refusal)))
        problem = self.argument_problem() if refusal.rule == "validate_arguments" else None
        if self._finishing.acquire(blocking=False):
            end = ToolEnd(observation=returned, result=returned, bad_arguments=problem)
            outcome = self._read_error(end, refusal, None)
            self._end(ToolEnded(self._started(), end, error=refusal, outcome=outcome, refusal=said))

    def finish_late(self, result: Any, error: BaseException | None) -> None:
        """Record how the tool really ended, after its caller stopped waiting for it.

        The call's own span has ended by then, so this is a span under it.
        """
        recorder, end = self.run.recorder, ToolEnd(at=time.time_ns())
        with contained("recording a tool that finished late"):
            span = start_tool_span(self.run.writer, self.action, self.span, end.at, inferred=False)
            if error is None:
                form = self._read_result(end, result, None, exact=True)
            else:
                form, end.error = ToolResult(), type(error).__name__
            call = self._started()._replace(span=span, approval=None, details={})
            recorder.journal_now(ended := ToolEnded(call, end, form, error, LATE))
            recorder.add(ended)
            recorder.hand_on()

    def _read_result(self, end: ToolEnd, result: Any, pieces: list[Any] | None, *, exact: bool) -> ToolResult:
        """Copy a result into `end`, and judge whether it reports a failure or breaks the tool's schema."""
        spec, form = self.spec, ToolResult()
        with contained("reading a tool's result"):
            stored = mcp.stored(result) if mcp.is_result(result) else None
            snapshot = result_snapshot(result) if stored is None else Snapshot(mcp.observed(stored))
            end.result = value = snapshot.value
            end.observation = self.run.writer.result_text(value, is_pieces=pieces is not None)
            form = ToolResult(type(result).__name__, exact and snapshot.exact, pieces, stored)
            failed = mcp.is_error_result(result) or looks_failed(value)
            if spec.failed is not None:
                with contained("a tool's `failed` callable"):
                    failed = bool(spec.failed(result))
            if failed or self.inner_error is not None:
                end.error = self.inner_error or TOOL_ERROR
            elif spec.returns is not None:
                end.bad_result = result_problem(result, value, spec.returns)
        return form

    def _read_error(self, end: ToolEnd, error: BaseException, error_type: str | None) -> str | None:
        """Put a failure in `end`. If the exception only cancels or pauses the call, returns which."""
        with contained("reading a tool's exception"):
            outcome = outcome_of(error, self.run.settings.control_flow)
            if outcome not in ("error", "blocked"):
                end.is_paused = outcome == "paused"
                return outcome
            timed_out = isinstance(error, Blocked) and error.rule == "tool_timeout"
            end.error = "TimeoutError" if timed_out else error_type or type(error).__name__
            end.signal = signal_of(error) if outcome == "error" else None
        return None

    def _end(self, ended: ToolEnded) -> None:
        run, end, data = self.run, ended.end, self.span.data
        for nested in self.nested.still_open():
            nested.end("returned")
        self.ended = True
        run.watched_calls.pop(self, None)
        if self.admitted and ended.outcome is None:
            for guard in self.guards:
                guard._ledger.settle(self.name, failed=(end.error or self.action.error) is not None)
        end.at = max(end.at or time.time_ns(), data.start)
        end.seconds, end.permissions = (end.at - data.start) / 1e9, self.permissions
        end.bad_arguments = end.bad_arguments or self.argument_error
        if (
            run.recorder.may_wait
            and ended.error is None
            and not run.writer.journals(tool_writes=self._writes)
        ):
            run.recorder.add(partial(run.recorder.journal_now, ended))  # it only fills in the span
        else:
            run.recorder.journal_now(ended)
        with run.changing() as state:
            state.on_tool_end(self.turn, self.action, end)
            # The exception is on the span by now, and the queue must not keep its frames alive.
            run.recorder.add(ended._replace(error=None))
        run.recorder.hand_on()
        if self.turn is None and self._is_outermost:
            call = OpeningCall(self.action, data, self.permissions, self.principal.owner)
            if run.kind is RunKind.TOOL_ONLY:
                outside_runs.set(with_call(outside_runs.get(), call))
            elif not run.state.turn_count:
                run.opening_calls = with_call(run.opening_calls, call)
