"""`Bill`: the tokens and the cost of one model call."""

from turnspan._base.faults import contained
from turnspan._model.records import Server, Usage
from turnspan._read.formats.cost import call_cost, known_cost, needs_table
from turnspan._record.pricing import price_table
from turnspan._runs import budgets
from turnspan._runs.run import Run
from turnspan._turns.inputs import Spent


class Bill:
    """What one model call spent."""

    def __init__(
        self, run: Run, usage: Usage, models: tuple[str | None, ...], server: Server, tier: str | None = None
    ) -> None:
        prices = run.settings.prices
        self._run, self._question = run, (usage, models, prices, server.url, tier, server.provider)
        if needs_table(usage, models, prices):
            price_table.prepare(next(filter(None, models), None), server, {})
            price_table.wait_for_load()
        cost = None
        with contained("the price lookup"):
            cost = call_cost(*self._question)
        self.spent = Spent(usage, cost)

    def charge(self) -> None:
        """Count the call against the run's guards. If only a part of it has a price, that part counts."""
        if guards := self._run.principal.guards:
            (usage, cost), known = self.spent, 0.0
            if cost is None and any(guard.max_cost_usd for guard, _ in guards):
                with contained("the price lookup"):
                    known = known_cost(*self._question).usd
            budgets.charge(guards, usage, cost, known)
