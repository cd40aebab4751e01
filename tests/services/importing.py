"""Importing the workload's refund from a backend, with the real command."""

import json

from services.servers import python

OWN_CHAIN = {"react.chain.hash", "react.chain.prev"}  # an import is not the original, and is chained afresh


def check_import(address, recording, journal):
    """The run and its turns come back with every attribute that was sent, and only once."""
    [run] = [span for span in recording.spans.values() if span.label == "refund"]
    trace_id = run.otlp.trace_id.hex()

    def turnspan(*words):
        return python("-m", "turnspan", *words, "--journal", journal)

    first, second = (turnspan("import", address, trace_id) for _ in range(2))
    assert "Imported 1 run" in first.stdout, first.stderr
    assert "Nothing new" in second.stdout, second.stderr
    shown = json.loads(turnspan("show", trace_id, "--json").stdout)
    assert (shown["whole"], shown["imported_from"], shown["question"]) == (True, address, "Where is order 7?")
    spans = [shown, *shown["turns"]]
    assert [recording.spans[span["span_id"]].label for span in spans] == [
        "refund",
        *(f"refund/{turn}" for turn in (1, 2, 3)),
    ]
    for span in spans:
        sent = recording.spans[span["span_id"]].attributes
        sent = {key: json.loads(value) if key.endswith(".messages") else value for key, value in sent.items()}
        changed = {key for key, value in sent.items() if span["attributes"].get(key) != value}
        assert changed <= OWN_CHAIN, changed
    absent = turnspan("import", address, "1" * 32)
    assert (absent.returncode, "has no trace" in absent.stderr) == (2, True)
