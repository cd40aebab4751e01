"""A run and a tool call can be recorded from times that were measured elsewhere."""

import time

import pytest
from opentelemetry.context import Context

from turnspan._checks.specs import AgentSpec, ToolSpec
from turnspan._runs import active, scope
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.states import RunKind


@pytest.mark.parametrize("error", [None, KeyError("order")], ids=["returns", "raises"])
def test_the_spans_have_the_given_names_times_and_errors(traced, error):
    start, principal = time.time_ns() - 10**10, scope.live().principal
    tracker = active.runtime.runs
    run = tracker.start_run(RunKind.WRAPPED, AgentSpec("support"), principal, None, Context(), start=start)
    call = ToolCall(run, None, None, ToolSpec("lookup"), "lookup", {"order": "7"}, principal, start + 100)
    if error is None:
        call.finish("shipped", at=start + 300)
    else:
        call.fail(error, at=start + 300)
    run.finish("returned", error=error, at=start + 400)

    assert [(s.name, s.start - start, s.end - start, s.failed) for s in traced.spans()] == [
        ("invoke_agent support", 0, 400, error is not None),
        ("execute_tool lookup", 100, 300, error is not None),
    ]
