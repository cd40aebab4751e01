"""Finding a model in genai-prices' table, under the provider that really bills for it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from turnspan._model.records import Usage

# `Server.provider` as the table spells it. "openai" and "anthropic" may only name the API that is spoken.
_SELLERS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "moonshot_ai": "moonshotai",
    "x_ai": "x-ai",
    **{name: name for name in ("cerebras", "cohere", "deepseek", "fireworks", "groq", "together")},
}
# Only these makers sell their models, so any other server that offers one is a gateway at their price.
# Open weights are different: anyone may serve them, at any price.
_CLOSED_MAKERS = ("anthropic", "google", "openai", "perplexity", "voyageai", "x-ai")
_OPEN_WEIGHTS = re.compile(r"gpt-oss|gemma|\.gguf$|distill|\d+b\b", re.IGNORECASE)
_HOSTED_NAME = re.compile(r"[a-z-]+-(latest|\d{4})|deepseek-(chat|reasoner)")
_ORDINARY_TIERS = ("auto", "default", "on_demand", "standard", "unspecified")
_REGIONAL_PREMIUM = 1.1


class _Regions(NamedTuple):
    """A seller's regional hosts, and the models that are known to cost the same there, or a tenth more."""

    hosts: str
    same: str
    dearer: str


# The table's rates are for global hosts. A model that matches neither pattern has no known price in a region.
_REGIONS = (
    _Regions(
        r"(?!global-).+-aiplatform\.googleapis\.com|aiplatform\..+\.rep\.googleapis\.com",
        same=r"claude-(3|4-|\w+-4-[01]$)|gemini-([12]\.|embedding|live-2|flash-1|pro)|codestral|llama-4|mistral",
        dearer=r"claude-|gemini-4",
    ),
    _Regions(
        r"(ae|au|eu|in|jp|us)\.api\.openai\.com",
        same=r"(ft:)?gpt-([34]|5(\.[123])?(-|$))|o[134]|text-embedding-(3|ada)",
        dearer=r"gpt-(5\.[4-9]|6)",
    ),
    _Regions(r"api\.(eu|us)\.mistral\.ai", same="$", dearer="."),
    _Regions(r".+\.api\.(openai\.com|x\.ai)|api\..+\.mistral\.ai", same="$", dearer="$"),
)


class Route(NamedTuple):
    """Where a call went, with the service tier and speed that affect its price."""

    url: str | None
    provider: str | None
    tier: str | None = None
    speed: str | None = None


class Listing(NamedTuple):
    """A model's entry in the table."""

    price: Any  # a `genai_prices.types.ModelPrice`
    seller: str
    is_exact: (
        bool  # False if the call's tier, speed or region is not listed, so that these are ordinary rates
    )
    premium: float  # what the call's region multiplies the price of its tokens by
    context_window: int | None

    def cost_by_kind(self, usage: Usage, kinds: dict[str, int]) -> float | None:
        """The cost of tokens of which some are audio or images. None if the table cannot tell."""
        import genai_prices

        for kind in kinds:
            # Google lists a rate for audio only where it differs.
            is_dearer = "audio" in kind and self.seller != "google"
            if is_dearer and getattr(self.price, kind.replace("_tokens", "_mtok"), None) is None:
                return None
        counts = {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cache_read_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
            **kinds,
        }
        try:
            given = genai_prices.Usage(**{key: number for key, number in counts.items() if number})
            return float(self.price.calc_price(given)["total_price"])
        except ValueError:  # the counts contradict each other, or do not say which kind was cached
            return None


def find_listing(models: tuple[str | None, ...], route: Route) -> Listing | None:
    """The entry of the first of these models that the table has for this route."""
    if route.provider == "ollama":
        return None
    named = list(filter(None, models))
    if route.provider != "aws.bedrock":  # a Bedrock profile's name need not resemble its model's
        # A router or a local server may answer with another model than was asked for.
        named = [model for model in named if _are_one_model(model, named[0])]
    for model in named:
        name = model.rpartition("/")[2] if model.startswith(("arn:", "models/")) else model
        for lookup, is_guess in _lookups(route):
            found = _look_up(name, lookup, None)
            if found is None or (is_guess and not _is_sold_by_maker_alone(name, found.provider.id)):
                continue
            if not _is_priced_by_tokens(found.model_price):
                return None
            price, terms, is_exact = found.model_price, {}, True
            for key, value in _terms(route):
                terms[key] = value
                before, price = price, _look_up(name, lookup, terms).model_price
                is_exact &= price != before
            premium = _premium(route.url, found.model.id)
            is_exact &= premium is not None
            return Listing(price, found.provider.id, is_exact, premium or 1.0, found.model.context_window)
    return None


@lru_cache(maxsize=512)
def context_window(models: tuple[str | None, ...], url: str | None, provider: str | None) -> int | None:
    """How many tokens a model can be sent, if the table says."""
    listing = find_listing(models, Route(url, provider))
    return None if listing is None else listing.context_window


def _premium(url: str | None, listed_model: str) -> float | None:
    """What a host's region multiplies a model's rates by, or None if that is not known."""
    host = urlsplit(url or "").hostname or ""
    regions = next((each for each in _REGIONS if re.fullmatch(each.hosts, host)), None)
    if regions is None or re.match(regions.same, listed_model):
        return 1.0
    return _REGIONAL_PREMIUM if re.match(regions.dearer, listed_model) else None


def _are_one_model(one: str, other: str) -> bool:
    """Whether two names differ only as an alias does from a dated or a prefixed name."""
    stems = (re.sub(r".*/|-latest$|[:@].*", "", name.lower()) for name in (one, other))
    shorter, longer = sorted(stems, key=len)
    return shorter in longer


def _lookups(route: Route) -> Iterator[tuple[dict[str, str], bool]]:
    """Ways to name the seller, best first, each with whether it is a guess from the model's name."""
    if route.url:
        yield {"provider_api_url": route.url}, False
    if (seller := _SELLERS.get(route.provider or "")) is not None:
        # Google's own hosts matched by URL above. Any other host may only be using Google's format.
        yield {"provider_id": seller}, seller == "google" and route.url is not None
    if seller != "aws":  # AWS's regional prices are above the makers' own
        yield {}, route.url is not None
        yield {"provider_id": "openai"}, True  # the table does not know its embedding models by name alone


def _terms(route: Route) -> Iterator[tuple[str, str]]:
    if route.tier and route.tier not in _ORDINARY_TIERS:
        yield "processing" if route.tier == "batch" else "service_tier", route.tier
    if route.speed is not None:
        yield "speed", route.speed


def _look_up(model: str, lookup: dict[str, Any], terms: dict[str, str] | None) -> Any:
    import genai_prices

    try:
        usage = genai_prices.Usage(input_tokens=1, output_tokens=1)
        return genai_prices.calc_price(usage, model, price_context=terms, **lookup)
    except LookupError:
        return None


def _is_sold_by_maker_alone(model: str, maker: str) -> bool:
    if _OPEN_WEIGHTS.search(model):
        return False
    return maker in _CLOSED_MAKERS or _HOSTED_NAME.fullmatch(model) is not None


def _is_priced_by_tokens(price: Any) -> bool:
    """False for a model that is paid for by the page, the character or the hour. A free one lists nothing."""
    keys = [key for key, rate in vars(price).items() if rate is not None]
    return not keys or any(key.endswith("_mtok") or key == "requests_kcount" for key in keys)
