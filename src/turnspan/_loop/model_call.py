"""One model call, and its chat span."""

import time
from typing import TYPE_CHECKING, Any

from turnspan._errors import Blocked
from turnspan._export.metrics import OTHER, Labels
from turnspan._export.spans import OpenSpan
from turnspan._faults import contained, report
from turnspan._formats.cost import call_cost
from turnspan._loop.enforcement import note_unmeasured
from turnspan._loop.failures import exception_evidence, mark_failed, mark_raised, outcome_of
from turnspan._loop.history import Delta
from turnspan._loop.prompts import ToolDefinitions
from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._model.records import Reply, Request, Usage, frozen, text_part
from turnspan._model.values import Snapshot
from turnspan._text.messages import TURN_KINDS, sanitized, without_kinds
from turnspan._text.sanitizer import Sanitizer

if TYPE_CHECKING:
    from turnspan._loop.run import Run
    from turnspan._loop.turn import Turn


class Call:
    def __init__(
        self, run: "Run", turn: "Turn | None", parent: OpenSpan, request: Request, start: int, *, leads: bool
    ) -> None:
        """A call that `leads` gives its turn a reply. Any other was made by a tool."""
        self.run, self.turn, self.leads = run, turn, leads
        self.cue = run.cue if leads else None
        self.ended = False
        self.first_chunk_at: int | None = None
        self.refusal: Blocked | None = None  # for the caller to raise, once the reply is in
        self.stream: Any = None  # its tap, while one is open
        self.usage_by_hand: Usage | None = None
        attributes: Attributes = {names.OPERATION: "chat"}
        self._identify(request, attributes)
        self.span = run.recorder.start("chat", self._title(), parent, attributes, start)
        self._write_parameters(request)
        run.busy += 1
        if turn is not None and leads:
            turn.calls_in_flight += 1

    def _title(self) -> str:
        return "chat" if self.model is None else f"chat {self.model}"

    def _identify(self, request: Request, attributes: Attributes) -> None:
        sanitizer, server = self.run.sanitizer, request.server
        self.server = server
        self.model = sanitizer.name(request.model) if request.model else None
        if self.model is not None:
            attributes[names.REQUEST_MODEL] = self.model
            if self.turn is not None and self.leads:
                self.turn.model = self.model
        if server.provider is not None:
            attributes[names.PROVIDER] = server.provider
        if server.address is not None:
            attributes[names.SERVER_ADDRESS] = sanitizer.name(server.address)
        if server.port is not None:
            attributes[names.SERVER_PORT] = server.port

    def _write_parameters(self, request: Request) -> None:
        run, data = self.run, self.span.data
        if not run.is_watched:
            return
        for name, value in request.sampling.items():
            if type(value) is list:
                data.attributes[name] = tuple(map(run.sanitizer.name, value))
            else:
                data.attributes[name] = run.sanitizer.identifier(value) if type(value) is str else value
        if run.has_journal:
            data.evidence["api"] = request.api
            # Free-form parameters, such as a predicted output, may hold any content.
            kept = {
                k: v for k, v in request.parameters.items() if run.keeps_evidence or type(v) in (int, float)
            }
            data.evidence["parameters"] = run.sanitizer.parameters(Snapshot(frozen(kept)).value)

    def keep_open(self, stream: Any) -> None:
        """The reply is still to be read. The run may end `stream` if the program leaves it."""
        with self.run.lock:
            self.stream = stream
            self.run.streams.append(self)

    def adopt(self, request: Request) -> None:
        """A function wrapped with `llm` turned out to call a client, which knows more."""
        self._identify(request, self.span.data.attributes)
        self.span.data.name = self._title()
        self._write_parameters(request)
        if self.run.keeps_evidence and request.api != "function":
            # The span's input is what the function was given, which may not be what it sent.
            self.span.data.evidence["sent"] = whole_request(request, self.run.sanitizer)

    def write_input(
        self,
        request: Request,
        delta: Delta,
        instructions: str | None,
        offer: ToolDefinitions | None,
        *,
        acted: bool,
    ) -> None:
        """`instructions` and `offer` are given only when they are new to the run."""
        run, data = self.run, self.span.data
        if not run.is_watched:
            return
        messages, offset = delta.new, delta.offset
        if run.settings.full_history and delta.shape != "first" and not request.chained:
            messages, offset = request.messages(), 0
        elif delta.text_offset is not None:
            data.attributes[names.INPUT_TEXT_OFFSET] = delta.text_offset
        data.attributes[names.INPUT_OFFSET] = offset
        if "messages" not in run.kinds:
            return
        if run.has_journal and delta.shape in ("grown", "rewritten"):
            data.evidence["shape"] = delta.shape
        if run.keeps_evidence:
            carried = {
                "messages": messages is delta.new and delta.carried,
                "instructions": instructions is None and bool(request.instructions),
                "tools": offer is None and bool(request.tools),
            }
            data.evidence["carried"] = {name: value for name, value in carried.items() if value}
        partly = not run.kinds >= TURN_KINDS
        if partly:
            # A tool's own prompt is made of its arguments and whatever it found.
            mixed = delta.shape in ("grown", "rewritten") or not self.leads or run.parent is not None
            # Nothing says what the messages of an earlier run, sent again here, were answering.
            mixed |= delta.shape == "first" and any(message["role"] == "assistant" for message in messages)
            messages = without_kinds(
                messages, run.kinds, mixed=mixed, after_action=acted, acted=lambda _: acted
            )
        data.content[names.INPUT_MESSAGES] = sanitized(messages, run.sanitizer)
        if instructions and not (partly and (run.turns > 1 or not self.leads)):
            data.content[names.SYSTEM_INSTRUCTIONS] = [text_part(run.sanitizer.text(instructions))]
        if offer is not None:
            data.content[names.TOOL_DEFINITIONS] = offer.definitions

    def finish(
        self, reply: Reply | None, error: BaseException | None = None, *, partial: bool = False
    ) -> None:
        """`partial` is for a stream that the program left before its end."""
        run, turn = self.run, self.turn
        with run.lock:
            if self.ended:
                return
            self.ended, self.stream = True, None
            now = time.time_ns()
            run.busy -= 1
            run.active_at = time.monotonic()
            failed = error is not None or reply is None or reply.error is not None
            try:
                if turn is not None and self.leads and not turn.closed:
                    turn.calls_in_flight -= 1
                    if reply is not None and not failed:
                        turn.take_reply(reply.message, self.cue, now, partial=partial)
                self._write_ending(reply, error, partial, now)
                if reply is not None:
                    self._write_reply(reply, partial)
            except Exception as internal:
                report("reading a reply", internal)
            run.keep(run.recorder.end(self.span, now), turn)
            self._record_durations()
            with contained("ending a model call"):
                run.after_call(self, None if failed else reply)

    def _write_ending(
        self, reply: Reply | None, error: BaseException | None, partial: bool, now: int
    ) -> None:
        run, data, turn = self.run, self.span.data, self.turn
        if self.first_chunk_at is not None:
            data.attributes[names.TIME_TO_FIRST_CHUNK] = (self.first_chunk_at - data.start) / 1e9
        outcome = "cancelled" if partial else None
        if error is not None:
            outcome = outcome_of(error, run.settings.control_flow) or "cancelled"
            if run.keeps_evidence:
                data.evidence["error"] = exception_evidence(run, error)
            if outcome != "cancelled":
                mark_raised(data, error, now, run.sanitizer, with_text=run.shows_all_text)
        elif reply is not None and reply.error is not None:
            outcome = "error"
            mark_failed(data, reply.error[0], reply.error[1] if run.shows_all_text else None, run.sanitizer)
        if outcome is None:
            return
        data.attributes[names.CALL_OUTCOME] = outcome
        if turn is not None and self.leads and not turn.replied:
            turn.facts.outcome, turn.replied_at = outcome, now
            if data.error is not None:
                turn.failure = (str(data.attributes[names.ERROR_TYPE]), data.error)

    def _write_reply(self, reply: Reply, partial: bool) -> None:
        run, data = self.run, self.span.data
        attributes, sanitizer, usage = data.attributes, run.sanitizer, self.usage_by_hand or reply.usage
        cost = None
        with contained("the price lookup"):
            models = (reply.model, self.model)
            cost = call_cost(usage, models, run.settings.prices, self.server.url, reply.service_tier)
        if data.error is None or usage.input is not None:
            count_usage(run, self.turn, usage, cost, self.model, self._labels(), self.span)
        if not run.is_watched:
            return
        numbers = (
            (names.INPUT_TOKENS, usage.input),
            (names.OUTPUT_TOKENS, usage.output),
            (names.CACHE_READ_TOKENS, usage.cache_read),
            (names.CACHE_WRITE_TOKENS, usage.cache_write),
            (names.REASONING_TOKENS, usage.reasoning),
            (names.CALL_COST, cost),
        )
        for name, number in numbers:
            if number is not None:
                attributes[name] = number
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
        if "messages" in run.kinds and reply.outputs:
            outputs = reply.outputs
            if not run.kinds >= TURN_KINDS:
                turn = self.turn if self.leads else None
                unclear = partial or turn is None or not turn.concluded or self.cue is not None
                outputs = without_kinds(outputs, run.kinds, mixed=turn is None, acted=lambda _: unclear)
            data.content[names.OUTPUT_MESSAGES] = sanitized(outputs, sanitizer)
        if run.keeps_evidence:
            data.evidence["reply"] = sanitizer.value(reply.wire)

    def _labels(self) -> Labels:
        return (
            self.run.agent_label,
            (names.OPERATION, "chat"),
            (names.PROVIDER, self.server.provider),
            (names.REQUEST_MODEL, self.model),
        )

    def _record_durations(self) -> None:
        if (metrics := self.run.metrics) is None:
            return
        data, labels = self.span.data, self._labels()
        if self.first_chunk_at is not None:
            metrics.record(
                names.METRIC_FIRST_CHUNK, labels, (self.first_chunk_at - data.start) / 1e9, self.span
            )
        if data.error is not None:
            labels = (*labels, (names.ERROR_TYPE, str(data.attributes[names.ERROR_TYPE])))
        metrics.record(names.METRIC_CALL_DURATION, labels, (data.end - data.start) / 1e9, self.span)


def whole_request(request: Request, sanitizer: Sanitizer) -> dict[str, Any]:
    return {
        "messages": sanitized(request.messages(), sanitizer),
        "instructions": sanitizer.text(request.instructions) if request.instructions else None,
        "tools": ToolDefinitions(request, sanitizer).definitions,
    }


def count_usage(
    run: "Run",
    turn: "Turn | None",
    usage: Usage,
    cost: float | None,
    model: str | None,
    call_labels: Labels,
    span: OpenSpan,
) -> None:
    """Adds one call's tokens and cost to its turn, its run, the guards' budgets and the metrics."""
    totals = run.totals
    totals.add(usage, cost)
    if turn is not None:
        turn.sum.add(usage, cost)
    has_usage = usage.input is not None or usage.output is not None
    totals.calls_without_usage += not has_usage
    totals.calls_without_price += cost is None
    if run.guards:
        for owner in {owner for _, owner in run.guards}:
            owner.totals.spent_tokens += (usage.input or 0) + (usage.output or 0)
            owner.totals.spent_usd += cost or 0.0
        note_unmeasured(run, has_usage=has_usage, has_price=cost is not None)
    if (metrics := run.metrics) is None:
        return
    prompt = run.prompt
    # A first message is another text in every run, so its hash would only use up the label.
    prompt_hash = None if prompt is None else OTHER if prompt.source == "first_message" else prompt.hash
    labels: Labels = (run.agent_label, (names.REQUEST_MODEL, model), (names.PROMPT_HASH, prompt_hash))
    for kind, tokens in (("input", usage.input), ("output", usage.output)):
        if tokens is not None:
            metrics.record(names.METRIC_TOKEN_USAGE, (*call_labels, (names.TOKEN_TYPE, kind)), tokens, span)
            metrics.count(names.METRIC_TOKENS, (*labels, (names.TOKEN_TYPE, kind)), tokens)
    if usage.cache_read:
        metrics.count(names.METRIC_CACHED_TOKENS, labels, usage.cache_read)
    if cost is None:
        metrics.count(names.METRIC_UNPRICED_CALLS, labels[:2])
    else:
        metrics.count(names.METRIC_COST, labels, cost)
