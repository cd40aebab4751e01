"""Writing a tool call, wrapped or read from the conversation: its `execute_tool` span and its metrics."""

from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._checks.specs import ToolSpec, wrapped_tools
from turnspan._deliver.metrics import OTHER
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, mcp, names
from turnspan._model.actions import PROVIDER_TOOL_TYPE
from turnspan._model.entries import LATE, Attributes, SpanData
from turnspan._record import status
from turnspan._record.records import ToolEnded, ToolStarted
from turnspan._record.writer import RunWriter
from turnspan._text.messages import TURN_KINDS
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
    return writer.tracer.start("tool", title, parent, attributes, start)


def start_wrapped_tool(
    writer: RunWriter, action: Action, spec: ToolSpec, parent: OpenSpan | Context, start: int
) -> OpenSpan:
    """Start the span of a wrapped tool's call."""
    span = start_tool_span(writer, action, parent, start, inferred=False)
    if spec.dispatcher and writer.capture.keeps_evidence:
        (mcp.IS_CALL if spec.on_mcp_server else evidence.DISPATCHED).write(span.data, True)
    return span


def journal_start(writer: RunWriter, call: ToolStarted) -> None:
    """Tell the journal that a wrapped tool is about to run."""
    _write_call(writer, call)
    _publish(writer, call, 0)


def journal_end(writer: RunWriter, ended: ToolEnded) -> None:
    """Fill in a wrapped tool's span, and tell the journal how the call ended."""
    call, end, data = ended.call, ended.end, ended.call.span.data
    capture, sanitizer = writer.capture, writer.sanitizer
    observation = end.observation if "observation" in capture.kinds else None
    _write_call(writer, call)
    _write_unsettled(writer, data.attributes, call)
    if ended.refusal is not None:
        status.write_refusal(writer, data, ended.refusal)
    if ended.outcome is not None:
        data.attributes[names.CALL_OUTCOME] = ended.outcome
    with contained("reading a tool's result" if ended.error is None else "reading a tool's exception"):
        if end.error is not None and ended.error is not None:
            status.mark_raised(data, ended.error, end.at, sanitizer, with_text=capture.kinds >= TURN_KINDS)
            data.attributes[names.ERROR_TYPE] = sanitizer.name(end.error)
        elif end.error is not None:
            status.mark_failed(data, end.error, observation, sanitizer)
        if capture.keeps_evidence:
            _write_evidence(writer, data, ended)
    if observation is not None:
        data.content[names.TOOL_RESULT] = sanitizer.text(observation)
    if writer.journals(tool_writes=call.writes):
        _publish(writer, call, end.at)


def write_wrapped_tool(writer: RunWriter, ended: ToolEnded) -> None:
    """End a wrapped tool's span, unless only its turn's end can show its result, or whether it failed."""
    turn, is_open = ended.call.turn, ended.end.signal is not None or ended.call.action.is_untold
    if ended.outcome == LATE:  # the metrics have counted the call already
        writer.tracer.end(ended.call.span, ended.end.at)
    elif is_open and turn is not None and writer.spans_of(turn).finished is not None:
        writer.spans_of(turn).undecided.append(ended)
    else:
        end_wrapped_tool(writer, ended)


def end_wrapped_tool(writer: RunWriter, ended: ToolEnded) -> None:
    """End a wrapped tool's span. An exception that only ended the loop is not recorded as a failure."""
    call = ended.call
    if call.action.signal is not None and call.action.error is None:
        status.unmark_raised(call.span.data)
    _end_span(writer, call.turn, call.action, call.span, ended.end.at, call.permissions.verdict)


def _write_call(writer: RunWriter, call: ToolStarted) -> None:
    data, sanitizer = call.span.data, writer.sanitizer
    if call.writes:
        data.attributes[names.TOOL_WRITES] = True
    if call.approval is not None:
        status.write_approval(data, call.approval, sanitizer)
    if call.version is not None:
        data.attributes[names.TOOL_VERSION] = sanitizer.name(call.version)
    if call.action.call_id and writer.capture.is_watched:
        data.attributes[names.TOOL_CALL_ID] = sanitizer.identifier(call.action.call_id)
    if "action" in writer.capture.kinds and names.TOOL_ARGUMENTS not in data.content:
        data.content[names.TOOL_ARGUMENTS] = sanitizer.rendered(call.arguments)


def _write_unsettled(writer: RunWriter, attributes: Attributes, call: ToolStarted) -> None:
    """Record what may still change while the tool runs. The span itself gets it only at the end."""
    call.permissions.write(attributes, writer.sanitizer.name)
    for key, value in call.details.items():
        attributes[key] = writer.sanitizer.identifier(value) if isinstance(value, str) else value


def _write_evidence(writer: RunWriter, data: SpanData, ended: ToolEnded) -> None:
    """Record what a replay needs to return or raise the same thing."""
    result, error, sanitizer = ended.result, ended.error, writer.sanitizer
    if ended.deferred is not None:
        evidence.DEFERRED.write(data, ended.deferred)
    if result.mcp_result is not None:
        mcp.RESULT.write(data, sanitizer.value(result.mcp_result))
    if result.type is not None or result.pieces is not None:
        form = evidence.ResultForm(exact=result.is_exact)
        if result.type is not None:
            form["type"], form["is_text"] = result.type, type(ended.end.result) is str
        if result.pieces is not None:
            form["pieces"] = sanitizer.pieces(result.pieces)
        evidence.RESULT.write(data, form)
    if error is not None and ended.outcome != LATE:
        evidence.EXCEPTION.write(data, status.exception_evidence(error, sanitizer))
        if (sent := mcp.error_data(error)) is not None:
            mcp.ERROR.write(data, sanitizer.value(mcp.stored(sent)))


def input_text(writer: RunWriter, action: Action) -> str:
    """An action's input as the model wrote it, unless its escapes would hide the text from a search."""
    if action.written is not None and "\\u" not in action.written:
        return writer.sanitizer.text(action.written)
    return writer.sanitizer.rendered(action.input)


def _end_span(
    writer: RunWriter, turn: Turn | None, action: Action, span: OpenSpan, end: int, verdict: str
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
    writer.keep(writer.tracer.end(span, end), turn)
    writer.tool_time.add(data.start, data.end)
    if (metrics := writer.metrics) is not None:
        name = OTHER if action.known is False else sanitizer.name(action.label(writer.settings.content))
        tool = (writer.agent_label, (names.TOOL_NAME, name))
        labels = (*tool, (names.ERROR_TYPE, action.error and sanitizer.name(action.error)))
        if action.ran:  # an unwrapped tool's span only says when it may have run
            metrics.record(names.METRIC_TOOL_DURATION, labels, (data.end - data.start) / 1e9, span)
        metrics.count(names.METRIC_VERDICTS, (*tool, (names.PERMISSIONS_VERDICT, verdict)))
        if action.error is not None:
            metrics.count(names.METRIC_TOOL_ERRORS, labels)


def _publish(writer: RunWriter, call: ToolStarted, end: int) -> None:
    """Hand the journal a copy of a wrapped tool's span, ahead of its turn. `end` is 0 as the call begins."""
    span, turn = call.span.data, call.turn
    attributes = dict(span.attributes)
    if writer.identity.kind is RunKind.TOOL_ONLY:  # no run's span says whose call it is
        attributes[names.AGENT_NAME] = writer.sanitizer.name(writer.identity.agent_name)
        if writer.user_id is not None:
            attributes[names.USER_ID] = writer.user_id
    _write_unsettled(writer, attributes, call)
    attributes[names.PERMISSIONS_VERDICT] = call.permissions.verdict
    ids = (span.trace_id, span.span_id, span.parent_id)
    copy = SpanData("tool", span.name, *ids, span.start, end, span.error, attributes, dict(span.content))
    copy.events = list(span.events)
    writer.tracer.publish("action", [copy], None if turn is None else turn.facts.index)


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
        status.mark_failed(span.data, action.error, said, writer.sanitizer)
    action.permissions.write(span.data.attributes, writer.sanitizer.name)
    if action.writes:
        span.data.attributes[names.TOOL_WRITES] = True
    _end_span(writer, turn, action, span, action.inferred_end, action.permissions.verdict)


def write_provider_call(writer: RunWriter, turn: Turn | None, call: Action) -> None:
    """Write the span of a tool that the provider ran. Its time is unknown, so it takes none."""
    span = start_tool_span(writer, call, writer.turn_span(turn), call.inferred_end, inferred=True)
    span.data.attributes[names.TOOL_TYPE] = PROVIDER_TOOL_TYPE
    is_shown = "observation" in writer.capture.kinds and call.observation is not None
    said = writer.as_text(call.result) if is_shown else None
    if said is not None:
        span.data.content[names.TOOL_RESULT] = said
    if call.error is not None:
        status.mark_failed(span.data, call.error, said, writer.sanitizer)
    _end_span(writer, turn, call, span, call.inferred_end, call.permissions.verdict)


def write_unused_wrappers(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    """Record on a turn's span whether the loop had wrappers for the actions that went through none."""
    if writer.capture.keeps_evidence and (bare := [action.name for action in turn.actions if not action.ran]):
        clean = writer.sanitizer.name
        origins = {clean(name): sorted({clean(s.origin) for s in wrapped_tools.named(name)}) for name in bare}
        evidence.WRAPPED_BY.write(data, origins)
