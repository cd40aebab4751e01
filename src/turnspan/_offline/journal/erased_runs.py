"""Finding the runs that an erasure is about, in every copy of every segment. No index is trusted."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._model import names
from turnspan._offline.journal.progress import TrackProgress
from turnspan._text.fit import to_json

_VALUE = re.compile(rb'"((?:[^"\\]|\\.)*)"|(\d+)')
_RUN = re.compile(rb'"type":"(\w+)","run":"([^"]+)"')
_RUN_WITHIN = 300  # bytes from the start of a line


@dataclass(frozen=True, slots=True)
class Wanted:
    """Whose runs to erase. A run must fit one value of each kind that has any."""

    runs: Collection[str] = ()  # ids, or their starts
    users: Collection[str] = ()  # as they are stored, like the rest
    conversations: Collection[str] = ()
    # By attribute, what redaction leaves of a wanted id and of other people's too.
    masked: dict[str, set[str]] = field(default_factory=dict)


@dataclass(slots=True)
class ErasedRun:
    """What the records of one selected run say."""

    lines: dict[Segment, list[int]] = field(default_factory=dict)
    trace_ids: set[str] = field(default_factory=set)
    origins: set[str] = field(default_factory=set)  # its caller, and the run that it is a retest of
    caller: str | None = None
    user: str | None = None
    conversation: str | None = None
    start: int = 0
    has_begun: bool = False  # in a writer's own records, and not only in imported ones
    has_ended: bool = False


def _peek(line: bytes, attribute: str) -> str | None:
    """Return the JSON spelling of the first member of this name, without parsing the line."""
    key = b'"%b":' % attribute.encode()
    found = _VALUE.match(line, at + len(key)) if (at := line.find(key)) >= 0 else None
    return (found[1] or found[2] or b"").decode(errors="replace") if found else None


def _first_span(line: bytes) -> Record:
    with suppress(*layout.MALFORMED):
        span: Record = (layout.parse(line) or {})["spans"][0]
        return span | {"start": int(span["start"]), "attributes": dict(span["attributes"])}
    return {}


def _has(line: bytes, attribute: str, values: Collection[str]) -> bool:
    """True if the record's span has one of these values, and not just a tool's argument of that name."""
    if not values or (found := _peek(line, attribute)) is None:
        return False
    if not any(found == to_json(value)[1:-1] for value in values):
        return False
    span = _first_span(line)
    return not span or attribute in span["attributes"]  # a torn or damaged line is taken at its word


def run_of(line: bytes) -> str | None:
    """Return the id of the run whose record this is."""
    found = _RUN.search(line, 0, _RUN_WITHIN)
    return found[2].decode(errors="replace") if found else None


class RunFinder:
    """Selects runs, with all that derive from them. Memory grows only with what is selected."""

    def __init__(self, copies: list[Segment], track: TrackProgress) -> None:
        self.runs: dict[str, ErasedRun] = {}
        self.masked: set[str] = set()  # runs that may be the wanted person's, or anybody's
        self.later: set[str] = set()  # runs that went on with a selected run's conversation
        self.unreadable: dict[Segment, str] = {}
        self._copies = copies
        self._track = track
        self._resuming_calls: set[str] = set()
        self._conversations: dict[str, ErasedRun] = {}  # the earliest selected run of each

    def find(self, wanted: Wanted) -> None:
        """Raises `UsageError` if what is wanted could mean more than one person or run."""
        self.runs = {run_id: ErasedRun() for run_id in self._named(wanted)}
        known = 0
        while known < len(self.runs) + len(self._resuming_calls):  # a record may precede its caller's
            known = len(self.runs) + len(self._resuming_calls)
            self._gather()
        self.masked -= self.runs.keys()
        self.later -= self.runs.keys()
        for conversation in () if wanted.users or wanted.runs else wanted.conversations:
            outermost = (run for run in self.runs.values() if run.origins.isdisjoint(self.runs))
            if len({run.user for run in outermost if run.conversation == conversation} - {None}) > 1:
                raise UsageError(f"several users have a conversation {conversation!r}, so give --user too")

    def _records(self) -> Iterator[tuple[Segment, int, str, bytes]]:
        with self._track("Finding the runs", sum(copy.size() for copy in self._copies)) as advance:
            for copy in self._copies:
                try:
                    with copy.open() as file:
                        for number, line in enumerate(file, 1):
                            if number == 1 and (reason := layout.newer_format(layout.parse_intact(line))):
                                self.unreadable[copy] = reason
                                break
                            if run_id := run_of(line):
                                yield copy, number, run_id, line
                except OSError as error:
                    self.unreadable[copy] = f"it cannot be read: {error.strerror}"
                advance(copy.size())

    def _named(self, wanted: Wanted) -> set[str]:
        ids = {names.USER_ID: wanted.users, names.CONVERSATION_ID: wanted.conversations}
        fits: dict[str, set[str]] = {name: set() for name in ids if ids[name]}
        may_fit: dict[str, set[str]] = {name: set() for name in fits}
        starts, by_id = tuple(wanted.runs), set()
        for _, _, run_id, line in self._records():
            if run_id.startswith(starts):
                by_id.add(run_id)
            for name, found in fits.items():
                if run_id not in found and _has(line, name, ids[name]):
                    found.add(run_id)
                elif run_id not in may_fit[name] and _has(line, name, wanted.masked.get(name, ())):
                    may_fit[name].add(run_id)
        for start in set(starts) - by_id:
            if len(several := sorted(each for each in by_id if each.startswith(start))) > 1:
                raise UsageError(f"{start!r} fits several runs, such as {several[0]} and {several[1]}")
        limits = [by_id] if starts else []
        if not (fits or limits):
            return set()
        self.masked = set.intersection(*limits, *(fits[name] | may_fit[name] for name in fits))
        return set.intersection(*limits, *fits.values())

    def _gather(self) -> None:
        for copy, number, run_id, line in self._records():
            if run_id in self.runs or self._derives(line):
                run = self.runs.setdefault(run_id, ErasedRun())
                numbers = run.lines.setdefault(copy, [])
                if not numbers or number > numbers[-1]:
                    numbers.append(number)
                    with suppress(*layout.MALFORMED):
                        self._note(run, layout.parse(line) or {})
            elif run_id not in self.later and self._follows(line):
                self.later.add(run_id)

    def _derives(self, line: bytes) -> bool:
        for name in (names.RUN_PARENT_ID, names.REPLAY_OF):
            if (origin := _peek(line, name)) in self.runs and _has(line, name, [str(origin)]):
                return True
        return bool(self._resuming_calls) and _peek(line, "span_id") in self._resuming_calls

    def _follows(self, line: bytes) -> bool:
        first = self._conversations.get(_peek(line, names.CONVERSATION_ID) or "")
        if first is None or not (span := _first_span(line)):
            return False
        users = {first.user, span["attributes"].get(names.USER_ID)} - {None}
        return len(users) < 2 and span["start"] > first.start

    def _note(self, run: ErasedRun, record: Record) -> None:
        span, *others = record["spans"]
        attributes = span["attributes"]
        run.trace_ids.add(str(span["trace_id"]))
        run.origins |= {attributes.get(names.RUN_PARENT_ID), attributes.get(names.REPLAY_OF)} - {None}
        run.caller = attributes.get(names.RUN_PARENT_ID, run.caller)
        run.user = attributes.get(names.USER_ID, run.user)
        run.conversation = attributes.get(names.CONVERSATION_ID, run.conversation)
        run.start = min(run.start or int(span["start"]), int(span["start"]))
        if names.IMPORT_SOURCE not in attributes:
            run.has_begun |= record["type"] in ("start", "turn")
            run.has_ended |= record["type"] == "end"
            # A call that was made outside any run, and then turned out to resume this one.
            self._resuming_calls |= {o["span_id"] for o in others if names.RUN_ID not in o["attributes"]}
        if run.conversation is not None:
            spelling = to_json(str(run.conversation))[1:-1]
            if run.start <= self._conversations.get(spelling, run).start:
                self._conversations[spelling] = run
