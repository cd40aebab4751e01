"""Entries and evaluations to journal records, and back."""

from collections.abc import Callable
from typing import Any

from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.texts import LONG, Packer, unpack
from turnspan._model import names
from turnspan._model.entries import Entry, Event, SpanData
from turnspan._model.evidence import PROMPT
from turnspan._model.recorded import Evaluation, Process

ENTRY_TYPES = ("start", "action", "turn", "end")


def encode_entry(entry: Entry, packer: Packer) -> Record:
    if entry.kind == "action":
        packer.begin_aside(entry.run_id)
        return {"run": entry.run_id, "turn": entry.turn, "spans": [_encode_span(entry.spans[0], packer)]}
    packer.begin_entry(entry.run_id, is_last=entry.kind == "end")
    return {"run": entry.run_id, "spans": [_encode_span(span, packer) for span in entry.spans]}


def _encode_span(span: SpanData, packer: Packer) -> Record:
    encoded: Record = {
        "role": span.role,
        "name": span.name,
        "trace_id": f"{span.trace_id:032x}",
        "span_id": f"{span.span_id:016x}",
        "parent_id": None if span.parent_id is None else f"{span.parent_id:016x}",
        "start": span.start,
        "end": span.end,
        "attributes": span.attributes,
    }
    if span.error is not None:
        encoded["error"] = span.error
    if span.content:
        encoded["content"] = {
            name: _encode_content(span, name, value, packer) for name, value in span.content.items()
        }
    if span.evidence:
        encoded["evidence"] = _encode_evidence(span.evidence, packer)
    if span.events:
        encoded["events"] = [_encode_event(event) for event in span.events]
    return encoded


def _encode_content(span: SpanData, name: str, value: Any, packer: Packer) -> Any:
    # A turn's texts stay in one piece, so that its link in the run's chain follows from the record alone.
    if span.role == "turn" and isinstance(value, str):
        return packer.whole(value) if len(value) >= LONG or name == names.OBSERVATION else value
    if name == names.TOOL_DEFINITIONS:
        return packer.as_json(value)
    return packer.pack(value)


def _encode_evidence(evidence: dict[str, Any], packer: Packer) -> Any:
    prompt = evidence.get(PROMPT.name)
    if not isinstance(prompt, str):
        return packer.pack(evidence)
    # In one piece however short, so that `react.prompt.hash` finds it.
    rest = {key: value for key, value in evidence.items() if key != PROMPT.name}
    return {PROMPT.name: packer.whole(prompt)} | packer.pack(rest)


def _encode_event(event: Event) -> Record:
    return {"name": event.name, "time": event.time, "attributes": event.attributes}


def encode_evaluation(evaluation: Evaluation) -> Record:
    return {
        "run": evaluation.run_id,
        "turn": evaluation.turn_index,
        "trace_id": f"{evaluation.trace_id:032x}",
        "span_id": f"{evaluation.span_id:016x}",
        "event": _encode_event(evaluation.event),
    }


def decode_entry(record: Record, find: Callable[[str], str | None]) -> Entry:
    spans = [decode_span(span, find) for span in record["spans"]]
    if record["type"] != "action":
        return Entry(record["type"], record["run"], spans)
    return Entry("action", record["run"], [spans[0]], None if record["turn"] is None else int(record["turn"]))


def decode_span(span: Record, find: Callable[[str], str | None]) -> SpanData:
    return SpanData(
        role=span["role"],
        name=span["name"],
        trace_id=int(span["trace_id"], 16),
        span_id=int(span["span_id"], 16),
        parent_id=None if span["parent_id"] is None else int(span["parent_id"], 16),
        start=span["start"],
        end=span["end"],
        error=span.get("error"),
        attributes=span["attributes"],
        content={name: unpack(value, find) for name, value in span.get("content", {}).items()},
        evidence=unpack(span.get("evidence", {}), find),
        events=[_decode_event(event) for event in span.get("events", ())],
    )


def _decode_event(event: Record) -> Event:
    return Event(event["name"], event["time"], event["attributes"])


def decode_evaluation(record: Record) -> Evaluation:
    return Evaluation(
        run_id=record["run"],
        turn_index=record["turn"],
        trace_id=int(record["trace_id"], 16),
        span_id=int(record["span_id"], 16),
        event=_decode_event(record["event"]),
    )


def decode_process(header: Record) -> Process:
    process = header["process"]
    return Process(
        turnspan=process["turnspan"],
        python=process["python"],
        dependencies=process["dependencies"],
        content=frozenset(process["content"]),
        resource=process["resource"],
    )
