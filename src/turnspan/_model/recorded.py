"""The recorded run and turn that every reader uses, put together from a run's entries."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from turnspan._model import evidence, hashing, names
from turnspan._model.actions import RecordedAction, ToolUse, outermost_calls, tool_use_of
from turnspan._model.entries import LATE, Attributes, Entry, Event, SpanData
from turnspan._model.state_changes import Change, state_changes

OUTSIDE_ANY_RUN = "outside any run"  # said of a writing tool's call that no run made
_REQUEST_PREFIX = "gen_ai.request."


@dataclass(slots=True)
class Process:
    """The versions and settings of the process that recorded a run."""

    turnspan: str
    python: str
    dependencies: dict[str, str]  # every installed distribution, by its normalised name
    content: frozenset[str]  # the content kinds that were recorded
    resource: Attributes


@dataclass(slots=True)
class Evaluation:
    """A judge's verdict on a turn: a `gen_ai.evaluation.result` event, and the span it is about."""

    run_id: str
    turn_index: int
    trace_id: int
    span_id: int
    event: Event


@dataclass
class RecordedTurn:
    """A turn that has ended: its span, and what the spans under it say."""

    span: SpanData
    children: list[SpanData]  # every chat and tool span under it, in the order they ended

    @property
    def index(self) -> int:
        index = self.span.attributes.get(names.TURN_INDEX)
        return index if isinstance(index, int) else 0

    @cached_property
    def _tool_use(self) -> ToolUse:
        return tool_use_of(self.span, self.children)

    @property
    def actions(self) -> list[RecordedAction]:
        """The actions in the order that the model asked for them, including any that never ran."""
        return self._tool_use.actions

    @property
    def other_calls(self) -> list[RecordedAction]:
        """The outermost tool calls that match no action, such as one that only took the final answer."""
        return self._tool_use.other_calls

    @property
    def chats(self) -> list[SpanData]:
        """Every model call, including those that a tool made, in the order they ended."""
        return [span for span in self.children if span.role == "chat"]

    @property
    def own_chats(self) -> list[SpanData]:
        """The loop's model calls, without those that a tool made, in the order they started."""
        own = (chat for chat in self.chats if chat.parent_id == self.span.span_id)
        return sorted(own, key=lambda chat: chat.start)

    @property
    def flags(self) -> dict[str, str | None]:
        """The rules that fired on the turn, each with its reason if that was recorded."""
        events = (event.attributes for event in self.span.events if event.name == names.FLAG_EVENT)
        reasons = {event.get(names.FLAG_NAME): str(event.get(names.FLAG_REASON, "")) for event in events}
        return {flag: reasons.get(flag) or None for flag in flags_of(self.span.attributes)}

    @property
    def state_changes(self) -> list[Change] | None:
        """What the turn changed in the agent's state. None unless both snapshots were recorded."""
        before, after = (self.span.content.get(name) for name in (names.STATE_BEFORE, names.STATE_AFTER))
        return None if before is None or after is None else state_changes(before, after)


@dataclass(slots=True)
class PendingCalls:
    """Tool calls that only `action` entries record, for example because their turn never ended."""

    turn: int | None
    turn_ended: bool
    calls: list[RecordedAction]  # in the order they started
    place: str  # where they belong, in words

    def with_inner_calls(self) -> list[RecordedAction]:
        """Return each call, followed by those that it made."""
        return [each for call in self.calls for each in (call, *call.inner_calls)]


def is_outside_runs(attributes: Attributes) -> bool:
    """Whether a tool was called outside any run. The journal files such a call under its own id."""
    return names.RUN_ID not in attributes


def place_of_pending(turn: int | None, *, turn_ended: bool, call: SpanData | None = None) -> str:
    """Say where a pending call belongs."""
    if turn is None:
        return OUTSIDE_ANY_RUN if call and is_outside_runs(call.attributes) else "outside any turn"
    if call and call.attributes.get(names.CALL_OUTCOME) == LATE:
        return f"finished after its timeout in turn {turn}"
    return f"outlived turn {turn}" if turn_ended else f"turn {turn}, which never ended"


@dataclass(slots=True)
class RecordedRun:
    """A run as it was recorded, finished or not: its span, its turns, and the calls outside them."""

    id: str
    # The run span. Its `end` is 0 if the run is still going or its process died. If its own records
    # are gone, it is a placeholder that holds only what the turns repeat.
    span: SpanData
    turns: list[RecordedTurn]  # by index
    loose: list[SpanData] = field(default_factory=list)  # chat and tool spans that belong to no turn
    # False if a record or a text of the run is known to be absent: lost, pruned or damaged.
    whole: bool = True
    # These four are known only to a journal.
    pending: list[PendingCalls] = field(default_factory=list)  # by turn; `spans` leaves them out
    process: Process | None = None
    evaluations: list[Evaluation] = field(default_factory=list)
    segments: list[str] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.span.end != 0

    @property
    def is_lone_call(self) -> bool:
        """Whether this is not a real run, but one call of a writing tool made outside any run."""
        return any(group.place == OUTSIDE_ANY_RUN for group in self.pending)

    @property
    def outcome(self) -> str:
        """How it ended, in words."""
        if self.finished:
            return str(self.span.attributes.get(names.RUN_OUTCOME, "ended"))
        return OUTSIDE_ANY_RUN if self.is_lone_call else "unfinished"

    @property
    def imported_from(self) -> str | None:
        """The file or backend that the run was imported from. None if it was recorded here."""
        source = self.span.attributes.get(names.IMPORT_SOURCE)
        return None if source is None else str(source)

    @property
    def replay_of(self) -> str | None:
        """The id of the run that this one tried again, in a retest or a live replay."""
        return str(self.span.attributes.get(names.REPLAY_OF, "")) or None

    @property
    def cut_texts(self) -> int:
        """How many of an imported run's texts are known to have been cut or dropped on the way."""
        return sum(cut_count_of(span.attributes) for span in self.spans())

    @property
    def prompts(self) -> dict[str, str]:
        """The text of each prompt that the run used and recorded, by its `react.prompt.hash`."""
        return {
            str(turn.span.attributes.get(names.PROMPT_HASH)): text
            for turn in self.turns
            if isinstance(text := evidence.PROMPT.read(turn.span), str)
        }

    @property
    def loose_calls(self) -> list[RecordedAction]:
        """The tool calls that belong to no turn, each with its inner calls, in the order they started."""
        return outermost_calls(self.loose, self.span)

    def evaluations_of(self, turn: RecordedTurn) -> list[Event]:
        """Return the judges' verdicts on one turn, oldest first."""
        return [each.event for each in self.evaluations if each.turn_index == turn.index]

    def spans(self) -> Iterator[SpanData]:
        """Yield the run span, each turn followed by its children, then the loose spans."""
        yield self.span
        for turn in self.turns:
            yield turn.span
            yield from turn.children
        yield from self.loose


class RunSource(Protocol):
    """Somewhere that recorded runs can be read from, such as a journal."""

    def run(self, name: str) -> RecordedRun:
        """Return the run with this id. Raises `UsageError` if there is none, or it cannot be read."""

    def nested_in(self, run: RecordedRun) -> list[RecordedRun]:
        """Return the runs that `run` itself started, in that order."""


def model_of(chat: SpanData) -> str:
    """Name the model that a call asked for, and the one that served it if that differs. May be empty."""
    asked, served = (chat.attributes.get(name, "") for name in (names.REQUEST_MODEL, names.RESPONSE_MODEL))
    return f"{asked} (served as {served})" if asked and served and served != asked else str(asked or served)


def cached_tokens_of(spans: Iterable[SpanData]) -> int | None:
    """Return how many input tokens the model calls among `spans` read from the cache. None if none says."""
    counts = (span.attributes.get(names.CACHE_READ_TOKENS) for span in spans if span.role == "chat")
    known = [count for count in counts if isinstance(count, int)]
    return sum(known) if known else None


def sampling_of(chat: SpanData) -> Attributes:
    """Return a model call's request attributes, less the model, by short names such as `temperature`."""
    return {
        name.removeprefix(_REQUEST_PREFIX): value
        for name, value in chat.attributes.items()
        if name.startswith(_REQUEST_PREFIX) and name != names.REQUEST_MODEL
    }


def flags_of(attributes: Attributes) -> list[str]:
    """Return the names of the rules that fired on a turn or a run."""
    return [name.removeprefix(names.FLAG_PREFIX) for name in attributes if name.startswith(names.FLAG_PREFIX)]


def scores_of(attributes: Attributes) -> dict[str, bool | int | float]:
    """Return a run's scores by name."""
    return {
        name.removeprefix(names.SCORE_PREFIX): value
        for name, value in attributes.items()
        if name.startswith(names.SCORE_PREFIX) and isinstance(value, (int, float))
    }


def tags_of(attributes: Attributes) -> dict[str, str]:
    """Return a span's tags by key, each value spelled as `--tag` takes it."""
    return {
        name.removeprefix(names.TAG_PREFIX): str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in attributes.items()
        if name.startswith(names.TAG_PREFIX)
    }


def cut_count_of(attributes: Attributes) -> int:
    """Return how many of an imported span's own texts were cut or dropped on the way."""
    count = attributes.get(names.IMPORT_CUT_TEXTS)
    return count if isinstance(count, int) else 0


def assemble(entries: Iterable[Entry]) -> list[RecordedRun]:
    """Group entries into runs, finished or not, in the order of their first entries."""
    by_run: dict[str, list[Entry]] = {}
    for entry in entries:
        by_run.setdefault(entry.run_id, []).append(entry)
    return [_assemble_one(run_id, its_entries) for run_id, its_entries in by_run.items()]


def _assemble_one(run_id: str, entries: list[Entry]) -> RecordedRun:
    # The original may have been gathered into the journal after a copy was imported.
    entries = [entry for entry in entries if names.IMPORT_SOURCE not in entry.spans[0].attributes] or entries
    turns = [RecordedTurn(entry.spans[0], entry.spans[1:]) for entry in entries if entry.kind == "turn"]
    turns.sort(key=lambda turn: turn.index)
    starts = [entry for entry in entries if entry.kind == "start"]
    ends = [entry for entry in entries if entry.kind == "end"]
    span = (ends or starts)[-1].spans[0] if ends or starts else _placeholder_run_span(entries)
    loose = [child for entry in ends for child in entry.spans[1:]]
    whole = bool(starts) and _has_every_link(run_id, span, turns)
    if names.IMPORT_SOURCE in span.attributes:  # its chain links only the turns that were imported
        whole &= _has_every_index(span, turns)
    run = RecordedRun(run_id, span, turns, loose, whole, _pending(entries, span, turns))
    run.whole |= run.is_lone_call
    return run


def _pending(entries: list[Entry], run: SpanData, turns: list[RecordedTurn]) -> list[PendingCalls]:
    """Group the calls that only action entries hold, each as it was last recorded."""
    latest = {entry.spans[0].span_id: entry for entry in entries if entry.kind == "action"}
    held = {span.span_id for entry in entries if entry.kind != "action" for span in entry.spans}
    ended, groups = {turn.index for turn in turns}, []
    by_place: dict[tuple[int | None, str], list[SpanData]] = {}
    for span_id, entry in latest.items():
        if span_id not in held:
            place = place_of_pending(entry.turn, turn_ended=entry.turn in ended, call=entry.spans[0])
            by_place.setdefault((entry.turn, place), []).append(entry.spans[0])
    for (index, place), spans in sorted(by_place.items(), key=lambda item: item[0][0] or math.inf):
        first = min(spans, key=lambda span: span.start)
        owner = replace(run, span_id=first.parent_id or 0)  # an open turn's span is not recorded
        groups.append(PendingCalls(index, index in ended, outermost_calls(spans, owner), place))
    return groups


def _placeholder_run_span(entries: list[Entry]) -> SpanData:
    """Make a span for a run whose own records are gone, from what its first turn or call repeats."""
    turn = min((entry.spans[0] for entry in entries), key=lambda span: (span.role != "turn", span.start))
    shared = (names.AGENT_NAME, names.CONVERSATION_ID, names.RUN_ID, names.IMPORT_SOURCE, names.USER_ID)
    attributes = {
        name: value
        for name, value in turn.attributes.items()
        if name in shared or name.startswith(names.TAG_PREFIX)
    }
    name = f"invoke_agent {attributes.get(names.AGENT_NAME, '')}".strip()
    return SpanData("run", name, turn.trace_id, turn.parent_id or 0, None, turn.start, attributes=attributes)


def _has_every_index(span: SpanData, turns: list[RecordedTurn]) -> bool:
    is_unbroken = all(turn.index == index for index, turn in enumerate(turns, 1))
    return is_unbroken and span.attributes.get(names.RUN_TURNS, len(turns)) == len(turns)


def _has_every_link(run_id: str, span: SpanData, turns: list[RecordedTurn]) -> bool:
    """True if no turn that the run's hash chain names is missing."""
    present = {turn.span.attributes.get(names.CHAIN_HASH) for turn in turns}
    needed = {turn.span.attributes.get(names.CHAIN_PREV) for turn in turns}
    needed.add(span.attributes.get(names.CHAIN_HASH))
    return needed <= present | {None, hashing.chain_start(run_id)}
