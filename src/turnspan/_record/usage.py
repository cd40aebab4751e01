"""Tokens and cost, as attributes and as metrics."""

from turnspan._deliver.metrics import OTHER, Labels
from turnspan._deliver.spans import OpenSpan
from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._record.writer import RunWriter
from turnspan._turns.inputs import Spent
from turnspan._turns.prompts import Prompt
from turnspan._turns.totals import Totals


def write_totals(
    attributes: Attributes, totals: Totals, input_key: str, output_key: str, cost_key: str
) -> None:
    """Add the sums that are known."""
    for key, total in ((input_key, totals.input), (output_key, totals.output), (cost_key, totals.cost)):
        if total is not None:
            attributes[key] = total


def call_labels(writer: RunWriter, provider: str | None, model: str | None, operation: str) -> Labels:
    """The labels of the standard metrics of a model call."""
    return (
        writer.agent_label,
        (names.OPERATION, operation),
        (names.PROVIDER, provider),
        (names.REQUEST_MODEL, model),
    )


def count_usage(
    writer: RunWriter,
    spent: Spent,
    provider: str | None,
    model: str | None,
    prompt: Prompt | None,
    span: OpenSpan,
    operation: str = "chat",
) -> None:
    """Add one model call's tokens and cost to the metrics. `span` is where an exemplar leads."""
    if (metrics := writer.metrics) is None:
        return
    usage, cost = spent
    # A first message is another text in every run, so its hash would only use up the label.
    prompt_hash = None if prompt is None else writer.hashed_prompt(prompt).hash if prompt.is_reused else OTHER
    labels: Labels = (writer.agent_label, (names.REQUEST_MODEL, model), (names.PROMPT_HASH, prompt_hash))
    labels += writer.tag_labels
    standard = call_labels(writer, provider, model, operation) + writer.tag_labels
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
