"""Sums of tokens and cost, in which unknown stays unknown."""

import time

from turnspan._model.entries import Attributes
from turnspan._model.records import Usage


class Sum:
    __slots__ = ("cost", "input", "output")

    def __init__(self) -> None:
        self.input: int | None = None
        self.output: int | None = None
        self.cost: float | None = None

    def add(self, usage: Usage, cost: float | None) -> None:
        if usage.input is not None:
            self.input = (self.input or 0) + usage.input
        if usage.output is not None:
            self.output = (self.output or 0) + usage.output
        if cost is not None:
            self.cost = round((self.cost or 0.0) + cost, 12)

    def write(self, attributes: Attributes, input_name: str, output_name: str, cost_name: str) -> None:
        if self.input is not None:
            attributes[input_name] = self.input
        if self.output is not None:
            attributes[output_name] = self.output
        if self.cost is not None:
            attributes[cost_name] = self.cost


class Totals(Sum):
    """A run's own sums. The two `spent_` ones, for guards, also cover the runs nested in it."""

    __slots__ = (
        "calls_without_price",
        "calls_without_usage",
        "spent_tokens",
        "spent_usd",
        "started",
        "turns_before",
    )

    def __init__(self) -> None:
        super().__init__()
        self.calls_without_usage = 0
        self.calls_without_price = 0
        self.spent_tokens = 0
        self.spent_usd = 0.0
        self.started = time.monotonic()
        self.turns_before = 0

    def carry_on(self, earlier: "Totals", turns: int) -> None:
        """The earlier run only seemed to have ended, so its guards' budgets go on."""
        self.spent_tokens, self.spent_usd, self.started = (
            earlier.spent_tokens,
            earlier.spent_usd,
            earlier.started,
        )
        self.turns_before = earlier.turns_before + turns
