"""Working out the charges of a run that has none stored: one from an earlier release, or from a trace."""

from typing import Any

from turnspan._model import evidence, names
from turnspan._model.charges import Charge
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedTurn
from turnspan._model.records import Request, Usage
from turnspan._offline.diff.requests import RequestRebuilder, SentRequest
from turnspan._profile.cache_terms import diagnosis_in
from turnspan._profile.misses import MissFinder, asked_of
from turnspan._profile.pieces import Acted, Piece, RequestReader, Sent, bytes_in
from turnspan._profile.sources import Ledger
from turnspan._read.formats import format_named
from turnspan._read.formats.cost import paid_rates
from turnspan._turns.history import Delta, History

_BYTES_PER_TOKEN = 4
_COUNTS = (
    names.INPUT_TOKENS,
    names.OUTPUT_TOKENS,
    names.CACHE_READ_TOKENS,
    names.CACHE_WRITE_TOKENS,
    names.REASONING_TOKENS,
)


def spent_by(chat: SpanData) -> tuple[Usage, float | None]:
    """Return a call's usage and cost. Its reply, if that was kept, also says what bears on the price."""
    attributes: dict[str, Any] = chat.attributes
    usage = Usage(*map(attributes.get, _COUNTS))
    wire, reply = format_named(evidence.API.read(chat)), evidence.REPLY.read(chat)
    if usage.input and wire is not None and isinstance(reply, dict):
        replied = wire.read_reply(reply).usage
        usage.cache_write_1h, usage.details = replied.cache_write_1h, replied.details
    return usage, attributes.get(names.CALL_COST)


class Accountant:
    """Gives the calls of one run's loop, in order, to the classes that a live run uses."""

    def __init__(self, requests: RequestRebuilder) -> None:
        self._requests = requests
        self._history, self._reader = History(is_weighed=False), RequestReader()
        self._ledger, self._misses = Ledger(), MissFinder()
        self._turn: RecordedTurn | None = None
        self._input = 0

    def charge(self, turn: RecordedTurn, chat: SpanData) -> Charge:
        """Take the loop's next call."""
        attributes: dict[str, Any] = chat.attributes
        usage, cost = spent_by(chat)
        models = (attributes.get(names.RESPONSE_MODEL), attributes.get(names.REQUEST_MODEL))
        tier, provider = attributes.get(names.OPENAI_SERVICE_TIER), attributes.get(names.PROVIDER)
        rates = None if cost is None else paid_rates(usage, cost, models, {}, None, tier, provider)
        whole = self._requests.whole(chat)
        request = _as_request(chat, whole)
        acted = () if self._turn is None or self._turn is turn else _acted_in(self._turn)
        if names.INPUT_MESSAGES in chat.content:
            delta, outputs = self._history.advance(request), chat.content.get(names.OUTPUT_MESSAGES, ())
            sent = self._reader.read(
                delta,
                instructions=len(whole.instructions or ""),
                tools=len(str(whole.tools)) if whole.tools else 0,
                acted=acted,
                reply=outputs[0] if len(outputs) == 1 else None,
                is_chained=request.chained,
            )
        else:
            delta, sent = self._without_text(turn, chat, usage, acted)
        self._turn, self._input = turn, usage.input or self._input
        shares = self._ledger.charge(sent, usage, rates)
        # The hashes show a change in text that was cut or not recorded.
        hashes = turn.span.attributes
        asked = asked_of(request, delta, (whole.tools, hashes.get(names.TOOLS_HASH)), chat.start)
        asked = asked._replace(system=(asked.system, hashes.get(names.PROMPT_HASH)))
        diagnosis = diagnosis_in(evidence.REPLY.read(chat))
        miss = self._misses.add(asked, usage, rates, self._ledger.resent, diagnosis, models[0])
        return Charge(shares, miss)

    def _without_text(
        self, turn: RecordedTurn, chat: SpanData, usage: Usage, acted: Acted
    ) -> tuple[Delta, Sent]:
        """Read a request from its numbers. What opens a history, or is left of one, cannot be placed."""
        builds_on_last = chat.attributes.get(names.INPUT_OFFSET) or names.INPUT_TEXT_OFFSET in chat.attributes
        if self._turn is None or not builds_on_last or 0 < (usage.input or 0) < self._input:
            return Delta("rewritten", [], 0), Sent([[Piece("other", None, 1)]], carried=[])
        # Only the first result's size is recorded, so the others share the rest of the growth.
        first = acted[0][1] if acted else 0
        rest = max(((usage.input or 0) - self._input) * _BYTES_PER_TOKEN - first, 0) // max(len(acted) - 1, 1)
        results = [Piece("observation", tool, size or rest) for tool, size in acted]
        results = results or [Piece("user", None, rest)]
        new = [] if self._turn is turn else [[Piece("assistant", None, 1)], results]
        return Delta("extended", [], 0), Sent(new)


def _as_request(chat: SpanData, whole: SentRequest) -> Request:
    parameters = evidence.PARAMETERS.read(chat) or {}
    conversation = parameters.get("conversation") or parameters.get("conversation_id")
    return Request(
        evidence.API.read(chat) or "",
        str(chat.attributes.get(names.REQUEST_MODEL, "")),
        whole.messages,
        dict,
        instructions=whole.instructions,
        parameters=parameters,
        keeps_tools=True,
        previous_response_id=str(chat.attributes.get(names.PREVIOUS_RESPONSE_ID, "")),
        server_conversation=str(conversation or ""),
    )


def _acted_in(turn: RecordedTurn) -> Acted:
    sizes = [bytes_in(action.result or "") for action in turn.actions]
    if sizes and isinstance(first := turn.span.attributes.get(names.OBSERVATION_BYTES), int):
        sizes[0] = first
    return [(action.name, size) for action, size in zip(turn.actions, sizes, strict=True)]
