"""Real replies, written as a replay's stream, are read as they were."""

import base64
import json

from support import corpora
from support.frames import events_in, joined, meaning, replayed

from turnspan._read.formats import format_of_request, framing_of


def test_a_replayed_stream_gives_the_recorded_reply():
    compared = 0
    for number, row in enumerate(corpora.load("recorded-replies.jsonl")):
        framing = framing_of(row["content_type"])
        if framing is None and row["api"] in ("chat", "responses"):
            continue  # some hold what their streams cannot, such as an empty id or a made-up status
        wire_format = format_of_request(row["path"], row["request"])
        content = base64.b64decode(row["body_base64"]) if "body_base64" in row else row["body"].encode()
        pieces = [content[at : at + 61] for at in range(0, len(content), 61)]
        body = joined(wire_format, events_in(framing, pieces)) if framing else json.loads(content)

        assert meaning(wire_format, replayed(wire_format, body)) == meaning(wire_format, body), number
        compared += 1
    assert compared > 300
