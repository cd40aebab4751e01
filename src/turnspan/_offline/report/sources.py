"""A run's context by source, as a stacked chart with a legend and its cache misses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from turnspan._model.charges import Miss, MissCause, Share
from turnspan._offline.profile.charges import ChargedCall
from turnspan._offline.report.figures import Point, plot
from turnspan._offline.report.turns import TurnView

_MOST_TOOLS = 4  # the styles have a pattern for each
_LEAST_TOOL_SHARE = 0.02  # of the run's tokens


class Band(NamedTuple):
    """One row of the legend, and its part of every column."""

    style: str
    tool: str | None
    tokens: int
    cost: float | None
    is_estimate: bool
    path: str  # in SVG, a box for each column


class SourceChart:
    """A column for each turn's largest request. The legend sums every call, so it adds up to the bill."""

    def __init__(self, turns: Sequence[TurnView], calls: Sequence[ChargedCall]) -> None:
        points = [Point(turn.index, turn.context, False) for turn in turns]
        self.plot = plot("Context by source", points, "{:,.0f} input tokens".format, "{:,.0f}".format)
        self.misses: dict[MissCause, list[tuple[ChargedCall, Miss]]] = {}
        for call in calls:
            if miss := call.charge.miss:
                self.misses.setdefault(miss.cause, []).append((call, miss))
        self.missed_turns = {call.turn for call in calls if call.charge.miss}

        by_span = {call.chat.span_id: call.charge.shares for call in calls}
        requests = {turn.index: by_span.get(turn.largest_chat_id, []) for turn in turns}
        unsplit = {turn.index: _unsplit(turn) for turn in turns if not requests[turn.index]}
        shares = [share for call in calls for share in call.charge.shares]
        shares += [share for whole in unsplit.values() for share in whole]
        self._tool_styles = {tool: f"tool-{rank}" for rank, tool in enumerate(_large_tools(shares), 1)}
        self._order = ["system", "tools", "user", "assistant", *self._tool_styles.values()]
        self._order += ["observation", "other"]
        tools = {style: tool for tool, style in self._tool_styles.items()}
        paths, grouped = self._paths(requests | unsplit), self._by_style(shares)
        self.bands = [
            _band(style, tools.get(style), grouped[style], paths[style])
            for style in (*reversed(self._order), "output")
            if any(share.tokens or share.cost_usd for share in grouped[style])
        ]
        self.is_part_priced = len({share.cost_usd is None for share in shares if share.tokens}) > 1

    def _by_style(self, shares: Iterable[Share]) -> dict[str, list[Share]]:
        grouped = defaultdict(list)
        for share in shares:
            grouped[self._tool_styles.get(share.tool or "", share.source)].append(share)
        return grouped

    def _paths(self, requests: dict[int, list[Share]]) -> dict[str, str]:
        paths: dict[str, str] = defaultdict(str)
        for column in self.plot.columns:
            grouped, width = self._by_style(requests[column.turn]), self.plot.width
            sizes = {style: sum(share.tokens for share in grouped[style]) for style in self._order}
            foot, scale = 100.0, column.height / (sum(sizes.values()) or 1)
            for style, tokens in sizes.items():
                head = round(foot - tokens * scale, 1)
                if head < foot:
                    paths[style] += f"M{column.at:g} {foot:g}h{width:g}V{head:g}h-{width:g}"
                    foot = head
        return paths


def _unsplit(turn: TurnView) -> list[Share]:
    """Return as one share the usage of a turn whose request was not seen."""
    return [Share("other", None, int(turn.context), turn.cost, False)] if turn.context else []


def _large_tools(shares: Sequence[Share]) -> list[str]:
    tokens: Counter[str] = Counter()
    for share in shares:
        if share.tool:
            tokens[share.tool] += share.tokens
    least = _LEAST_TOOL_SHARE * sum(share.tokens for share in shares)
    return [tool for tool, count in tokens.most_common(_MOST_TOOLS) if count >= least]


def _band(style: str, tool: str | None, shares: Sequence[Share], path: str) -> Band:
    costs = [share.cost_usd for share in shares if share.cost_usd is not None]
    tokens, is_estimate = sum(share.tokens for share in shares), any(share.is_estimate for share in shares)
    return Band(style, tool, tokens, sum(costs) if costs else None, is_estimate, path)
