"""Keeping a live replay's runs in the journal, and away from every backend."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from opentelemetry.sdk import metrics, trace

from turnspan._base.naming import program_name
from turnspan._base.patching import Patches
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.journal.writer import JournalWriter
from turnspan._deliver.resource import make_resource
from turnspan._model import evidence, hashing, names
from turnspan._model.entries import Attributes, Entry, SpanData
from turnspan._offline.journal.own_key import WORK_ON_A_COPY, require_own_key
from turnspan._offline.journal.reader import Journal
from turnspan._offline.replay.player import Player
from turnspan._record.writer import ALL_TEXT
from turnspan._runs import active

_CLOSING_SECONDS = 60.0


def silence_providers(patches: Patches) -> None:
    """Drop what frameworks and the program trace or count on the SDK's providers, whoever made those."""
    for processor in (trace.SynchronousMultiSpanProcessor, trace.ConcurrentMultiSpanProcessor):
        for hook in ("on_start", "on_end"):
            patches.replace(processor, hook, lambda *_, **__: None)
    patches.replace(metrics.Counter, "add", lambda *_, **__: None)
    patches.replace(metrics.Histogram, "record", lambda *_, **__: None)


class NewRuns:
    """The `Sink` that adds runs to the journal that their originals are in. Close it.

    It holds each run until its end, since its original is known only once it has made a call.
    """

    def __init__(self, journal: Journal, signing_key: Path | None, warn: Callable[[str], None]) -> None:
        self._directory, self._key = journal.directory.absolute(), signing_key
        # Made early, as the SDK cannot make one once Python has begun to exit.
        self._resource = cast("Attributes", dict(make_resource(program_name()).attributes))
        self._held: dict[str, tuple[Player, frozenset[str], list[Entry]]] = {}
        self._writers: dict[frozenset[str], JournalWriter] = {}  # by the content that they store
        self.ids: list[str] = []  # of the outermost runs that have been stored
        self._is_writable = os.access(self._directory, os.W_OK)
        key = SigningKey(signing_key) if signing_key else None
        if self._is_writable:
            require_own_key(key, journal.signers(), WORK_ON_A_COPY)
        else:
            warn(f"the journal in {journal.directory} is read-only, so the new runs will not be recorded.")

    def write(self, entry: Entry) -> None:
        player, runtime = active.replayer, active.runtime
        if entry.kind == "start" and self._is_writable and runtime and isinstance(player, Player):
            kinds = runtime.settings.content
            self._held[entry.run_id] = player, kinds if kinds >= ALL_TEXT else frozenset(), []
        if held := self._held.get(entry.run_id):
            held[2].append(entry)
            if entry.kind == "end":
                self._store(entry.run_id)

    def _store(self, run_id: str) -> None:
        player, kinds, entries = self._held.pop(run_id)
        mark = {names.REPLAY_OF: player.original_of(run_id) or player.recordings.wanted.run.id}
        if names.RUN_PARENT_ID not in entries[0].spans[0].attributes:
            self.ids.append(run_id)
        if kinds not in self._writers:
            self._writers[kinds] = JournalWriter(
                self._directory, resource=self._resource, content=kinds, signing_key=self._key
            )
        for entry in entries if kinds else _without_text(run_id, entries):
            first, *rest = entry.spans
            if first.role == "run":
                first = replace(first, attributes=first.attributes | mark)
            self._writers[kinds].write(replace(entry, spans=[first, *rest]))

    def flush(self, timeout: float) -> bool:
        return all(writer.flush(timeout) for writer in self._writers.values())

    def close(self, timeout: float = _CLOSING_SECONDS) -> None:
        """Store the runs that never ended, and seal the segments."""
        for run_id in list(self._held):
            self._store(run_id)
        for writer in self._writers.values():
            writer.close(timeout)


def _without_text(run_id: str, entries: list[Entry]) -> list[Entry]:
    """Take out the text, which a replay reads whatever the settings say, and link the turns afresh."""
    bare = [replace(entry, spans=list(map(_bare, entry.spans))) for entry in entries]
    link = hashing.chain_start(run_id)
    for entry in bare:
        span = entry.spans[0]
        if entry.kind == "turn":
            span.attributes[names.CHAIN_PREV] = link
            link = hashing.chain_link(span)
        if entry.kind in ("turn", "end"):
            span.attributes[names.CHAIN_HASH] = link
    return bare


def _bare(span: SpanData) -> SpanData:
    telling = ("hash", "sha256", names.GUARD_REASON)  # a short text can be guessed from its hash
    attributes = {name: value for name, value in span.attributes.items() if not name.endswith(telling)}
    api = {key: value for key, value in span.evidence.items() if key == evidence.API.name}
    return replace(span, attributes=attributes, content={}, evidence=api, events=[], error=span.error and "")
