"""What a response's headers say of a call's price: a gateway's figure, the model it used, the tier."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from turnspan._model.records import Reply
from turnspan._read.formats.usage import details_of, dollars

_COST_HEADER = re.compile(r"x-litellm-response-cost|x-([a-z0-9]+-)?cost-usd", re.IGNORECASE)
# LiteLLM puts the provider before a model's name. These sell at the price that the bare name has.
_MAKER = re.compile(r"^(anthropic|gemini|openai|xai)/")


def add_billing_headers(reply: Reply, headers: Any, *, is_streamed: bool = False) -> Reply:
    """Complete a reply from its response's headers, and return it."""
    usage = reply.usage
    # A stream's headers leave before its tokens, so 0 means nothing and its events know better.
    if (cost := _stated_cost(headers)) is not None and not (is_streamed and (usage.cost or not cost)):
        usage.cost = cost
    if usage.input is None and (given := _tokens(headers, "input")) is not None:
        usage.input = given
        usage.output = _tokens(headers, "output") if usage.output is None else usage.output
    _name_served_model(reply, headers)
    reply.service_tier = reply.service_tier or headers.get("x-amzn-bedrock-service-tier")
    if headers.get("x-amzn-bedrock-performanceconfig-latency") == "optimized":
        details_of(usage).has_unknown_charge = True
    return reply


def _tokens(headers: Any, side: str) -> int | None:
    """Bedrock's count, which some models' own replies do not have."""
    text = headers.get(f"x-amzn-bedrock-{side}-token-count") or ""
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else None


def _stated_cost(headers: Any) -> float | None:
    for name in filter(_COST_HEADER.fullmatch, headers):
        with suppress(ValueError):
            cost = dollars(float(headers.get(name)))
            # LiteLLM also says 0 for a model that it cannot price. Its cache is free.
            if cost or "litellm" not in name.lower() or headers.get("x-litellm-cache-key"):
                return cost
    return None


def _name_served_model(reply: Reply, headers: Any) -> None:
    """LiteLLM's reply repeats the name that was asked for, whichever model answered."""
    served = _MAKER.sub("", headers.get("x-litellm-model-name") or "")
    if served.startswith("azure/"):  # the name of a deployment, which need not be its model's
        served = ""
    has_fallen_back = (headers.get("x-litellm-attempted-fallbacks") or "0") != "0"
    if has_fallen_back:
        served = served or headers.get("x-litellm-model-group")
    if served and not re.fullmatch(re.escape(served) + r"(-[\d-]{8,10})?", reply.model or ""):
        reply.model = served
    if has_fallen_back and served and not (details := details_of(reply.usage)).passes:
        details.passes = [(reply.model, replace(reply.usage, details=replace(details)))]
