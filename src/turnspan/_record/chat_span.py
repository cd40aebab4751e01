"""Writing a model call: its `chat` span and its metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._deliver.metrics import OTHER, Labels
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.records import BILLED_ONLY, Message, Reply, Request, frozen, text_part
from turnspan._model.values import Snapshot
from turnspan._profile.sources import unplaced
from turnspan._read.questions import opening_messages
from turnspan._record import retrieval
from turnspan._record.charges import count_shares, shares_of, write_charge
from turnspan._record.context import write_context
from turnspan._record.records import CallEnded, UsageReported
from turnspan._record.status import exception_evidence, mark_failed, mark_raised
from turnspan._record.writer import RunWriter
from turnspan._text.messages import TURN_KINDS, sanitized, without_kinds
from turnspan._text.sanitizer import Sanitizer
from turnspan._turns.history import Delta
from turnspan._turns.inputs import Spent
from turnspan._turns.prompts import Prompt, ToolDefinitions
from turnspan._turns.run_state import Placement
from turnspan._turns.states import CallRole


def start_call(
    writer: RunWriter,
    placement: Placement,
    parent: OpenSpan | Context,
    request: Request,
    start: int,
    schedule: Callable[[Callable[[], None]], None],
) -> OpenSpan:
    """Start a model call's span, and copy its request before the program can change that.

    `schedule` is given the sanitizing of the copy, to do now or at any time before the span ends.
    """
    attributes: Attributes = {}
    span = writer.tracer.start("chat", _identify(writer, attributes, request), parent, attributes, start)

    def write_input(messages: list[Message]) -> None:
        with contained("reading a request"):
            _write_input(writer, span.data, messages, placement)

    if writer.capture.is_watched:
        with contained("reading a request"):
            _write_parameters(writer, span.data, request)
            if (messages := _new_messages(writer, span.data, request, placement)) is not None:
                schedule(partial(write_input, messages))
            # A replay gives a tool's result, so it has no use for what the tool retrieved.
            is_in_loop = isinstance(parent, OpenSpan) and parent.data.role != "tool"
            if request.query is not None and is_in_loop and writer.capture.keeps_evidence:
                retrieval.write_query(span.data, request.query, writer.sanitizer)
    return span


def describe_again(writer: RunWriter, data: SpanData, request: Request) -> None:
    """Describe an `@llm` function's call by the request that a client sent from inside it."""
    data.name = _identify(writer, data.attributes, request)
    if writer.capture.is_watched:
        _write_parameters(writer, data, request)
    if writer.capture.keeps_evidence and request.api != evidence.FUNCTION_API:
        # The span's input is what the function was given, which may not be what it sent.
        evidence.SENT.write(data, whole_request(request, writer.sanitizer))


def write_call(writer: RunWriter, call: CallEnded) -> None:
    """Record the reply or the failure, end the span, and count the call in the metrics."""
    span, data, spent = call.span, call.span.data, call.end.spent
    labels = _labels(writer, data.attributes)
    with contained("reading a reply"):
        _write_ending(writer, call)
        if spent is not None:
            _count_usage(writer, spent, labels, call.prompt, span)
        if call.reply is not None and writer.capture.is_watched:
            _write_usage(data, call.reply, spent)
            _write_reply(writer, call.reply, call)
    with contained("profiling a call"):
        shares = shares_of(writer, call)
        write_charge(writer, call, shares, write_context(writer, call, writer.profiler().ledger.resent))
    writer.keep(writer.tracer.end(span, call.end.at), call.placement.turn)
    writer.model_time.add(data.start, data.end)
    if (metrics := writer.metrics) is not None:
        if call.first_chunk_at is not None:
            metrics.record(names.METRIC_FIRST_CHUNK, labels, (call.first_chunk_at - data.start) / 1e9, span)
        if data.error is not None:
            labels = (*labels, (names.ERROR_TYPE, str(data.attributes[names.ERROR_TYPE])))
        metrics.record(names.METRIC_CALL_DURATION, labels, (data.end - data.start) / 1e9, span)


def write_reported_usage(writer: RunWriter, report: UsageReported) -> None:
    """Count a call that has no span of its own in the metrics."""
    model = {names.REQUEST_MODEL: writer.sanitizer.name(report.model)} if report.model else {}
    labels = _labels(writer, {names.OPERATION: "chat", **model})
    _count_usage(writer, report.spent, labels, report.prompt, writer.turn_span(report.turn))
    count_shares(writer, unplaced(*report.spent))


def _identify(writer: RunWriter, attributes: Attributes, request: Request) -> str:
    """Record the operation, the model and the server. Returns the span's name."""
    server = request.server
    attributes[names.OPERATION] = title = request.operation
    if request.model:
        attributes[names.REQUEST_MODEL] = model = writer.sanitizer.name(request.model)
        title = f"{title} {model}"
    if server.provider is not None:
        attributes[names.PROVIDER] = server.provider
    if server.address is not None:
        attributes[names.SERVER_ADDRESS] = writer.sanitizer.name(server.address)
    if server.port is not None:
        attributes[names.SERVER_PORT] = server.port
    return title


def _write_parameters(writer: RunWriter, data: SpanData, request: Request) -> None:
    capture, sanitizer = writer.capture, writer.sanitizer
    for name, value in request.sampling.items():
        if type(value) is list:
            data.attributes[name] = tuple(map(sanitizer.name, value))
        else:
            data.attributes[name] = sanitizer.identifier(value) if type(value) is str else value
    if capture.has_journal:
        evidence.API.write(data, request.api)
        # Free-form parameters, such as a predicted output, may hold any content.
        kept = {
            name: value
            for name, value in request.parameters.items()
            if capture.keeps_evidence or type(value) in (int, float)
        }
        evidence.PARAMETERS.write(data, sanitizer.parameters(Snapshot(frozen(kept)).value))


def _new_messages(
    writer: RunWriter, data: SpanData, request: Request, placement: Placement
) -> list[Message] | None:
    """The messages to record, or None if none may be. It records where in the request they stand."""
    capture, is_side = writer.capture, placement.role is CallRole.SIDE
    if placement.delta is None and capture.keeps_evidence:
        evidence.ASIDE.write(data, True)
    if request.is_billed_only:
        return None
    delta = placement.delta or Delta("first", request.messages(), 0)
    messages, offset = delta.new, delta.offset
    if writer.settings.full_history and delta.shape != "first" and not request.chained:
        messages, offset = request.messages(), 0
    elif delta.text_offset is not None:
        data.attributes[names.INPUT_TEXT_OFFSET] = delta.text_offset
    data.attributes[names.INPUT_OFFSET] = offset
    if "messages" not in capture.kinds:
        return None
    is_rebuilt = delta.shape in ("grown", "rewritten")
    if capture.has_journal and is_rebuilt:
        evidence.SHAPE.write(data, delta.shape)
    if capture.keeps_evidence:
        carried = {
            "messages": messages is delta.new and delta.carried,
            "instructions": placement.instructions is None and bool(request.instructions),
            "tools": placement.tools is None and bool(request.tools),
        }
        evidence.CARRIED.write(data, cast(evidence.Carried, {k: v for k, v in carried.items() if v}))
    if not capture.kinds >= TURN_KINDS:
        # The prompt that a tool sends may mix its arguments with its results.
        mixed = is_rebuilt or is_side or writer.is_nested
        # Messages from an earlier run cannot be told apart as thoughts, answers and observations.
        mixed |= delta.shape == "first" and any(message["role"] == "assistant" for message in messages)
        acted = placement.follows_action
        messages = without_kinds(
            messages, capture.kinds, mixed=mixed, after_action=acted, acted=lambda _: acted
        )
    return list(messages)


def _write_input(writer: RunWriter, data: SpanData, messages: list[Message], placement: Placement) -> None:
    """Record the messages, instructions and tools that are new to the run."""
    is_partial, is_side = not writer.capture.kinds >= TURN_KINDS, placement.role is CallRole.SIDE
    data.content[names.INPUT_MESSAGES] = shown = sanitized(messages, writer.sanitizer)
    if placement.delta is not None and placement.delta.shape == "first" and (task := opening_messages(shown)):
        writer.keep_task("\n".join(task))  # the journal has it whole in this request
    if placement.instructions and not (is_partial and (is_side or not placement.is_first_turn)):
        data.content[names.SYSTEM_INSTRUCTIONS] = [text_part(writer.sanitizer.text(placement.instructions))]
    if placement.tools is not None:
        data.content[names.TOOL_DEFINITIONS], _, data.fitted_tools = writer.hashed_tools(placement.tools)


def _write_ending(writer: RunWriter, call: CallEnded) -> None:
    capture, sanitizer, data = writer.capture, writer.sanitizer, call.span.data
    end, error = call.end, call.error
    if call.first_chunk_at is not None:
        data.attributes[names.TIME_TO_FIRST_CHUNK] = (call.first_chunk_at - data.start) / 1e9
    if call.deferred is not None and capture.keeps_evidence:
        evidence.DEFERRED.write(data, call.deferred)
    if error is not None and capture.keeps_evidence:
        evidence.ERROR.write(data, exception_evidence(error, sanitizer))
    if end.failure is not None and error is not None:
        mark_raised(data, error, end.at, sanitizer, with_text=capture.shows_all_text)
    elif end.failure is not None:
        mark_failed(data, *end.failure, sanitizer)
    if end.outcome is not None:
        data.attributes[names.CALL_OUTCOME] = end.outcome


def _write_usage(data: SpanData, reply: Reply, spent: Spent | None) -> None:
    usage, cost = spent or (reply.usage, reply.usage.cost)
    numbers = (
        (names.INPUT_TOKENS, usage.input),
        (names.OUTPUT_TOKENS, usage.output),
        (names.CACHE_READ_TOKENS, usage.cache_read),
        (names.CACHE_WRITE_TOKENS, usage.cache_write),
        (names.REASONING_TOKENS, usage.reasoning),
        (names.CALL_COST, cost),
    )
    data.attributes.update({name: number for name, number in numbers if number is not None})


def _write_reply(writer: RunWriter, reply: Reply, call: CallEnded) -> None:
    capture, sanitizer, data = writer.capture, writer.sanitizer, call.span.data
    attributes, placement = data.attributes, call.placement
    if reply.id:
        attributes[names.RESPONSE_ID] = sanitizer.identifier(reply.id)
    if reply.model:
        attributes[names.RESPONSE_MODEL] = sanitizer.name(reply.model)
    if reply.service_tier:
        attributes[names.OPENAI_SERVICE_TIER] = sanitizer.name(reply.service_tier)
    if reply.fingerprint:
        attributes[names.OPENAI_FINGERPRINT] = sanitizer.name(reply.fingerprint)
    if reply.finish_reasons:
        attributes[names.FINISH_REASONS] = tuple(map(sanitizer.name, reply.finish_reasons))
    if "messages" in capture.kinds and reply.outputs:
        outputs = reply.outputs
        if not capture.kinds >= TURN_KINDS:
            is_side = placement.role is CallRole.SIDE
            unclear = call.end.is_partial or is_side or not call.is_answer or placement.cue is not None
            outputs = without_kinds(outputs, capture.kinds, mixed=is_side, acted=lambda _: unclear)
        data.content[names.OUTPUT_MESSAGES] = sanitized(outputs, sanitizer)
    if attributes[names.OPERATION] in BILLED_ONLY:
        retrieval.write_vectors(data, reply, sanitizer)
    elif capture.keeps_evidence:
        evidence.REPLY.write(data, sanitizer.reply(reply.wire))


def _labels(writer: RunWriter, attributes: Attributes) -> Labels:
    """The labels of OpenTelemetry's standard metrics of a model call. The model's comes last."""
    keys = (names.OPERATION, names.PROVIDER, names.REQUEST_MODEL)
    return (writer.agent_label, *cast("Labels", tuple(zip(keys, map(attributes.get, keys), strict=True))))


def _count_usage(
    writer: RunWriter, spent: Spent, standard: Labels, prompt: Prompt | None, span: OpenSpan
) -> None:
    """Add one model call's tokens and cost to the metrics. `span` is where an exemplar leads."""
    if (metrics := writer.metrics) is None:
        return
    (usage, cost), model_label = spent, standard[-1]
    # A prompt that differs in every run would only use up the label's limited values.
    prompt_hash = None if prompt is None else writer.hashed_prompt(prompt).hash if prompt.is_reused else OTHER
    labels: Labels = (writer.agent_label, model_label, (names.PROMPT_HASH, prompt_hash))
    labels += writer.tag_labels
    standard += writer.tag_labels
    for kind, tokens in (("input", usage.input), ("output", usage.output)):
        if tokens is not None:
            metrics.record(names.METRIC_TOKEN_USAGE, (*standard, (names.TOKEN_TYPE, kind)), tokens, span)
            metrics.count(names.METRIC_TOKENS, (*labels, (names.TOKEN_TYPE, kind)), tokens)
    if usage.cache_read:
        metrics.count(names.METRIC_CACHED_TOKENS, labels, usage.cache_read)
    if cost is None:
        metrics.count(names.METRIC_UNPRICED_CALLS, labels[:2])
    else:
        metrics.count(names.METRIC_COST, labels, cost)


def whole_request(request: Request, sanitizer: Sanitizer) -> dict[str, Any]:
    """A request's messages, instructions and tools, all of them, sanitized."""
    return {
        "messages": sanitized(request.messages(), sanitizer),
        "instructions": sanitizer.text(request.instructions) if request.instructions else None,
        "tools": sanitizer.schema(ToolDefinitions(request).definitions),
    }
