"""Spend, cache misses and time, summed over runs that are read one at a time."""

from dataclasses import dataclass, field

from turnspan._model import names
from turnspan._model.charges import Miss, MissCause, Share, Source
from turnspan._model.recorded import RecordedRun
from turnspan._offline.profile.charges import ChargedCall, charges_of

_ROUNDING_USD = 1e-9
_RUN_TOKENS = (names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS)
_TURN_TOKENS = (names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS)


@dataclass(slots=True)
class Spend:
    """What one source was billed. The cost is None if none of its calls has a price."""

    source: Source
    tool: str | None
    tokens: int = 0
    cost_usd: float | None = None
    is_estimate: bool = False


@dataclass(slots=True)
class Waste:
    """The misses that have one cause and one place, with the first as their example."""

    cause: MissCause
    place: str | None
    run_id: str
    turn: int | None
    detail: str | None
    count: int = 0
    tokens: int = 0
    cost_usd: float | None = None
    runs: int = 0
    later_turns: int = 0  # the turns of those runs, less the first of each


@dataclass(slots=True)
class Profile:
    """The sums over the runs that were added."""

    runs: int = 0
    calls: int = 0
    unpriced_calls: int = 0
    tokens: int = 0
    cost_usd: float | None = None
    spend: dict[tuple[Source, str | None], Spend] = field(default_factory=dict)
    waste: dict[tuple[MissCause, str | None], Waste] = field(default_factory=dict)

    def add(self, run: RecordedRun) -> list[tuple[ChargedCall, Miss]]:
        """Count a run, and return its calls that missed the cache."""
        calls = charges_of(run)
        shares = [share for call in calls for share in call.charge.shares]
        self.runs += not run.is_lone_call
        self.calls += len(calls)
        self.unpriced_calls += sum(names.CALL_COST not in call.chat.attributes for call in calls)
        for share in (*shares, *_unplaced(run, shares)):
            spend = self.spend.setdefault((share.source, share.tool), Spend(share.source, share.tool))
            spend.tokens += share.tokens
            spend.cost_usd = _plus(spend.cost_usd, share.cost_usd)
            spend.is_estimate |= share.is_estimate
            self.tokens += share.tokens
            self.cost_usd = _plus(self.cost_usd, share.cost_usd)
        missed = [(call, call.charge.miss) for call in calls if call.charge.miss]
        for key in {self._add_miss(run.id, call, miss) for call, miss in missed}:
            self.waste[key].runs += 1
            self.waste[key].later_turns += len(run.turns) - 1
        return missed

    def ranked_spend(self) -> list[Spend]:
        return sorted(self.spend.values(), key=_weight, reverse=True)

    def ranked_waste(self) -> list[Waste]:
        return sorted(self.waste.values(), key=_weight, reverse=True)

    def share_of(self, spend: Spend) -> float:
        """Return a source's share of the cost, or of the tokens if nothing has a cost."""
        return (spend.cost_usd or 0) / self.cost_usd if self.cost_usd else spend.tokens / (self.tokens or 1)

    def _add_miss(self, run_id: str, call: ChargedCall, miss: Miss) -> tuple[MissCause, str | None]:
        key = (miss.cause, call.detail and call.detail.partition(": ")[0])
        waste = self.waste.setdefault(key, Waste(*key, run_id, call.turn, call.detail))
        waste.count += 1
        waste.tokens += miss.tokens
        waste.cost_usd = _plus(waste.cost_usd, miss.wasted_usd)
        return key


def _unplaced(run: RecordedRun, shares: list[Share]) -> list[Share]:
    """Return what the run's totals hold beyond its calls' spans, such as usage that the program reported."""
    spans = [run.span] if run.finished else [turn.span for turn in run.turns]

    def total(*keys: str) -> float:
        found = (span.attributes.get(key) for span in spans for key in keys)
        return sum(value for value in found if isinstance(value, int | float))

    tokens = int(total(*_RUN_TOKENS, *_TURN_TOKENS)) - sum(share.tokens for share in shares)
    usd = total(names.RUN_COST, names.TURN_COST) - sum(share.cost_usd or 0 for share in shares)
    cost = usd if usd > _ROUNDING_USD else None
    return [Share("other", None, max(tokens, 0), cost, False)] if tokens > 0 or cost else []


def _weight(row: Spend | Waste) -> tuple[float, int]:
    return row.cost_usd or 0, row.tokens


def _plus(total: float | None, usd: float | None) -> float | None:
    return total if usd is None else (total or 0.0) + usd
