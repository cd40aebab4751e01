"""What a model call was billed for: the share of each source, and any miss of the prompt cache."""

from typing import Any, Literal, NamedTuple

Source = Literal["system", "tools", "user", "assistant", "observation", "output", "other"]
MissCause = Literal["model", "tools", "system", "history", "settings", "expired", "not_requested", "unknown"]


class PaidRates(NamedTuple):
    """USD for one token of each kind in one call. With `fees`, they come to what the call really cost."""

    input: float  # neither read from the cache nor written to it
    cache_read: float
    cache_write: float
    output: float
    fees: float = 0.0  # USD that was not paid for tokens
    is_estimate: bool = False  # the cost is known, but not how the kinds compare in price


class Share(NamedTuple):
    """The tokens of one call that came from one source, and what they cost at the rates really paid."""

    source: Source
    tool: str | None  # for an observation, the tool that gave it
    tokens: int
    cost_usd: float | None  # None if the call has no price
    is_estimate: bool


class Miss(NamedTuple):
    """Tokens that a call could have read from the cache, and paid more for."""

    cause: MissCause
    tokens: int
    wasted_usd: float | None


class Charge(NamedTuple):
    """One call's bill. Its shares add up to the call's tokens and cost."""

    shares: list[Share]
    miss: Miss | None = None

    def encoded(self) -> dict[str, Any]:
        """The form that the journal stores, in which the order of each record's fields never changes."""
        shares = {"shares": list(map(list, self.shares))}
        return shares if self.miss is None else {**shares, "miss": list(self.miss)}

    @classmethod
    def decoded(cls, stored: dict[str, Any]) -> "Charge":
        """Read what `encoded` gave."""
        miss = stored.get("miss")
        return cls([Share(*share) for share in stored["shares"]], Miss(*miss) if miss else None)
