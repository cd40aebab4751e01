"""Writing a model call's cost by source: its counter, and the journal's record of it."""

from turnspan._deliver.metrics import OTHER
from turnspan._model import evidence, names
from turnspan._model.charges import Charge, Miss, Share
from turnspan._model.records import Usage
from turnspan._profile.pieces import bytes_in
from turnspan._profile.sources import unplaced
from turnspan._record.records import CallEnded
from turnspan._record.writer import RunWriter
from turnspan._turns.actions import Action


def shares_of(writer: RunWriter, call: CallEnded) -> list[Share]:
    """Give the run's ledger its next call."""
    placement, (usage, cost) = call.placement, call.end.spent or (Usage(), None)
    if placement.delta is None or (cost is not None and call.end.rates is None):
        return unplaced(usage, cost)
    acted = []
    for action in placement.acted:
        acted.append((action.name, bytes_in(action.shown or action.observation or "")))
        if action.name not in writer.tool_labels:
            _name_tool(writer, action)
    outputs = () if call.reply is None else call.reply.outputs
    requests, ledger = writer.profiler()
    sent = requests.read(
        placement.delta,
        instructions=placement.instructions_size,
        tools=placement.tools_size,
        acted=acted,
        reply=outputs[0] if len(outputs) == 1 else None,  # the usage of several choices is not told apart
        is_chained=placement.is_chained,
    )
    return ledger.charge(sent, usage, call.end.rates)


def write_charge(writer: RunWriter, call: CallEnded, shares: list[Share], miss: Miss | None) -> None:
    """Count a call's shares, and store them with its miss."""
    count_shares(writer, shares)
    if writer.capture.has_journal:
        shares = [
            share._replace(tool=_labels(writer, share.tool)[0]) if share.tool else share for share in shares
        ]
        evidence.CHARGE.write(call.span.data, Charge(shares, miss).encoded())


def count_shares(writer: RunWriter, shares: list[Share]) -> None:
    """Add each share's cost to the counter."""
    if (metrics := writer.metrics) is None:
        return
    for source, tool, _, cost, _ in shares:
        if cost:
            tool_label = (names.TOOL_NAME, tool and _labels(writer, tool)[1])
            labels = (writer.agent_label, (names.SOURCE, source), tool_label, *writer.tag_labels)
            metrics.count(names.METRIC_SOURCE_COST, labels, cost)


def _labels(writer: RunWriter, tool: str) -> tuple[str, str]:
    return writer.tool_labels.get(tool) or _name_tool(writer, Action(tool, None))


def _name_tool(writer: RunWriter, action: Action) -> tuple[str, str]:
    name = writer.sanitizer.name(action.label(writer.settings.content))
    labels = writer.tool_labels[action.name] = (name, OTHER if action.known is False else name)
    return labels
