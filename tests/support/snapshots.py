"""Spans, metrics and journal records as text that is the same on every run."""

import hashlib
import itertools
import json
import re
import time

_EPOCH = 1_800_000_000 * 10**9
# Nearly every span has its parent's value for these, so they are written only where it has not.
_INHERITED = ("trace", "gen_ai.agent.name", "gen_ai.conversation.id", "react.run.id")
# JSON text on a span, and arrays in the journal.
_JSON_TEXTS = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.definitions")
_ABSENT = "<absent>"


class Clock:
    """Takes the place of `time.time_ns`, and moves only when a scripted model or tool waits.

    Each reading adds a nanosecond. That keeps spans in order, and is too little to show in a snapshot.
    """

    def __init__(self, monkeypatch):
        self._now, readings = _EPOCH, itertools.count()
        monkeypatch.setattr(time, "time_ns", lambda: self._now + next(readings))

    def wait(self, milliseconds):
        self._now += milliseconds * 10**6


def _milliseconds(nanoseconds):
    return (nanoseconds - _EPOCH) // 10**6


def _resolved(value, texts):
    """A journal value, with each reference replaced by what it stands for."""
    match value:
        case {"$text": digest}:
            return texts[digest]
        case {"$json": digest}:
            return json.loads(texts[digest])
        case {"$join": parts}:
            return "".join(_resolved(parts, texts))
        case dict():
            return {key: _resolved(item, texts) for key, item in value.items()}
        case list():
            return [_resolved(item, texts) for item in value]
    return value


def _fields(*, name, trace, parent, start, end, error, attributes, events):
    """One span as a flat dict, in the same terms whether it came from OTLP or from the journal."""
    fields = {"name": name, "trace": trace, "parent": parent or None, **attributes}
    fields["ms"] = [_milliseconds(start), _milliseconds(end) if end else None]
    if error is not None:
        fields["error"] = error
    for number, (event, details) in enumerate(events, 1):
        fields[f"event {number}"] = event
        fields.update({f"event {number} {key}": value for key, value in details.items()})
    return fields


def _exported_fields(span):
    return _fields(
        name=span.name,
        trace=span.trace_id,
        parent=span.parent_id,
        start=span.start,
        end=span.end,
        error=span.status if span.failed else None,
        attributes=span.attributes,
        events=span.events,
    )


def _stored_fields(span):
    return _fields(
        name=span["name"],
        trace=span["trace_id"],
        parent=span["parent_id"],
        start=span["start"],
        end=span["end"],
        error=span.get("error"),
        attributes=span["attributes"] | span.get("content", {}),
        events=[(event["name"], event["attributes"]) for event in span.get("events", ())],
    )


class Snapshot:
    """Writes each id as the place of its span in the tree: 1.2 is the second child of the first root."""

    def __init__(self, spans):
        self._spans = {span.span_id: span for span in spans}
        self._places = {}
        self._aliases = {}
        self._name_ids([span for span in spans if span.parent is None], "")

    def _name_ids(self, siblings, prefix):
        for number, span in enumerate(siblings, 1):
            self._places[span.span_id] = place = f"{prefix}{number}"
            ids = {"span": span.span_id, "trace": span.trace_id}
            if span.role == "run":
                ids["run"] = span["react.run.id"]
                ids["hash of run"] = hashlib.sha256(ids["run"].encode()).hexdigest()
                if re.fullmatch("[0-9a-f]{32}", span.get("gen_ai.conversation.id", "")):
                    ids["conversation"] = span["gen_ai.conversation.id"]
            elif span.role == "turn":
                ids["hash of turn"] = span["react.chain.hash"]
            for kind, value in ids.items():
                self._aliases.setdefault(value, f"<{kind} {place}>")
            self._name_ids(span.children, f"{place}.")

    def _line(self, key, value):
        if key.endswith("exception.stacktrace"):
            value = re.sub(r'(?s).*File ".+", line \d+, in .*', "<stack frames>", value)
        elif isinstance(value, float):
            value = round(value, 3 if "time_to" in key else 9)
        elif isinstance(value, str) and key in _JSON_TEXTS and value != _ABSENT:
            value = json.loads(value)
        elif isinstance(value, str):
            value = self._aliases.get(value, value)
        return f"    {key} = {json.dumps(value, ensure_ascii=False, sort_keys=True)}"

    def spans(self):
        for span_id, place in self._places.items():
            span = self._spans[span_id]
            fields = _exported_fields(span)
            name, (start, end) = fields.pop("name"), fields.pop("ms")
            yield f"span {place}: {name} ({span.kind}, {start} to {end} ms)"
            above = {"parent": None}
            if span.parent is not None:
                above = {key: _exported_fields(span.parent).get(key, _ABSENT) for key in _INHERITED}
                above["parent"] = span.parent.span_id
            yield from self._differences(above, fields)

    def _differences(self, known, fields):
        for key in sorted(known.keys() | fields.keys()):
            old, new = (self._line(key, side.get(key, _ABSENT)) for side in (known, fields))
            if old != new:
                yield new

    def metrics(self, metrics):
        for name, (metric, points) in sorted(metrics.items()):
            lines = []
            for labels, point in points:
                if hasattr(point, "count"):
                    amount = f"count {point.count}, sum {round(point.sum, 3):g}"
                else:
                    amount = f"{point.as_int + point.as_double:g}"
                lines.append(f"    {amount}" + "".join(f" | {key}={labels[key]}" for key in sorted(labels)))
            yield f"metric {name} in {metric.unit}"
            yield from sorted(lines)

    def journal(self, folder):
        """Each record's spans, with their evidence and whatever differs from the span as exported."""
        (segment,) = folder.glob("*.jsonl")
        records = [json.loads(line) for line in segment.read_bytes().splitlines()]
        texts = {record["sha256"]: record["text"] for record in records if record["type"] == "text"}
        # An `action` record is left out if its turn is queued before the writer wakes, so it comes and goes.
        lasting = [record for record in records if record["type"] not in ("text", "action")]
        for record in (_resolved(record, texts) for record in lasting):
            yield f"journal {record['type']} {self._aliases.get(record.get('run'), '')}".rstrip()
            for span in record.get("spans", ()):
                yield f"  {span['role']} {self._places[span['span_id']]}"
                fields, exported = _stored_fields(span), _exported_fields(self._spans[span["span_id"]])
                if record["type"] == "start":
                    yield self._line("attributes so far", sorted(span["attributes"]))
                    exported = {key: exported.get(key, _ABSENT) for key in fields}
                yield from self._differences(exported, fields)
                for key, value in sorted(span.get("evidence", {}).items()):
                    yield self._line(f"evidence {key}", value)
