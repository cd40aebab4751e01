"""One call of a wrapped tool."""

import time
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from turnspan import _grammar as grammar
from turnspan._checks import permissions
from turnspan._checks.permissions import Permissions
from turnspan._checks.schema import result_problem, schema_problem
from turnspan._errors import Blocked
from turnspan._export.spans import OpenSpan
from turnspan._faults import contained
from turnspan._loop.actions import Step, step_for
from turnspan._loop.failures import (
    TOOL_ERROR,
    exception_evidence,
    looks_failed,
    mark_failed,
    mark_raised,
    outcome_of,
    write_refusal,
)
from turnspan._loop.specs import Grant, ToolSpec, wrapped_tools
from turnspan._loop.tool_spans import end_tool_span, start_tool_span
from turnspan._model import names
from turnspan._model.values import result_snapshot
from turnspan._text.messages import TURN_KINDS
from turnspan._text.sanitizer import readable_json

if TYPE_CHECKING:
    from turnspan._checks.guard import Guard
    from turnspan._loop.run import Run
    from turnspan._loop.turn import Turn


class Execution:
    def __init__(
        self,
        run: "Run",
        turn: "Turn | None",
        outer: "OpenSpan | Context | None",
        spec: ToolSpec,
        name: str,
        arguments: Any,
        grant: Grant | None,
    ) -> None:
        """With `outer`, the tool was called by another tool or outside any turn: it is no action."""
        self.run, self.turn, self.spec, self.name = run, turn, spec, name
        self.arguments = arguments
        # A `context` entered inside the run narrows the calls made in it.
        self._grants = run.grants if grant is None or grant in run.grants else [*run.grants, grant]
        self.value: Any = None
        self.misfit: str | None = None
        self.swallowed: BaseException | None = None  # raised by the tool that a dispatcher chose
        self.ended = False
        self.admitted = False
        self.approved: list[Guard] = []
        self.nested: list[Run] = []
        self.permissions = permissions.UNKNOWN
        with run.lock:
            self.step = self._link(outer is None)
            self.aliases = {name, spec.name, self.step.asked_name or name}
            parent = outer if outer is not None else run.span if turn is None else turn.span
            self.span = start_tool_span(run, self.step, parent, time.time_ns(), inferred=False)
            run.busy += 1
        if spec.dispatcher and run.keeps_evidence:
            self.span.data.evidence["dispatched"] = True
        self.adopt(spec)

    def _link(self, is_action: bool) -> Step:
        turn, name = self.turn, self.name
        step = None
        if turn is not None and is_action and not grammar.is_finish(name):
            step = step_for(turn.steps, name, self.arguments)
            if step is None:
                turn.steps.append(step := Step(name, self.arguments))
            turn.tentative = False
        step = step or Step(name, self.arguments)
        step.execution = self
        if not self.spec.dispatcher:
            step.known = True
        elif turn is not None:
            step.known = turn.knows(name)
        step.name = name
        if step.input != self.arguments and not (step.native and self.arguments == {}):
            single = type(self.arguments) is dict and list(self.arguments.values()) == [step.input]
            # What really ran overrides what was parsed.
            if not single and (step.input is not None or self.arguments):
                self._check_asked(step)
                step.input, step.written = self.arguments, None
        return step

    def _check_asked(self, step: Step) -> None:
        if self.turn is not None and step.asked_name is not None:
            step.bad_arguments = step.bad_arguments or self.turn.argument_problem(step)

    def hands_over_to(self, spec: ToolSpec) -> bool:
        """As a dispatcher does, or an async method that calls its sync twin."""
        return self.spec is not spec and not self.ended and self.name.casefold() == spec.name.casefold()

    def adopt(self, spec: ToolSpec) -> None:
        """Takes on what a tool declares. A dispatcher learns it only when it calls the tool."""
        required = (
            self.spec.requires if spec.requires is None else spec.requires.union(self.spec.requires or ())
        )
        self.spec = spec
        granted = permissions.granted(self._grants) if self._grants else None
        self.permissions = Permissions.of(required, granted)
        self.step.missing = tuple(sorted(self.permissions.missing))
        unneeded = (excess for excess in self.permissions.excess if not wrapped_tools.any_requires(excess))
        self.step.unneeded = tuple(sorted(unneeded))
        if not spec.dispatcher:
            self.step.known = True

    def argument_problem(self) -> str | None:
        if self.misfit is not None or self.turn is None:
            return self.misfit
        if self.step.asked_name is not None:
            return self.step.bad_arguments or self.turn.argument_problem(self.step)
        schema = self.turn.offer and self.turn.offer.schemas.get(self.name)
        return schema_problem(self.arguments, schema) if type(schema) is dict else None

    def record_approval(self, approved: bool, by: object) -> None:
        approval = {names.APPROVAL_DECISION: "approved" if approved else "denied"}
        if by is not None:
            approval[names.APPROVAL_BY] = self.run.sanitizer.identifier(str(by))
        self.span.data.attributes.update(approval)
        if self.turn is not None:
            self.turn.record_approval(approval)

    def finish(self, result: Any, *, pieces: list[Any] | None = None, exact: bool = True) -> None:
        """`pieces` are the items of a tool that is a generator."""
        if self.ended:
            return
        run, step, spec = self.run, self.step, self.spec
        with contained("reading a tool's result"):
            snapshot = result_snapshot(result)
            self.value = value = snapshot.value
            if type(value) is str:
                step.observation = value
            else:
                step.observation = run.sanitizer.rendered(value) if run.is_watched else readable_json(value)
            if run.keeps_evidence:
                self.span.data.evidence["result"] = {
                    "type": type(result).__name__,
                    "is_text": type(value) is str,
                    "exact": exact and snapshot.exact,
                    **({} if pieces is None else {"pieces": run.sanitizer.value(pieces)}),
                }
            failed = looks_failed(value)
            if spec.failed is not None:
                with contained("a tool's `failed` callable"):
                    failed = bool(spec.failed(result))
            if failed or self.swallowed is not None:
                step.error = TOOL_ERROR if self.swallowed is None else type(self.swallowed).__name__
                said = step.observation if "observation" in run.kinds else None
                mark_failed(self.span.data, step.error, said, run.sanitizer)
            elif spec.returns is not None:
                step.bad_result = result_problem(result, value, spec.returns)
        self._end()

    def fail(self, error: BaseException) -> None:
        if self.ended:
            return
        run, step, data = self.run, self.step, self.span.data
        with contained("reading a tool's exception"):
            outcome = outcome_of(error, run.settings.control_flow)
            if run.keeps_evidence:
                data.evidence["exception"] = exception_evidence(run, error)
            if outcome in ("error", "blocked"):
                timed_out = isinstance(error, Blocked) and error.rule == "tool_timeout"
                mark_raised(data, error, time.time_ns(), run.sanitizer, with_text=run.kinds >= TURN_KINDS)
                data.attributes[names.ERROR_TYPE] = step.error = (
                    "TimeoutError" if timed_out else run.sanitizer.name(type(error).__name__)
                )
            elif outcome == "cancelled":
                data.attributes[names.CALL_OUTCOME] = outcome
        self._end()

    def refuse(self, refusal: Blocked, returned: str | None) -> None:
        run = self.run
        if refusal.rule == "validate_arguments":
            self.step.bad_arguments = self.argument_problem()
        write_refusal(run, self.span.data, refusal)
        if self.turn is not None:
            self.turn.refusal = self.turn.refusal or refusal
        self.step.observation = self.value = returned
        self.fail(refusal)

    def _end(self) -> None:
        run, step, data = self.run, self.step, self.span.data
        for nested in self.nested:
            nested.end("returned")
        with run.lock:
            if self.ended:
                return
            self.ended = True
            run.busy -= 1
            run.active_at = time.monotonic()
            if self.admitted and data.attributes.get(names.CALL_OUTCOME) is None:
                for guard, _ in run.guards:
                    guard._ledger.settle(self.name, failed=step.error is not None)
            with contained("writing a span"):
                step.bad_arguments = step.bad_arguments or self.misfit
                self.permissions.write(data.attributes, run.sanitizer.name)
                if self.spec.version is not None:
                    data.attributes[names.TOOL_VERSION] = run.sanitizer.name(self.spec.version)
                if "action" in run.kinds:
                    data.content[names.TOOL_ARGUMENTS] = run.sanitizer.rendered(self.arguments)
            end_tool_span(run, step, self.span, time.time_ns(), self.permissions.verdict)
            if self.turn is not None:
                self.turn.permissions = self.turn.permissions.joined(self.permissions)
            run.keep(data, self.turn)
