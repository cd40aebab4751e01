"""`execute_tool` spans, for wrapped tools and for those read from the conversation."""

from opentelemetry.context import Context

from turnspan._checks.permissions import Permissions
from turnspan._checks.specs import wrapped_tools
from turnspan._deliver.metrics import OTHER
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, names
from turnspan._model.entries import Attributes, SpanData
from turnspan._record.status import mark_failed
from turnspan._record.writer import RunWriter
from turnspan._turns.actions import Action
from turnspan._turns.states import RunKind
from turnspan._turns.turn import Turn


def start_tool_span(
    writer: RunWriter, action: Action, parent: OpenSpan | Context, start: int, *, inferred: bool
) -> OpenSpan:
    """Start an action's span. A name that the model invented stays out of the span's own name."""
    name = writer.sanitizer.name(action.label(writer.settings.content))
    attributes: Attributes = {
        names.OPERATION: "execute_tool",
        names.TOOL_NAME: name,
        names.INFERRED: inferred,
    }
    title = "execute_tool" if action.known is False else f"execute_tool {name}"
    return writer.recorder.start("tool", title, parent, attributes, start)


def input_text(writer: RunWriter, action: Action) -> str:
    """An action's input as the model wrote it, unless its escapes would hide the text from a search."""
    if action.written is not None and "\\u" not in action.written:
        return writer.sanitizer.text(action.written)
    return writer.sanitizer.rendered(action.input)


def end_tool_span(
    writer: RunWriter, turn: Turn | None, action: Action, span: OpenSpan, end: int, verdict: str = "unknown"
) -> None:
    """Record an action's result, end its span, and count it in the metrics."""
    data, capture, sanitizer = span.data, writer.capture, writer.sanitizer
    if action.call_id and capture.is_watched:
        data.attributes[names.TOOL_CALL_ID] = sanitizer.identifier(action.call_id)
    data.attributes[names.PERMISSIONS_VERDICT] = verdict
    if action.input is not None and not action.ran and "action" in capture.kinds:
        data.content[names.TOOL_ARGUMENTS] = input_text(writer, action)
    is_due = "observation" in capture.kinds and names.TOOL_RESULT not in data.content
    if action.observation is not None and is_due:
        data.content[names.TOOL_RESULT] = sanitizer.text(action.observation)
    writer.keep(writer.recorder.end(span, end), turn)
    if (metrics := writer.metrics) is not None:
        name = OTHER if action.known is False else sanitizer.name(action.label(writer.settings.content))
        tool = (writer.agent_label, (names.TOOL_NAME, name))
        labels = (*tool, (names.ERROR_TYPE, action.error and sanitizer.name(action.error)))
        metrics.record(names.METRIC_TOOL_DURATION, labels, (data.end - data.start) / 1e9, span)
        metrics.count(names.METRIC_VERDICTS, (*tool, (names.PERMISSIONS_VERDICT, verdict)))
        if action.error is not None:
            metrics.count(names.METRIC_TOOL_ERRORS, labels)


def publish_action(
    writer: RunWriter, turn: Turn | None, span: SpanData, end: int, permissions: Permissions
) -> None:
    """Hand the journal a copy of a wrapped tool's span, ahead of its turn. `end` is 0 as the call begins."""
    if not writer.journals(span):
        return
    attributes = dict(span.attributes)
    if writer.identity.kind is RunKind.TOOL_ONLY:  # no run's span says whose call it is
        attributes[names.AGENT_NAME] = writer.sanitizer.name(writer.identity.agent_name)
        if writer.user_id is not None:
            attributes[names.USER_ID] = writer.user_id
    permissions.write(attributes, writer.sanitizer.name)
    attributes[names.PERMISSIONS_VERDICT] = permissions.verdict
    ids = (span.trace_id, span.span_id, span.parent_id)
    copy = SpanData("tool", span.name, *ids, span.start, end, span.error, attributes, dict(span.content))
    copy.events = list(span.events)
    writer.recorder.publish("action", [copy], None if turn is None else turn.facts.index)


def inferred_span(writer: RunWriter, turn: Turn, action: Action) -> OpenSpan:
    """The span of an unwrapped tool. Whoever asks first starts it."""
    spans = writer.spans_of(turn)
    span = spans.inferred.get(action)
    if span is None:
        start = action.inferred_start or turn.replied_at
        span = spans.inferred.setdefault(
            action, start_tool_span(writer, action, spans.span, start, inferred=True)
        )
    return span


def write_inferred_tool(writer: RunWriter, turn: Turn, action: Action) -> None:
    """Write the whole span of an unwrapped tool, whose turn has closed."""
    span = inferred_span(writer, turn, action)
    if action.error is not None:
        said = action.observation if "observation" in writer.capture.kinds else None
        mark_failed(span.data, action.error, said, writer.sanitizer)
    action.permissions.write(span.data.attributes, writer.sanitizer.name)
    if action.writes:
        span.data.attributes[names.TOOL_WRITES] = True
    end_tool_span(writer, turn, action, span, action.inferred_end, action.permissions.verdict)


def write_unused_wrappers(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    """Record on a turn's span whether the loop had wrappers for the actions that went through none."""
    if writer.capture.keeps_evidence and (bare := [action.name for action in turn.actions if not action.ran]):
        clean = writer.sanitizer.name
        origins = {clean(name): sorted({clean(s.origin) for s in wrapped_tools.named(name)}) for name in bare}
        evidence.WRAPPED_BY.write(data, origins)
