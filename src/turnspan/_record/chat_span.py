"""The `chat` span of one model call."""

from typing import Any, NamedTuple, cast

from turnspan._base.faults import contained
from turnspan._deliver.spans import OpenSpan
from turnspan._model import evidence, names
from turnspan._model.entries import Attributes
from turnspan._model.records import BILLED_ONLY, Reply, Request, frozen, text_part
from turnspan._model.values import Snapshot
from turnspan._record.status import exception_evidence, mark_failed, mark_raised
from turnspan._record.usage import call_labels, count_usage
from turnspan._record.writer import RunWriter
from turnspan._text.messages import TURN_KINDS, sanitized, without_kinds
from turnspan._text.sanitizer import Sanitizer
from turnspan._turns.history import Delta
from turnspan._turns.inputs import CallEnd
from turnspan._turns.outputs import Placement
from turnspan._turns.prompts import Prompt, ToolDefinitions
from turnspan._turns.states import CallRole


class ChatResult(NamedTuple):
    """All that a chat span is told when its call ends."""

    end: CallEnd
    reply: Reply | None
    error: BaseException | None
    first_chunk_at: int | None
    prompt: Prompt | None  # the run's, at that moment
    is_answer: bool  # the reply was taken for its turn's answer


class ChatSpan:
    """Starts a model call's span with its request, and ends it with its reply."""

    def __init__(
        self, writer: RunWriter, placement: Placement, parent: OpenSpan, request: Request, start: int
    ) -> None:
        self._writer, self._placement = writer, placement
        attributes: Attributes = {}
        self._identify(request, attributes)
        self.span = writer.recorder.start("chat", self._title(), parent, attributes, start)
        if writer.capture.is_watched:
            with contained("reading a request"):
                self._write_parameters(request)
                self._write_input(request)

    def adopt(self, request: Request) -> None:
        """Describe the call again, by a request that knows more: a client's, inside an `llm` function."""
        writer, data = self._writer, self.span.data
        self._identify(request, data.attributes)
        data.name = self._title()
        if writer.capture.is_watched:
            self._write_parameters(request)
        if writer.capture.keeps_evidence and request.api != evidence.FUNCTION_API:
            # The span's input is what the function was given, which may not be what it sent.
            evidence.SENT.write(data, whole_request(request, writer.sanitizer))

    def _title(self) -> str:
        return self._operation if self.model is None else f"{self._operation} {self.model}"

    def _identify(self, request: Request, attributes: Attributes) -> None:
        sanitizer = self._writer.sanitizer
        self.server = server = request.server
        attributes[names.OPERATION] = self._operation = request.operation
        self.model = sanitizer.name(request.model) if request.model else None
        if self.model is not None:
            attributes[names.REQUEST_MODEL] = self.model
        if server.provider is not None:
            attributes[names.PROVIDER] = server.provider
        if server.address is not None:
            attributes[names.SERVER_ADDRESS] = sanitizer.name(server.address)
        if server.port is not None:
            attributes[names.SERVER_PORT] = server.port

    def _write_parameters(self, request: Request) -> None:
        capture, sanitizer, data = self._writer.capture, self._writer.sanitizer, self.span.data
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

    def _write_input(self, request: Request) -> None:
        """Record the messages, instructions and tools that are new to the run."""
        writer, placement, data = self._writer, self._placement, self.span.data
        capture, is_side = writer.capture, placement.role is CallRole.SIDE
        if placement.delta is None and capture.keeps_evidence:
            evidence.ASIDE.write(data, True)
        if request.is_billed_only:
            return
        delta = placement.delta or Delta("first", request.messages(), 0)
        messages, offset = delta.new, delta.offset
        if writer.settings.full_history and delta.shape != "first" and not request.chained:
            messages, offset = request.messages(), 0
        elif delta.text_offset is not None:
            data.attributes[names.INPUT_TEXT_OFFSET] = delta.text_offset
        data.attributes[names.INPUT_OFFSET] = offset
        if "messages" not in capture.kinds:
            return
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
        is_partial = not capture.kinds >= TURN_KINDS
        if is_partial:
            # A tool's own prompt is made of its arguments and whatever it found.
            mixed = is_rebuilt or is_side or writer.is_nested
            # Nothing says what the messages of an earlier run, sent again here, were answering.
            mixed |= delta.shape == "first" and any(message["role"] == "assistant" for message in messages)
            acted = placement.follows_action
            messages = without_kinds(
                messages, capture.kinds, mixed=mixed, after_action=acted, acted=lambda _: acted
            )
        data.content[names.INPUT_MESSAGES] = sanitized(messages, writer.sanitizer)
        if placement.instructions and not (is_partial and (is_side or not placement.is_first_turn)):
            data.content[names.SYSTEM_INSTRUCTIONS] = [
                text_part(writer.sanitizer.text(placement.instructions))
            ]
        if placement.tools is not None:
            data.content[names.TOOL_DEFINITIONS] = writer.hashed_tools(placement.tools).definitions

    def end(self, result: ChatResult) -> None:
        """Record the reply or the failure, end the span, and count the call in the metrics."""
        writer, spent = self._writer, result.end.spent
        with contained("reading a reply"):
            self._write_ending(result)
            if spent is not None:
                provider, operation = self.server.provider, self._operation
                count_usage(writer, spent, provider, self.model, result.prompt, self.span, operation)
            if result.reply is not None and writer.capture.is_watched:
                self._write_usage(result.reply, result.end)
                self._write_reply(result.reply, result)
        writer.keep(writer.recorder.end(self.span, result.end.at), self._placement.turn)
        self._record_durations(result.first_chunk_at)

    def _write_ending(self, result: ChatResult) -> None:
        capture, sanitizer, data = self._writer.capture, self._writer.sanitizer, self.span.data
        end, error = result.end, result.error
        if result.first_chunk_at is not None:
            data.attributes[names.TIME_TO_FIRST_CHUNK] = (result.first_chunk_at - data.start) / 1e9
        if error is not None and capture.keeps_evidence:
            evidence.ERROR.write(data, exception_evidence(error, sanitizer))
        if end.failure is not None and error is not None:
            mark_raised(data, error, end.at, sanitizer, with_text=capture.shows_all_text)
        elif end.failure is not None:
            mark_failed(data, *end.failure, sanitizer)
        if end.outcome is not None:
            data.attributes[names.CALL_OUTCOME] = end.outcome

    def _write_usage(self, reply: Reply, end: CallEnd) -> None:
        usage, cost = end.spent or (reply.usage, reply.usage.cost)
        numbers = (
            (names.INPUT_TOKENS, usage.input),
            (names.OUTPUT_TOKENS, usage.output),
            (names.CACHE_READ_TOKENS, usage.cache_read),
            (names.CACHE_WRITE_TOKENS, usage.cache_write),
            (names.REASONING_TOKENS, usage.reasoning),
            (names.CALL_COST, cost),
        )
        self.span.data.attributes.update({name: number for name, number in numbers if number is not None})

    def _write_reply(self, reply: Reply, result: ChatResult) -> None:
        capture, sanitizer, data = self._writer.capture, self._writer.sanitizer, self.span.data
        attributes, placement = data.attributes, self._placement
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
                unclear = (
                    result.end.is_partial or is_side or not result.is_answer or placement.cue is not None
                )
                outputs = without_kinds(outputs, capture.kinds, mixed=is_side, acted=lambda _: unclear)
            data.content[names.OUTPUT_MESSAGES] = sanitized(outputs, sanitizer)
        if capture.keeps_evidence and self._operation not in BILLED_ONLY:
            evidence.REPLY.write(data, sanitizer.reply(reply.wire))

    def _record_durations(self, first_chunk_at: int | None) -> None:
        if (metrics := self._writer.metrics) is None:
            return
        data, labels = (
            self.span.data,
            call_labels(self._writer, self.server.provider, self.model, self._operation),
        )
        if first_chunk_at is not None:
            metrics.record(names.METRIC_FIRST_CHUNK, labels, (first_chunk_at - data.start) / 1e9, self.span)
        if data.error is not None:
            labels = (*labels, (names.ERROR_TYPE, str(data.attributes[names.ERROR_TYPE])))
        metrics.record(names.METRIC_CALL_DURATION, labels, (data.end - data.start) / 1e9, self.span)


def whole_request(request: Request, sanitizer: Sanitizer) -> dict[str, Any]:
    """A request's messages, instructions and tools, all of them, sanitized."""
    return {
        "messages": sanitized(request.messages(), sanitizer),
        "instructions": sanitizer.text(request.instructions) if request.instructions else None,
        "tools": sanitizer.schema(ToolDefinitions(request).definitions),
    }
