"""Finding turns by any part of their text.

A trigram index narrows the turns down, and a plain substring test decides.
"""

import functools
import heapq
import itertools
import json
import re
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.texts import unpack
from turnspan._model import names
from turnspan._model.actions import PROVIDER_TOOL_TYPE, action_names
from turnspan._model.entries import Entry
from turnspan._model.recorded import place_of_pending
from turnspan._offline.journal.index import writing
from turnspan._offline.journal.questions import user_text
from turnspan._offline.journal.reader import Journal, TextCache
from turnspan._offline.journal.selection import Selection

MOST_WORDS = 32

_FIELDS = {
    "thought": names.THOUGHT,
    "action": names.ACTION_INPUT,
    "observation": names.OBSERVATION,
    "observation_shown": names.OBSERVATION_SHOWN,
    "answer": names.ANSWER,
}
_CALL_TEXTS = (names.TOOL_ARGUMENTS, names.TOOL_RESULT)
_BATCH = 2000
_MOST_TRIGRAMS = 24
_BEFORE, _AFTER = 30, 130  # characters of an excerpt, around the start of the match
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_SYLLABLES = re.compile("[\u2e80-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]+")


@dataclass(slots=True)
class SearchHit:
    """A turn or a pending tool call that a search found, with an excerpt."""

    run_id: str
    turn: int | None
    start: int
    agent: str | None
    conversation: str | None
    action: str | None
    field: str | None  # where the first word was found
    excerpt: str
    pending: str | None = None  # for a pending call, where it belongs, in words


def _readable(text: str) -> str:
    """Put the text on one line, and decode the escapes with which `json.dumps` hides non-ASCII text."""
    if "\\u" in text:
        text = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    if not text.isascii():
        text = text.encode(errors="replace").decode()
    return " ".join(text.replace("\0", " ").split())


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", _readable(text)).casefold()


def _padded(folded: str) -> str:
    """Put a space after each Chinese, Japanese or Korean character, so a word of two has trigrams."""
    return folded if folded.isascii() else _SYLLABLES.sub(lambda run: " ".join(run[0]) + " ", folded)


def _fields(journal: Journal, segment: str, offset: int) -> dict[str, str]:
    try:
        spans = (journal.record_at(segment, offset) or {})["spans"]
        content, attributes = spans[0].get("content", {}), spans[0]["attributes"]
        find = functools.partial(journal.text, segment=segment)
        fields = {
            field: str(unpack(content[name], find)) for field, name in _FIELDS.items() if name in content
        }
        tools = action_names(attributes)
        fields["action"] = f"{' '.join(tools)} {fields.get('action', '')}"
        for span in spans[1:]:
            if span["attributes"].get(names.TOOL_TYPE) == PROVIDER_TOOL_TYPE:
                texts = span.get("content", {})
                said = [unpack(texts[name], find) for name in _CALL_TEXTS if name in texts]
                call = " ".join(map(str, [span["attributes"].get(names.TOOL_NAME), *said]))
                fields["provider_tool"] = f"{fields.get('provider_tool', '')} {call}"
        return fields | user_text(spans, find)
    except layout.MALFORMED:
        return {}


def _index_new_turns(journal: Journal, db: sqlite3.Connection) -> None:
    new = "turns.id > (SELECT coalesce(max(id), 0) FROM bodies)"
    db.execute(
        """CREATE VIRTUAL TABLE IF NOT EXISTS trigrams
        USING fts5(body, content='', detail=none, columnsize=0, tokenize='trigram case_sensitive 1')"""
    )
    (due,) = db.execute(f"SELECT count(*) FROM turns WHERE {new}").fetchone()
    with journal.track("Indexing the text", due) as advance:
        for _ in range(0, due, _BATCH):
            with writing(db):
                for turn, segment, offset in db.execute(
                    f"""SELECT turns.id, name, offset FROM turns JOIN segments ON segments.id = turns.segment
                    WHERE {new} ORDER BY turns.id LIMIT {_BATCH}"""
                ).fetchall():
                    # No word holds a newline, so none can match across two fields.
                    body = "\n".join(map(_fold, _fields(journal, segment, offset).values()))
                    db.execute("INSERT INTO bodies VALUES (?, ?)", (turn, body))
                    db.execute("INSERT INTO trigrams (rowid, body) VALUES (?, ?)", (turn, _padded(body)))
                    advance(1)


def _trigram_query(words: list[str]) -> str:
    every = [padded[start : start + 3] for padded in map(_padded, words) for start in range(len(padded) - 2)]
    spread = every[:: len(every) // _MOST_TRIGRAMS + 1]
    return " AND ".join('"' + trigram.replace('"', '""') + '"' for trigram in dict.fromkeys(spread))


def search(
    journal: Journal, words: Sequence[str], selection: Selection, limit: int = 0
) -> Iterator[SearchHit]:
    """Yield the turns and pending calls that hold every word, newest first.

    Case and runs of white space do not count.
    """
    folded = [_fold(word) for word in words]
    if not all(folded):
        raise UsageError("the search text is empty")
    if len(folded) > MOST_WORDS:
        raise UsageError(f"give at most {MOST_WORDS} words, or put a phrase in quotes")
    found = _turns(journal, folded, selection, limit), _pending_calls(journal, folded, selection)
    yield from itertools.islice(heapq.merge(*found, key=lambda hit: -hit.start), limit or None)


def _pending_calls(journal: Journal, folded: list[str], selection: Selection) -> Iterator[SearchHit]:
    """Yield the matching pending calls. There are few, so each is read."""
    where, parameters = selection.of_pending()
    for run_id, number, start, agent, conversation, tool, segment, offset in journal.index.query(
        f"""SELECT run_id, number, pending.start, agent, conversation, tool, name, offset
        FROM pending CROSS JOIN runs ON runs.id = pending.run CROSS JOIN segments ON segments.id = segment
        WHERE {where} ORDER BY pending.start DESC""",
        parameters,
    ):
        if not isinstance(entry := journal.read(segment, offset, TextCache(journal)), Entry):
            continue
        span = entry.spans[0]
        fields = {
            "action": f"{tool} {span.content.get(names.TOOL_ARGUMENTS, '')}",
            "observation": str(span.content.get(names.TOOL_RESULT, span.error or "")),
        }
        body = "\n".join(map(_fold, fields.values()))
        if all(word in body for word in folded):
            turn_ended = number is not None and journal.find_turn(run_id, number) is not None
            place = place_of_pending(number, turn_ended=turn_ended, call=span)
            field, excerpt = _excerpt(fields, folded[0] if folded else "")
            yield SearchHit(run_id, number, start, agent, conversation, tool, field, excerpt, place)


def _turns(journal: Journal, folded: list[str], selection: Selection, limit: int) -> Iterator[SearchHit]:
    where, parameters = selection.of_turns()
    if folded and sqlite3.sqlite_version_info < (3, 34):
        raise UsageError(f"searching needs SQLite 3.34, and this Python has {sqlite3.sqlite_version}")
    if trigrams := _trigram_query(folded):
        where += " AND +turns.id IN (SELECT rowid FROM trigrams WHERE trigrams MATCH ?)"
        parameters.append(trigrams)
    if folded:
        holds = " AND instr(body, ?)" * len(folded)
        where += f" AND EXISTS (SELECT 1 FROM bodies WHERE bodies.id = turns.id{holds})"
        parameters += folded

    def look(db: sqlite3.Connection) -> list[sqlite3.Row]:
        if folded:
            _index_new_turns(journal, db)
        # CROSS JOIN makes SQLite walk the turns in order, so it stops at the limit.
        return db.execute(
            f"""SELECT run_id, number, turns.start, agent, conversation, action, name, offset
            FROM turns CROSS JOIN runs ON runs.id = turns.run CROSS JOIN segments ON segments.id = segment
            WHERE {where} ORDER BY turns.start DESC, turns.id DESC LIMIT ?""",
            [*parameters, limit or -1],
        ).fetchall()

    for run_id, number, start, agent, conversation, action, segment, offset in journal.index.attempt(look):
        field, excerpt = _excerpt(_fields(journal, segment, offset), folded[0] if folded else "")
        yield SearchHit(run_id, number, start, agent, conversation, action, field, excerpt)


def _excerpt(fields: dict[str, str], word: str) -> tuple[str | None, str]:
    for field, whole in fields.items():
        text, folded = _readable(whole), _fold(whole)
        at = folded.find(word)
        if at < 0 or not text:
            continue
        if len(folded) != len(text):  # folding has moved the positions
            match = re.search(re.escape(word), text, re.IGNORECASE)
            text, at = (text, match.start()) if match else (folded, at)
        start, end = max(at - _BEFORE, 0), at + _AFTER
        return field, ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
    return None, ""
