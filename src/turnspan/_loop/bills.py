"""`Bill`: the tokens and the cost of one model call."""

from turnspan._faults import contained
from turnspan._formats.cost import call_cost, known_cost, needs_table
from turnspan._loop import budgets
from turnspan._loop.machine.inputs import Spent
from turnspan._loop.machine.turn import Turn
from turnspan._loop.pricing import price_table
from turnspan._loop.run import Run
from turnspan._model.records import Server, Usage


class Bill:
    """What one model call spent. Its cost is filled in later if the price table is still being loaded."""

    def __init__(
        self, run: Run, usage: Usage, models: tuple[str | None, ...], server: Server, tier: str | None = None
    ) -> None:
        prices = run.settings.prices
        self._run, self._question = run, (usage, models, prices, server.url, tier, server.provider)
        self._is_late = (
            needs_table(usage, models, prices)
            and not price_table.prepare(next(filter(None, models), None), server, {})
            and not any(guard.max_cost_usd for guard, _ in run.principal.guards)
            and price_table.hold_writing()
        )
        self.spent = Spent(usage, None if self._is_late else self._look_up())

    def _look_up(self) -> float | None:
        with contained("the price lookup"):
            return call_cost(*self._question)
        return None

    def charge(self) -> None:
        """Count the call against the run's guards. If only a part of it has a price, that part counts."""
        if guards := self._run.principal.guards:
            (usage, cost), known = self.spent, 0.0
            if cost is None and any(guard.max_cost_usd for guard, _ in guards):
                with contained("the price lookup"):
                    known = known_cost(*self._question).usd
            budgets.charge(guards, usage, cost, known)

    def settle(self, turn: Turn | None) -> Spent:
        """What was spent, with its cost. Call it only from a job that was given to `write_later`."""
        if self._is_late and (cost := self._look_up()) is not None:
            self.spent = Spent(self.spent.usage, cost)
            with self._run.changing() as state:
                state.on_late_price(turn, cost)
        return self.spent
