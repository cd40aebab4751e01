"""The rows of a run's timeline: a turn to a row, and under it a tree of calls where one row cannot tell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from turnspan._model import names
from turnspan._model.actions import action_names, is_run_by_provider
from turnspan._model.entries import SpanData
from turnspan._offline.journal.family import Node

_DEEPEST = 12  # what lies deeper is counted in its caller's figures, and drawn in its own run's timeline


class Row(NamedTuple):
    """A run, a turn or a call, as the timeline shows it."""

    node: Node
    depth: int

    @property
    def spans(self) -> list[SpanData]:
        """What to draw: its own span, and a turn's calls unless they have rows of their own."""
        span, parent = self.node.span, self.node.parent
        if parent is not None and is_run_by_provider(span):  # it ran at some time within its model call
            chats = (each.span for each in (parent, *parent.children) if each.span.role == "chat")
            start = max((chat.start for chat in chats if chat.start <= span.start), default=span.start)
            return [replace(span, start=start)]
        holds_calls = span.role == "turn" and not _branches(self.node)
        return [span, *(child.span for child in self.node.children if holds_calls)]

    @property
    def note(self) -> str | None:
        """The word for what went wrong in the row, or for who ran its tool."""
        for span in self.spans:
            if span.error is not None:
                return "refused" if names.GUARD_RULE in span.attributes else "failed"
        return "by provider" if is_run_by_provider(self.node.span) else None


def name_of(node: Node) -> str:
    """Return the agent, the actions, the tool or the model that a node stands for."""
    span, attributes = node.span, node.span.attributes
    if span.role == "turn":
        return ", ".join(action_names(attributes)) or str(attributes.get(names.TURN_OUTCOME, "unfinished"))
    key = {"run": names.AGENT_NAME, "tool": names.TOOL_NAME, "chat": names.REQUEST_MODEL}[span.role]
    return str(attributes.get(key, span.name))


def anchor_of(node: Node) -> str:
    """Return the id of the section of the page that holds a node: its turn's, or else its run's."""
    holder = next((each for each in (node, *node.ancestors()) if each.span.role in ("turn", "run")), node)
    index = holder.span.attributes.get(names.TURN_INDEX) if holder.span.role == "turn" else None
    return f"run-{node.run_id}" + ("" if index is None else f"-turn-{index}")


def rows_of(node: Node, depth: int = 0) -> Iterator[Row]:
    """Yield the row of a node, and then the rows under it."""
    yield Row(node, depth)
    if depth < _DEEPEST and (node.span.role != "turn" or _branches(node)):
        for child in node.children:
            yield from rows_of(child, depth + 1)


def _branches(turn: Node) -> bool:
    """Whether a turn did more than ask its model and call one tool that called nothing."""
    others = [child for child in turn.children if child.span.role != "chat"]
    return len(others) > 1 or any(
        child.children or child.span.role == "run" or is_run_by_provider(child.span) for child in others
    )
