"""Sums of tokens and cost, in which unknown stays unknown."""

from turnspan._turns.inputs import Spent


class Totals:
    """What the model calls of one turn, or of one run, have used."""

    __slots__ = ("calls_without_price", "calls_without_usage", "cost", "input", "output")

    def __init__(self) -> None:
        self.input: int | None = None
        self.output: int | None = None
        self.cost: float | None = None
        self.calls_without_usage = 0
        self.calls_without_price = 0

    def on_call(self, spent: Spent) -> None:
        """Add one model call."""
        usage, cost = spent
        if usage.input is not None:
            self.input = (self.input or 0) + usage.input
        if usage.output is not None:
            self.output = (self.output or 0) + usage.output
        if cost is not None:
            self.cost = round((self.cost or 0.0) + cost, 12)
        self.calls_without_usage += usage.input is None and usage.output is None
        self.calls_without_price += cost is None
