"""`ToolCall`: one call of a wrapped tool."""

import threading
import time
from functools import partial
from typing import Any

from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._checks import permissions
from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Permissions
from turnspan._checks.policy import ToolPolicy
from turnspan._checks.schema import result_problem, schema_problem
from turnspan._checks.specs import ToolSpec, wrapped_tools
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, mcp, names
from turnspan._model.entries import LATE, SpanData
from turnspan._model.values import Snapshot, readable_json, result_snapshot
from turnspan._read.failures.exceptions import TOOL_ERROR, outcome_of, signal_of
from turnspan._read.failures.results import looks_failed
from turnspan._record.status import (
    exception_evidence,
    mark_failed,
    mark_raised,
    unmark_raised,
    write_approval,
    write_refusal,
)
from turnspan._record.tool_span import end_tool_span, publish_action, start_tool_span
from turnspan._runs.opening_calls import OpeningCall, outside_runs, with_call
from turnspan._runs.principal import Principal
from turnspan._runs.run import NestedRuns, Run
from turnspan._text.messages import TURN_KINDS
from turnspan._turns import notes
from turnspan._turns.actions import input_key
from turnspan._turns.inputs import ToolEnd, ToolStart
from turnspan._turns.states import RunKind
from turnspan._turns.turn import Turn


def _is_same_input(asked: Any, given: Any) -> bool:
    """Whether a call has the arguments that the model gave, which in text may have no names."""
    return bool(asked == given or (type(asked) is not dict and input_key(asked) == input_key(given)))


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
    ) -> None:
        """With `outer`, the tool was called by another tool or outside any run, and is no action.

        For a tool on an MCP server, `name` is the model's name for it, and `spec.name` the server's.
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
        self.admitted = False  # by its guards
        self.approved_by: list[Guard] = []
        self.nested = NestedRuns()
        self.ended, self._is_outermost = False, not isinstance(outer, OpenSpan)
        self._finishing = threading.Lock()  # taken once, by whoever ends the call, and never waited for
        with run.changing() as state:
            self.action = state.on_tool_start(turn, ToolStart(spec, asked, arguments, outer is None))
            if spec.on_mcp_server:
                # Only a name that the model gave can be an invented one.
                self.action.name, given = name, self.action.asked_name
                self.action.known = True if turn is None or given is None else turn.knows(given)
        if self.action.written is not None or _is_same_input(self.action.input, arguments):
            self.approved_by += self.action.admitted_by  # the person has seen this very call
        self.aliases = {name, spec.name, self.action.asked_name or name}
        parent = run.writer.turn_span(turn) if outer is None else outer
        self.span = start_tool_span(run.writer, self.action, parent, time.time_ns(), inferred=False)
        if spec.dispatcher and run.writer.capture.keeps_evidence:
            (mcp.IS_CALL if spec.on_mcp_server else evidence.DISPATCHED).write(self.span.data, True)
        self.adopt(spec)

    def _note(self, note: notes.Note) -> None:
        if self.turn is not None:
            self.run.note(self.turn, note)

    def hands_over_to(self, spec: ToolSpec) -> bool:
        """Whether calling `spec` only carries this call on, as a dispatcher or an async twin does."""
        is_named = spec.name.casefold() in (self.name.casefold(), self.action.name.casefold())
        return self.spec is not spec and not self.ended and is_named

    def adopt(self, spec: ToolSpec) -> None:
        """Take on what a tool declares. A dispatcher learns that only when it calls the tool."""
        earlier, self.spec = self.spec.requires, spec
        self.aliases.add(spec.name)
        required = earlier if spec.requires is None else spec.requires.union(earlier or ())
        policy = self.run.settings.policy
        said = ToolPolicy() if policy is None else policy.of_tool(*self.aliases)
        required = required if said.requires is None else said.requires.union(required or ())
        if spec.writes or said.writes:
            self.span.data.attributes[names.TOOL_WRITES] = True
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
        if self.run.writer.journals(self.span.data) and not self.ended:
            with contained("recording a tool's start"):
                self._describe(self.span.data)
                publish_action(self.run.writer, self.turn, self.span.data, 0, self.permissions)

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
        approval = notes.Approval(approved, None if by is None else str(by))
        write_approval(self.span.data, approval, self.run.sanitizer)
        self._note(approval)

    def finish(self, result: Any, *, pieces: list[Any] | None = None, exact: bool = True) -> None:
        """End the call with its result. `pieces` are the items of a tool that is a generator."""
        if self._finishing.acquire(blocking=False):
            end = ToolEnd()
            with contained("reading a tool's result"):
                self._read_result(self.span.data, end, result, pieces, exact=exact)
                self._judge_result(self.span.data, end, result)
            self._end(end)

    def finish_late(self, result: Any, error: BaseException | None) -> None:
        """Record how the tool really ended, after its caller stopped waiting for it.

        The call's own span has ended by then, so this is a span under it. No metric counts it again.
        """
        writer, end = self.run.writer, ToolEnd(at=time.time_ns())
        with contained("recording a tool that finished late"):
            span = start_tool_span(writer, self.action, self.span, end.at, inferred=False)
            data = span.data
            data.attributes[names.CALL_OUTCOME] = LATE
            if names.TOOL_WRITES in self.span.data.attributes:
                data.attributes[names.TOOL_WRITES] = True
            if error is None:
                self._read_result(data, end, result, None, exact=True)
                self._judge_result(data, end, result)
            else:
                mark_raised(
                    data, error, end.at, writer.sanitizer, with_text=writer.capture.kinds >= TURN_KINDS
                )
            self._record_end(data, end)
            writer.recorder.end(span, end.at)

    def _read_result(
        self, data: SpanData, end: ToolEnd, result: Any, pieces: list[Any] | None, *, exact: bool
    ) -> None:
        capture, sanitizer = self.run.writer.capture, self.run.sanitizer
        if mcp.is_result(result):
            stored = mcp.stored(result)
            snapshot = Snapshot(mcp.observed(stored))
            if capture.keeps_evidence:
                mcp.RESULT.write(data, sanitizer.value(stored))
        else:
            snapshot = result_snapshot(result)
        end.result = value = snapshot.value
        if type(value) is str:
            end.observation = value
        elif pieces is not None and capture.is_watched:
            end.observation = sanitizer.rendered(sanitizer.pieces(value))
        else:
            end.observation = sanitizer.rendered(value) if capture.is_watched else readable_json(value)
        if capture.keeps_evidence:
            form = evidence.ResultForm(
                type=type(result).__name__, is_text=type(value) is str, exact=exact and snapshot.exact
            )
            if pieces is not None:
                form["pieces"] = sanitizer.pieces(pieces)
            evidence.RESULT.write(data, form)

    def _judge_result(self, data: SpanData, end: ToolEnd, result: Any) -> None:
        spec, failed = self.spec, mcp.is_error_result(result) or looks_failed(end.result)
        if spec.failed is not None:
            with contained("a tool's `failed` callable"):
                failed = bool(spec.failed(result))
        if failed or self.inner_error is not None:
            end.error = self.inner_error or TOOL_ERROR
            said = end.observation if "observation" in self.run.writer.capture.kinds else None
            mark_failed(data, end.error, said, self.run.sanitizer)
        elif spec.returns is not None:
            end.bad_result = result_problem(result, end.result, spec.returns)

    def fail(self, error: BaseException, *, error_type: str | None = None) -> None:
        """End the call with the exception that it raised. `error_type` stands in for its class's name."""
        self._fail(error, ToolEnd(), error_type)

    def refuse(self, refusal: Blocked, returned: str | None) -> None:
        """End the call with a guard's refusal. `returned` is what the loop gets in place of a result."""
        write_refusal(self.run.writer, self.span.data, refusal)
        self._note(notes.ToolRefused(refusal))
        problem = self.argument_problem() if refusal.rule == "validate_arguments" else None
        self._fail(refusal, ToolEnd(observation=returned, result=returned, bad_arguments=problem))

    def _fail(self, error: BaseException, end: ToolEnd, error_type: str | None = None) -> None:
        if not self._finishing.acquire(blocking=False):
            return
        capture, sanitizer, data = self.run.writer.capture, self.run.sanitizer, self.span.data
        with contained("reading a tool's exception"):
            outcome = outcome_of(error, self.run.settings.control_flow)
            if capture.keeps_evidence:
                evidence.EXCEPTION.write(data, exception_evidence(error, sanitizer))
                if (sent := mcp.error_data(error)) is not None:
                    mcp.ERROR.write(data, sanitizer.value(mcp.stored(sent)))
            if outcome in ("error", "blocked"):
                mark_raised(data, error, time.time_ns(), sanitizer, with_text=capture.kinds >= TURN_KINDS)
                timed_out = isinstance(error, Blocked) and error.rule == "tool_timeout"
                end.error = (
                    "TimeoutError" if timed_out else sanitizer.name(error_type or type(error).__name__)
                )
                data.attributes[names.ERROR_TYPE] = end.error
                end.signal = signal_of(error) if outcome == "error" else None
            elif outcome is not None:
                data.attributes[names.CALL_OUTCOME], end.is_paused = outcome, outcome == "paused"
        self._end(end)

    def _end(self, end: ToolEnd) -> None:
        data = self.span.data
        for nested in self.nested.still_open():
            nested.end("returned")
        self.ended = True
        if self.admitted and names.CALL_OUTCOME not in data.attributes:
            for guard in self.guards:
                guard._ledger.settle(self.name, failed=(end.error or self.action.error) is not None)
        end.at = max(time.time_ns(), data.start)
        end.seconds, end.permissions = (end.at - data.start) / 1e9, self.permissions
        end.bad_arguments = end.bad_arguments or self.argument_error
        # Not through the outbox, where it could wait behind other spans.
        with contained("recording a tool's end"):
            self._record_end(data, end)
        with self.run.changing() as state:
            state.on_tool_end(self.turn, self.action, end)
            if end.signal is not None and self.turn is not None and not self.turn.closed:
                # Only the turn's end shows whether the exception was a failure.
                self.run.writer.spans_of(self.turn).undecided.append(partial(self._write, end.at))
            else:
                self.run.write_later(partial(self._write, end.at))
        if self.turn is None and self._is_outermost:
            self._keep_as_opening()

    def _keep_as_opening(self) -> None:
        call = OpeningCall(self.action, self.span.data, self.permissions, self.principal.owner)
        if self.run.kind is RunKind.TOOL_ONLY:
            outside_runs.set(with_call(outside_runs.get(), call))
        elif not self.run.state.turn_count:
            self.run.opening_calls = with_call(self.run.opening_calls, call)

    def _describe(self, data: SpanData) -> None:
        writer = self.run.writer
        if self.spec.version is not None:
            data.attributes[names.TOOL_VERSION] = writer.sanitizer.name(self.spec.version)
        if self.action.call_id and writer.capture.is_watched:
            data.attributes[names.TOOL_CALL_ID] = writer.sanitizer.identifier(self.action.call_id)
        if "action" in writer.capture.kinds and names.TOOL_ARGUMENTS not in data.content:
            data.content[names.TOOL_ARGUMENTS] = writer.sanitizer.rendered(self.arguments)

    def _record_end(self, data: SpanData, end: ToolEnd) -> None:
        writer = self.run.writer
        self.permissions.write(data.attributes, writer.sanitizer.name)
        self._describe(data)
        if end.observation is not None and "observation" in writer.capture.kinds:
            data.content[names.TOOL_RESULT] = writer.sanitizer.text(end.observation)
        publish_action(writer, self.turn, data, end.at, self.permissions)

    def _write(self, end: int) -> None:
        if self.action.signal is not None and self.action.error is None:
            unmark_raised(self.span.data)
        end_tool_span(self.run.writer, self.turn, self.action, self.span, end, self.permissions.verdict)
