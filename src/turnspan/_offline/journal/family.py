"""A run's family: the tree of its turns, calls and nested runs, with what they spent summed upwards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.spending import UNKNOWN, Spending, spent_by_run, spent_in


@dataclass(slots=True, eq=False)
class Node:
    """A run, a turn or a call. Its span has no content, so that a large family fits in memory."""

    span: SpanData
    run_id: str
    parent: "Node | None" = field(repr=False)
    total: Spending  # with the runs nested at any depth under it
    children: list["Node"] = field(default_factory=list)  # in the order they started

    def ancestors(self) -> Iterator["Node"]:
        """Yield its parent, and so on up to the outermost run."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def walk(self) -> Iterator[tuple[int, "Node"]]:
        """Yield this node and all under it, each before its children, with their depths from 0."""
        waiting = [(0, self)]
        while waiting:
            depth, node = waiting.pop()
            yield depth, node
            waiting += [(depth + 1, child) for child in reversed(node.children)]


class Family:
    """A run and those nested in it at any depth. They are read one at a time, except one already `loaded`."""

    def __init__(self, journal: Journal, run_id: str, loaded: RecordedRun | None = None) -> None:
        self.runs: dict[str, Node] = {}  # by id, each after the run that called it
        self._nodes: dict[tuple[str, int | None], Node] = {}  # by run id and span id
        waiting: list[tuple[str, Node | None]] = [(run_id, None)]
        for each, caller in waiting:
            if each not in self.runs:  # an edited or imported record may make a circle
                run = loaded if loaded and loaded.id == each else _read(journal, each)
                self.runs[each] = node = self._add_run(run, caller)
                waiting += [(nested, node) for nested in journal.nested_ids(each)]
        self.root = self.runs[run_id]
        for node in self._nodes.values():
            node.children.sort(key=lambda child: child.span.start)

    def node(self, run_id: str, span: SpanData) -> Node:
        """Return the node of one of a run's spans."""
        return self._nodes.get((run_id, span.span_id)) or Node(span, run_id, None, UNKNOWN)

    def _add_run(self, run: RecordedRun, caller: Node | None) -> Node:
        node = self._add(run.id, run.span, caller and self._maker(run.span, caller), spent_by_run(run))
        for above in node.ancestors():
            above.total += node.total
        for turn in run.turns:
            self._add_calls(turn.children, self._add(run.id, turn.span, node, spent_in(turn.span)))
        self._add_calls(run.loose, node)
        for group in run.pending:
            self._add_calls((call.span for call in group.with_inner_calls() if call.span), node)
        return node

    def _add_calls(self, spans: Iterable[SpanData], owner: Node) -> None:
        for span in sorted(spans, key=lambda span: (span.role != "tool", span.start, -span.end)):
            node = self._add(owner.run_id, span, self._maker(span, owner), spent_in(span))
            for above in takewhile(lambda each: each.span.role != "run", node.ancestors()):
                # A turn's own figures hold its calls already, but do not say which were unknown.
                above.total += node.total if above.span.role == "tool" else node.total.gaps()

    def _add(self, run_id: str, span: SpanData, parent: Node | None, spent: Spending) -> Node:
        node = Node(replace(span, content={}, evidence={}, events=[]), run_id, parent, spent)
        self._nodes[run_id, span.span_id] = node
        if parent is not None:
            parent.children.append(node)
        return node

    def _maker(self, span: SpanData, owner: Node) -> Node:
        """Return the node, at or under `owner`, that began `span`."""
        if parent := self._nodes.get((owner.run_id, span.parent_id)):
            return parent
        # Another library's span lies between them, so go by the clock, as far as it leaves no doubt.
        while len(around := [child for child in owner.children if _may_have_made(child.span, span)]) == 1:
            (owner,) = around
        return owner


def with_families(journal: Journal, runs: Iterable[RecordedRun]) -> Iterator[tuple[RecordedRun, Family]]:
    """Pair each run with its whole family, which is read once for members that follow each other."""
    family = None
    for run in runs:
        if family is None or run.id not in family.runs:
            family = Family(journal, journal.outermost(run.id), run)
        yield run, family


def cost_with_nested(journal: Journal, run_id: str) -> float | None:
    """Return the known cost of a run and those nested in it. A run with none is not read."""
    if journal.nested_ids(run_id):
        return Family(journal, run_id).root.total.cost.value
    summary = journal.summary(run_id)
    return None if summary is None else summary.cost


def _may_have_made(maker: SpanData, span: SpanData) -> bool:
    is_timed_tool = maker.role == "tool" and not maker.attributes.get(names.INFERRED)
    has_ended = 0 < maker.end < max(span.start, span.end)
    return (is_timed_tool or maker.role == "turn") and maker.start <= span.start and not has_ended


def _read(journal: Journal, run_id: str) -> RecordedRun:
    """Load a run. One whose records are damaged comes back empty, so that its cost counts as unknown."""
    try:
        return journal.run(run_id)
    except UsageError:
        known = journal.summary(run_id)
        span = SpanData("run", "unreadable run", 0, 0, None, known.start if known else 0)
        return RecordedRun(run_id, span, [], whole=False)
