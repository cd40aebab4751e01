"""`execute_tool` spans, for wrapped tools and for those read from the conversation."""

from typing import TYPE_CHECKING

from opentelemetry.context import Context

from turnspan._export.metrics import OTHER
from turnspan._export.spans import OpenSpan
from turnspan._loop.actions import Step
from turnspan._loop.failures import TOOL_ERROR, looks_failed, mark_failed
from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData

if TYPE_CHECKING:
    from turnspan._loop.run import Run
    from turnspan._loop.turn import Turn


def start_tool_span(
    run: "Run", step: Step, parent: OpenSpan | Context, start: int, *, inferred: bool
) -> OpenSpan:
    name = run.sanitizer.name(step.label(run.settings.content))
    attributes: Attributes = {
        names.OPERATION: "execute_tool",
        names.TOOL_NAME: name,
        names.INFERRED: inferred,
    }
    title = "execute_tool" if step.known is False else f"execute_tool {name}"
    return run.recorder.start("tool", title, parent, attributes, start)


def input_text(run: "Run", step: Step) -> str:
    # As the model wrote it, unless its escapes would hide the text from a search.
    if step.written is not None and "\\u" not in step.written:
        return run.sanitizer.text(step.written)
    return run.sanitizer.rendered(step.input)


def end_tool_span(run: "Run", step: Step, span: OpenSpan, end: int, verdict: str = "unknown") -> SpanData:
    data, kinds = span.data, run.kinds
    if step.call_id and run.is_watched:
        data.attributes[names.TOOL_CALL_ID] = run.sanitizer.identifier(step.call_id)
    data.attributes[names.PERMISSIONS_VERDICT] = verdict
    if step.input is not None and step.execution is None and "action" in kinds:
        data.content[names.TOOL_ARGUMENTS] = input_text(run, step)
    if step.observation is not None and "observation" in kinds:
        data.content[names.TOOL_RESULT] = run.sanitizer.text(step.observation)
    run.recorder.end(span, end)
    step.seconds = (data.end - data.start) / 1e9
    if (metrics := run.metrics) is not None:
        tool = (
            names.TOOL_NAME,
            OTHER if step.known is False else run.sanitizer.name(step.label(run.settings.content)),
        )
        labels = (run.agent_label, tool, (names.ERROR_TYPE, step.error and run.sanitizer.name(step.error)))
        metrics.record(names.METRIC_TOOL_DURATION, labels, step.seconds, span)
        metrics.count(names.METRIC_VERDICTS, (run.agent_label, tool, (names.PERMISSIONS_VERDICT, verdict)))
        if step.error is not None:
            metrics.count(names.METRIC_TOOL_ERRORS, labels)
    return data


def open_inferred(turn: "Turn", step: Step) -> OpenSpan:
    """It runs from the reply that asked for it to the request that answered."""
    if step.early is None:
        step.early = start_tool_span(turn.run, step, turn.span, turn.replied_at, inferred=True)
    return step.early


def end_inferred(turn: "Turn", step: Step, end: int) -> SpanData:
    run, span = turn.run, open_inferred(turn, step)
    if step.error is None and (step.known is False or looks_failed(step.observation)):
        step.error = TOOL_ERROR
    if step.error is not None:
        mark_failed(
            span.data, step.error, step.observation if "observation" in run.kinds else None, run.sanitizer
        )
    return end_tool_span(run, step, span, end)
