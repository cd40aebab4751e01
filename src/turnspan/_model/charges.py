"""What a model call was billed for: the share of each source, and any miss of the prompt cache."""

from typing import Literal, NamedTuple

Source = Literal["system", "tools", "user", "assistant", "observation", "output", "other"]
MissCause = Literal["model", "tools", "system", "history", "settings", "expired", "not_requested", "unknown"]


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
