"""The price of a model call, worked out offline."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from turnspan._model.records import Usage

PRICE_KEYS = ("input", "output", "cache_read", "cache_write")
_TABLE_KEYS = (*PRICE_KEYS, "cache_write_1h", "output_reasoning")
# Some prices change with the time of day.
_REFRESH_SECONDS = 900


@dataclass(slots=True, frozen=True)
class Rates:
    """USD for a million tokens. A missing special rate falls back to the ordinary one."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    output_reasoning: float | None = None
    request: float = 0.0  # USD for each call

    def cost(self, usage: Usage) -> float:
        total_in, total_out = usage.input or 0, usage.output or 0
        read = min(usage.cache_read or 0, total_in)
        written = min(usage.cache_write or 0, total_in - read)
        write_rate = self.input if self.cache_write is None else self.cache_write
        millionths = (
            (total_in - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * write_rate
            + total_out * self.output
        )
        if self.cache_write_1h is not None:
            millionths += min(usage.cache_write_1h or 0, written) * (self.cache_write_1h - write_rate)
        if self.output_reasoning is not None:
            millionths += min(usage.reasoning or 0, total_out) * (self.output_reasoning - self.output)
        return round(millionths / 1e6 + self.request, 12)


def own_rates(models: tuple[str | None, ...], own_prices: Mapping[str, Rates]) -> Rates | None:
    """The user's rates for one of these models: by its exact name, else by a pattern."""
    if not own_prices:
        return None
    named = [model for model in models if model]
    exact = (own_prices[model] for model in named if model in own_prices)
    matched = (rates for key, rates in own_prices.items() for model in named if fnmatchcase(model, key))
    return next(exact, None) or next(matched, None)


def call_cost(
    usage: Usage,
    models: tuple[str | None, ...],
    own_prices: Mapping[str, Rates],
    url: str | None = None,
    service_tier: str | None = None,
) -> float | None:
    """The provider's figure, else the user's prices, else the bundled table, else None."""
    if usage.cost is not None:
        return usage.cost
    if usage.input is None or usage.output is None:
        return None
    if (rates := own_rates(models, own_prices)) is not None:
        return rates.cost(usage)
    period = int(time.time() // _REFRESH_SECONDS)
    for model in models:
        for start, rates in _table_tiers(model, url, service_tier, period) if model else ():
            if usage.input > start:
                return rates.cost(usage)
    return None


@lru_cache(maxsize=512)
def _table_tiers(model: str, url: str | None, tier: str | None, period: int) -> list[tuple[int, Rates]]:
    """Rates by the input size above which they hold, highest first.

    genai-prices finds the model. Its own arithmetic takes longer than the rest of a turn, so only
    its rates are kept; a test holds the two together.
    """
    import genai_prices

    context = {"service_tier": tier} if tier and tier not in ("default", "standard", "auto") else None
    lookups: list[dict[str, Any]] = [{"provider_api_url": url}, {}] if url else [{}]
    for lookup in lookups:
        try:
            usage = genai_prices.Usage(input_tokens=1, output_tokens=1)
            price = genai_prices.calc_price(usage, model, price_context=context, **lookup).model_price
        except LookupError:
            continue
        listed = {key: rate for key in _TABLE_KEYS if (rate := getattr(price, f"{key}_mtok")) is not None}
        request = float(getattr(price, "requests_kcount", None) or 0) / 1000
        starts = {-1, *(step.start for rate in listed.values() for step in getattr(rate, "tiers", ()))}
        return [
            (start, Rates(request=request, **{key: _rate_above(rate, start) for key, rate in listed.items()}))
            for start in sorted(starts, reverse=True)
        ]
    return []


def _rate_above(rate: Any, start: int) -> float:
    reached = [step.price for step in getattr(rate, "tiers", ()) if step.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
