"""Writing what a model call shows of its turn's context: its growth, its fill and any miss of the cache."""

from turnspan._model import names
from turnspan._model.charges import Miss
from turnspan._model.entries import Attributes
from turnspan._model.records import Usage
from turnspan._profile.cache_terms import diagnosis_in
from turnspan._record.records import CallEnded
from turnspan._record.writer import RunWriter


def write_context(writer: RunWriter, call: CallEnded, resent: int | None) -> Miss | None:
    """Describe a turn by one of its calls, and count any miss. `resent` is for `MissFinder.add`."""
    end, turn = call.end, call.placement.turn
    if call.asked is None or turn is None:
        return None
    usage = Usage() if end.spent is None else end.spent.usage
    diagnosis, model = (diagnosis_in(call.reply.wire), call.reply.model) if call.reply else (None, None)
    miss = writer.misses.add(call.asked, usage, end.rates, resent, diagnosis, model)
    if miss is not None and miss.wasted_usd and writer.metrics is not None:
        labels = (writer.agent_label, (names.CACHE_MISS_CAUSE, miss.cause), *writer.tag_labels)
        writer.metrics.count(names.METRIC_CACHE_WASTED, labels, miss.wasted_usd)
    spans = writer.spans_of(turn)
    if spans.finished is None:  # the call has outlived its turn, whose span is sent
        return miss
    attributes = spans.span.data.attributes
    # Of a call that the server ran in several passes, the last pass has the context.
    if tokens := (usage.details.passes[-1][1] if usage.details and usage.details.passes else usage).input:
        if spans.context_before is None:
            spans.context_before = writer.context_tokens
        writer.context_tokens = tokens
        if spans.context_before:
            attributes[names.CONTEXT_ADDED_TOKENS] = tokens - spans.context_before
        if end.window:
            attributes[names.CONTEXT_FILL] = min(round(tokens / end.window, 6), 1.0)
    if miss is not None:
        spans.miss = _joined(spans.miss, miss)
        _write_miss(attributes, spans.miss)
    return miss


def _joined(first: Miss | None, second: Miss) -> Miss:
    """Two misses in one turn, under the cause of the larger."""
    if first is None:
        return second
    costs = [miss.wasted_usd for miss in (first, second) if miss.wasted_usd is not None]
    cause = first.cause if first.tokens >= second.tokens else second.cause
    return Miss(cause, first.tokens + second.tokens, round(sum(costs), 12) if costs else None)


def _write_miss(attributes: Attributes, miss: Miss) -> None:
    attributes[names.CACHE_MISS_CAUSE], attributes[names.CACHE_MISSED_TOKENS] = miss.cause, miss.tokens
    if miss.wasted_usd is not None:
        attributes[names.CACHE_WASTED] = miss.wasted_usd
