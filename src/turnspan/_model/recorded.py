"""One run, whole, put together from its entries. Nothing here touches a file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from turnspan._journal.layout import text_hash
from turnspan._model import names
from turnspan._model.entries import Attributes, Entry, Event, SpanData

PROMPT = "prompt"  # the key of the prompt's text in a turn's evidence


@dataclass(slots=True)
class Process:
    """What the process that recorded a run was made of."""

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


@dataclass(slots=True)
class Turn:
    span: SpanData
    children: list[SpanData]  # every chat and tool span under it, in the order they ended

    @property
    def index(self) -> int:
        index = self.span.attributes.get(names.TURN_INDEX)
        return index if isinstance(index, int) else 0

    @property
    def chats(self) -> list[SpanData]:
        return [span for span in self.children if span.role == "chat"]

    @property
    def tools(self) -> list[SpanData]:
        return [span for span in self.children if span.role == "tool"]


@dataclass(slots=True)
class Run:
    id: str
    # The run span. Its `end` is 0 if the run is still going or its process died. If its own records
    # are gone, it is a stand-in that holds only what the turns repeat.
    span: SpanData
    turns: list[Turn]  # by index
    loose: list[SpanData] = field(default_factory=list)  # chat and tool spans that belong to no turn
    # False if a record or a text of the run is known to be absent: lost, pruned or damaged.
    whole: bool = True
    # These three are known only to a journal.
    process: Process | None = None
    evaluations: list[Evaluation] = field(default_factory=list)
    segments: list[str] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.span.end != 0

    @property
    def prompts(self) -> dict[str, str]:
        """The text of each prompt that the run used and recorded, by its `react.prompt.hash`."""
        return {
            str(turn.span.attributes.get(names.PROMPT_HASH)): turn.span.evidence[PROMPT]
            for turn in self.turns
            if isinstance(turn.span.evidence.get(PROMPT), str)
        }

    def spans(self) -> Iterator[SpanData]:
        """The run span, each turn followed by its children, then the loose spans."""
        yield self.span
        for turn in self.turns:
            yield turn.span
            yield from turn.children
        yield from self.loose


def flags_of(attributes: Attributes) -> list[str]:
    """The names of the rules that fired on a turn or a run."""
    return [name.removeprefix(names.FLAG_PREFIX) for name in attributes if name.startswith(names.FLAG_PREFIX)]


def scores_of(attributes: Attributes) -> dict[str, bool | int | float]:
    return {
        name.removeprefix(names.SCORE_PREFIX): value
        for name, value in attributes.items()
        if name.startswith(names.SCORE_PREFIX) and isinstance(value, (int, float))
    }


def assemble(entries: Iterable[Entry]) -> list[Run]:
    """The runs that `entries` tell of, finished or not, in the order of their first entries."""
    by_run: dict[str, list[Entry]] = {}
    for entry in entries:
        by_run.setdefault(entry.run_id, []).append(entry)
    return [_assemble_one(run_id, its_entries) for run_id, its_entries in by_run.items()]


def _assemble_one(run_id: str, entries: list[Entry]) -> Run:
    turns = [Turn(entry.spans[0], entry.spans[1:]) for entry in entries if entry.kind == "turn"]
    turns.sort(key=lambda turn: turn.index)
    starts = [entry for entry in entries if entry.kind == "start"]
    ends = [entry for entry in entries if entry.kind == "end"]
    span = (ends or starts)[-1].spans[0] if ends or starts else _stand_in(turns[0].span)
    loose = [child for entry in ends for child in entry.spans[1:]]
    return Run(run_id, span, turns, loose, whole=bool(starts) and _has_every_link(run_id, span, turns))


def _stand_in(turn: SpanData) -> SpanData:
    shared = (names.AGENT_NAME, names.CONVERSATION_ID, names.RUN_ID)
    attributes = {name: turn.attributes[name] for name in shared if name in turn.attributes}
    name = f"invoke_agent {attributes.get(names.AGENT_NAME, '')}".strip()
    return SpanData("run", name, turn.trace_id, turn.parent_id or 0, None, turn.start, attributes=attributes)


def _has_every_link(run_id: str, span: SpanData, turns: list[Turn]) -> bool:
    present = {turn.span.attributes.get(names.CHAIN_HASH) for turn in turns}
    needed = {turn.span.attributes.get(names.CHAIN_PREV) for turn in turns}
    needed.add(span.attributes.get(names.CHAIN_HASH))
    return needed <= present | {None, text_hash(run_id)}
