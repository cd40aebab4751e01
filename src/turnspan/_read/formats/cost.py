"""The price of a model call, worked out offline."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

from turnspan._model.charges import PaidRates
from turnspan._model.records import BillDetails, Usage
from turnspan._read.formats.price_list import Listing, Route, find_listing

PRICE_KEYS = ("input", "output", "cache_read", "cache_write")
_TABLE_KEYS = (*PRICE_KEYS, "cache_write_1h", "output_reasoning")
_FEE_UNITS = ("web_searches", "storage_searches")  # priced by the thousand
_NO_DETAILS = BillDetails()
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
        return round(sum(map(mul, usage.by_rate(), self.for_each_kind(usage))) / 1e6 + self.request, 12)

    def for_each_kind(self, usage: Usage) -> tuple[float, float, float, float]:
        """The mean rate for each count of `Usage.by_rate`."""
        _, _, written, output = usage.by_rate()
        write_rate, output_rate = self.input if self.cache_write is None else self.cache_write, self.output
        if self.cache_write_1h is not None and written:
            write_rate += min((usage.cache_write_1h or 0) / written, 1) * (self.cache_write_1h - write_rate)
        if self.output_reasoning is not None and output:
            output_rate += min((usage.reasoning or 0) / output, 1) * (self.output_reasoning - output_rate)
        return self.input, self.input if self.cache_read is None else self.cache_read, write_rate, output_rate


# How the kinds of token usually compare, for a call that has a cost and whose model has no rates.
_USUAL_RATES = Rates(input=1, output=4, cache_read=0.1, cache_write=1.25)


def own_rates(models: tuple[str | None, ...], own_prices: Mapping[str, Rates]) -> Rates | None:
    """The user's rates for one of these models: by its exact name, else by a pattern."""
    if not own_prices:
        return None
    named = [model for model in models if model]
    exact = (own_prices[model] for model in named if model in own_prices)
    matched = (rates for key, rates in own_prices.items() for model in named if fnmatchcase(model, key))
    return next(exact, None) or next(matched, None)


def needs_table(usage: Usage, models: tuple[str | None, ...], own_prices: Mapping[str, Rates]) -> bool:
    """Whether the call has a part that neither the provider nor the user has put a price on."""
    if usage.cost is not None or usage.input is None:
        return False
    if own_rates(models, own_prices) is None:
        return True
    details = usage.details or _NO_DETAILS
    return any(unit in _FEE_UNITS for unit in details.units) or any(
        model and own_rates((model,), own_prices) is None for model, _ in details.passes
    )


class KnownCost(NamedTuple):
    """The cost of the parts of a call that have a price, and whether every part has one."""

    usd: float
    is_whole: bool


_UNKNOWN = KnownCost(0.0, False)


def call_cost(
    usage: Usage,
    models: tuple[str | None, ...],
    own_prices: Mapping[str, Rates],
    url: str | None = None,
    service_tier: str | None = None,
    provider: str | None = None,
) -> float | None:
    """The provider's figure, else by the user's prices, else by the table. None if any part has no price."""
    usd, is_whole = known_cost(usage, models, own_prices, url, service_tier, provider)
    return usd if is_whole else None


def known_cost(
    usage: Usage,
    models: tuple[str | None, ...],
    own_prices: Mapping[str, Rates],
    url: str | None = None,
    service_tier: str | None = None,
    provider: str | None = None,
) -> KnownCost:
    """Like `call_cost`, but gives a partial cost too, since a budget must count all that it can."""
    if usage.cost is not None:
        return KnownCost(usage.cost, True)
    if (details := usage.details) is None:
        return _token_cost(usage, models, own_prices, Route(url, provider, service_tier))
    route = Route(url, provider, details.tier or service_tier)
    parts = [_fee(unit, uses, models, route) for unit, uses in details.units.items() if unit in _FEE_UNITS]
    for model, used in details.passes or [(None, usage)]:
        # A lone pass is a fallback's, so the price of the model that was asked for does not hold.
        is_as_asked = model is None or (model in models and len(details.passes) > 1)
        its_models = models if is_as_asked else (model,)
        its_route = route._replace(speed=(used.details or _NO_DETAILS).speed)
        parts.append(_token_cost(used, its_models, own_prices, its_route))
    is_whole = all(part.is_whole for part in parts) and not details.has_unknown_charge
    return KnownCost(round(sum(part.usd for part in parts), 12), is_whole and usage.output is not None)


def paid_rates(
    usage: Usage,
    usd: float,
    models: tuple[str | None, ...],
    own_prices: Mapping[str, Rates],
    url: str | None = None,
    service_tier: str | None = None,
    provider: str | None = None,
) -> PaidRates:
    """The model's rates, scaled so that the call comes to `usd`, whoever worked that out."""
    details = usage.details or _NO_DETAILS
    route = Route(url, provider, details.tier or service_tier)
    rates = own_rates(models, own_prices)
    if rates is None and (found := _listed(models, route, _period())) is not None:
        rates = next(rates for start, rates in found[1] if (usage.input or 0) > start)
    is_estimate = rates is None or not (rates.input or rates.output)
    rates = _USUAL_RATES if rates is None or is_estimate else rates
    fees = rates.request
    for unit, uses in details.units.items():
        fees += _fee(unit, uses, models, route).usd if unit in _FEE_UNITS else 0
    full, read, write, output = listed = rates.for_each_kind(usage)
    if not (millionths := sum(map(mul, usage.by_rate(), listed))) or fees > usd:
        return PaidRates(0.0, 0.0, 0.0, 0.0, usd)
    scale = (usd - fees) / millionths
    return PaidRates(full * scale, read * scale, write * scale, output * scale, fees, is_estimate)


def _token_cost(
    usage: Usage, models: tuple[str | None, ...], own_prices: Mapping[str, Rates], route: Route
) -> KnownCost:
    if usage.input is None or usage.output is None:
        return _UNKNOWN
    if (rates := own_rates(models, own_prices)) is not None:
        return KnownCost(rates.cost(usage), True)
    if (found := _listed(models, route, _period())) is None:
        return _UNKNOWN
    listing, steps = found
    rates = next(rates for start, rates in steps if usage.input > start)
    usd = rates.cost(usage)
    is_whole = listing.is_exact and not (usage.cache_write_1h and rates.cache_write_1h is None)
    if (details := usage.details) is not None:
        if kinds := {unit: tokens for unit, tokens in details.units.items() if unit not in _FEE_UNITS}:
            by_kind = listing.cost_by_kind(usage, kinds)
            usd, is_whole = usd if by_kind is None else by_kind, is_whole and by_kind is not None
        usd *= details.token_factor
    return KnownCost(round(usd * listing.premium, 12), is_whole)


def _fee(unit: str, uses: int, models: tuple[str | None, ...], route: Route) -> KnownCost:
    found = _listed(models, route, _period())
    rate = None if found is None else getattr(found[0].price, f"{unit}_kcount", None)
    return _UNKNOWN if rate is None else KnownCost(_rate_above(rate, -1) * uses / 1000, True)


def _period() -> int:
    return int(time.time() // _REFRESH_SECONDS)


@lru_cache(maxsize=512)
def _listed(
    models: tuple[str | None, ...], route: Route, period: int
) -> tuple[Listing, list[tuple[int, Rates]]] | None:
    """The first model that the table has, and its rates for each range of input size, largest first.

    genai-prices' own arithmetic takes longer than the rest of a turn, so for an ordinary call only its
    rates are used. A test checks that both give the same cost.
    """
    if (listing := find_listing(models, route)) is None:
        return None
    price = listing.price
    listed = {key: rate for key in _TABLE_KEYS if (rate := getattr(price, f"{key}_mtok")) is not None}
    request = float(getattr(price, "requests_kcount", None) or 0) / 1000
    starts = {-1, *(step.start for rate in listed.values() for step in getattr(rate, "tiers", ()))}
    return listing, [
        (start, Rates(request=request, **{key: _rate_above(rate, start) for key, rate in listed.items()}))
        for start in sorted(starts, reverse=True)
    ]


def _rate_above(rate: Any, start: int) -> float:
    reached = [step.price for step in getattr(rate, "tiers", ()) if step.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
