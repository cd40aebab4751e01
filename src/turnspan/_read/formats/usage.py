"""Token counts, reported costs, and whatever else in a reply bears on its price."""

import re
from collections.abc import Sequence
from typing import Any

from turnspan._model.records import BillDetails, Usage
from turnspan._read.formats.gemini_content import camel
from turnspan._read.formats.wire import Body, count, dicts, mapping, sequence, string

_COST_KEYS = frozenset({"cost", "cost_in_usd_ticks", "estimated_cost", "pydantic_ai_gateway"})
_TICKS_PER_USD = 1e10
_MOST_DOLLARS = 1e12
# A response's calls of tools, by their fee's unit in the table. One that is in neither list may have any fee.
_HOSTED_TOOLS = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}
_FREE_CALL = re.compile(
    r"(apply_patch|computer|custom_tool|function|local_shell|mcp|multi_agent|shell|tool_search)_call"
)
_LISTED_LIFETIMES = ("ttl_30m_tokens", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_FREE_SERVER_TOOLS = ("web_fetch_requests", "tool_search_requests")
_UNLISTED_FEES = ("num_search_queries", "num_sources_used", "server_tool_use_details")
_GOOGLE_KINDS = {"AUDIO": "audio", "DOCUMENT": "image", "IMAGE": "image", "VIDEO": "video"}
_GOOGLE_UNITS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_PREMIUM_BY_GEO = {"global": 1.0, "not_available": 1.0, "us": 1.1}


def openai_usage(reply: Body) -> Usage:
    """The usage of a reply from Chat Completions, the Responses API or a server that imitates them."""
    reported = reply.get("usage") or mapping(reply.get("x_groq")).get("usage")
    model = string(reply.get("model")) or ""
    usage = _counts(reported, hides_thinking="gemini" in model)
    if "output" in reply:
        _add_hosted_tools(usage, dicts(reply["output"]))
    elif "-search-" in model and model.startswith("gpt-"):  # such a model searches on every call
        add_units(usage, "web_searches", 1)
    return usage


def details_of(usage: Usage) -> BillDetails:
    """The usage's details, made now if it had none."""
    usage.details = usage.details or BillDetails()
    return usage.details


def add_units(usage: Usage, unit: str, reported: Any) -> None:
    """Add tokens with a rate of their own, such as audio, or uses of a hosted tool."""
    if number := count(reported):
        units = details_of(usage).units
        units[unit] = units.get(unit, 0) + number


def _add_hosted_tools(usage: Usage, items: list[Body]) -> None:
    for item in items:
        kind = string(item.get("type")) or ""
        if kind in _HOSTED_TOOLS:
            if mapping(item.get("action")).get("type", "search") == "search":  # reading a page is free
                add_units(usage, _HOSTED_TOOLS[kind], 1)
        elif kind.endswith("_call"):
            is_in_container = mapping(item.get("environment")).get("type", "local") != "local"
            if is_in_container or not _FREE_CALL.fullmatch(kind):
                details_of(usage).has_unknown_charge = True


def _add_terms(usage: Usage, reported: Body, writes_by_lifetime: Any) -> None:
    """Note the service tier, and any cache write that is kept for a time which the table has no rate for."""
    if (tier := string(reported.get("service_tier"))) and tier != "standard":
        details_of(usage).tier = tier
    if any(
        count(tokens) for key, tokens in mapping(writes_by_lifetime).items() if key not in _LISTED_LIFETIMES
    ):
        details_of(usage).has_unknown_charge = True


def add_asked_lifetimes(usage: Usage, messages: Sequence[Any]) -> None:
    """Chat Completions says how long a cache write is kept only in the request's messages."""
    if usage.cache_write:
        parts = (part for message in dicts(messages) for part in dicts(message.get("content")))
        if any(
            mapping(part.get("prompt_cache_breakpoint")).get("ttl") not in (None, "30m") for part in parts
        ):
            details_of(usage).has_unknown_charge = True


def dollars(value: Any) -> float | None:
    """The value, if it can be what a call cost."""
    return float(value) if type(value) in (int, float) and 0 <= value < _MOST_DOLLARS else None


def _reported_cost(usage: Body) -> float | None:
    """What the server says that the call cost, in whichever way it says it."""
    if _COST_KEYS.isdisjoint(usage):
        return None
    if (cost := dollars(usage.get("cost"))) is not None:
        if usage.get("is_byok") is not True:
            return cost
        # With the customer's own key, that is only the router's fee.
        upstream = dollars(mapping(usage.get("cost_details")).get("upstream_inference_cost"))
        return None if upstream is None else round(cost + upstream, 12)
    if (ticks := count(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks / _TICKS_PER_USD
    stated = (
        mapping(usage.get("cost")).get("total_cost"),
        usage.get("estimated_cost"),
        mapping(usage.get("pydantic_ai_gateway")).get("cost_estimate"),
    )
    return next((cost for cost in map(dollars, stated) if cost is not None), None)


def _counts(reported: Any, *, hides_thinking: bool = False) -> Usage:
    """Read token counts, under the names of Chat Completions or of the Responses API."""
    usage = mapping(reported)
    if not usage:
        return Usage()
    inputs = mapping(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = mapping(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    cached = inputs.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))
    if not cached:
        others = (usage.get("num_cached_tokens"), usage.get("cached_tokens"))
        cached = others[0] or others[1] or inputs.get("cache_read_input_tokens") or cached
    found = Usage(
        count(usage.get("prompt_tokens", usage.get("input_tokens"))),
        count(usage.get("completion_tokens", usage.get("output_tokens"))),
        count(cached),
        count(inputs.get("cache_write_tokens", usage.get("cache_creation_input_tokens"))),
        count(outputs.get("reasoning_tokens")),
        cost=_reported_cost(usage),
    )
    for side, kinds in (("input", inputs), ("output", outputs)):
        if kinds.get("audio_tokens") or kinds.get("image_tokens"):
            add_units(found, f"{side}_audio_tokens", kinds.get("audio_tokens"))
            add_units(found, f"{side}_image_tokens", kinds.get("image_tokens"))
    lifetimes = mapping(
        inputs.get("cache_write_tokens_details") or inputs.get("cache_creation_token_details")
    )
    found.cache_write_1h = count(lifetimes.get("ephemeral_1h_input_tokens"))
    _add_terms(found, usage, lifetimes)
    if any(map(usage.get, _UNLISTED_FEES)):  # the table has no price for these
        details_of(found).has_unknown_charge = True
    total = count(usage.get("total_tokens"))
    if total is not None and found.input is not None and found.output is not None:
        # Gemini and xAI count thinking in the total, and leave it out of the output.
        hidden = total - found.input - found.output
        if hidden > 0 and (hidden == found.reasoning or hides_thinking):
            found.output, found.reasoning = found.output + hidden, hidden
    return found


def anthropic_usage(reply: Body) -> Usage:
    """The usage of a reply from the Messages API."""
    reported = mapping(reply.get("usage"))
    usage = _anthropic_pass(reported, reported)
    usage.cost = _reported_cost(reported)
    _add_terms(usage, reported, reported.get("cache_creation"))
    for tool, uses in mapping(reported.get("server_tool_use")).items():
        if tool == "web_search_requests":
            add_units(usage, "web_searches", uses)
        elif uses and tool not in _FREE_SERVER_TOOLS:
            details_of(usage).has_unknown_charge = True
    if iterations := reported.get("iterations"):
        _add_iterations(usage, reported, dicts(iterations))
    return usage


def _anthropic_pass(counts: Body, terms: Body) -> Usage:
    """The usage of one pass of a model. `terms` gives the speed and the region, which affect its price."""
    usage = _anthropic_counts(counts)
    speed, geo = string(terms.get("speed")), string(terms.get("inference_geo"))
    if speed and speed != "standard" and counts.get("type") != "advisor_message":
        details_of(usage).speed = speed
    if geo and (premium := _PREMIUM_BY_GEO.get(geo)) != 1.0:
        details = details_of(usage)
        details.token_factor, details.has_unknown_charge = premium or 1.0, premium is None
    return usage


def _add_iterations(usage: Usage, reported: Body, iterations: list[Body]) -> None:
    """Count every pass. The reply's own counts leave out compactions, advisors and models that declined."""
    kinds = [each.get("type") for each in iterations]
    passes = [(string(each.get("model")), _anthropic_pass(each, reported)) for each in iterations]
    if all(kind == "message" for kind in kinds):
        # The totals are right, but each pass is priced apart, since long prompts have a higher rate.
        if len(passes) > 1 and sum(each.input or 0 for _, each in passes) == usage.input:
            details_of(usage).passes = passes
        return
    if "message" not in kinds and "fallback_message" not in kinds:
        passes.append((None, _anthropic_pass(reported, reported)))
    details, is_cut_short = details_of(usage), usage.output is None
    details.passes = passes
    for name in ("input", "output", "cache_read", "cache_write", "cache_write_1h"):
        if counts := [number for _, each in passes if (number := getattr(each, name)) is not None]:
            setattr(usage, name, sum(counts))
    if is_cut_short:
        usage.output = None
    # A model that declined with no output may or may not be billed, and the reply does not say which.
    if "fallback_message" in kinds and any(each.output == 0 for _, each in passes[:-1]):
        details.has_unknown_charge = True


def _anthropic_counts(usage: Body) -> Usage:
    fresh = count(usage.get("input_tokens"))
    read = count(usage.get("cache_read_input_tokens"))
    written = count(usage.get("cache_creation_input_tokens"))
    return Usage(
        None if fresh is None else fresh + (read or 0) + (written or 0),
        count(usage.get("output_tokens")),
        read,
        written,
        count(mapping(usage.get("output_tokens_details")).get("thinking_tokens")),
        count(mapping(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
    )


def with_google_details(usage: Usage, reply: Body) -> Usage:
    """The usage of a reply from Gemini, with its kinds of token, its tier and its searches."""
    reported = camel(reply.get("usageMetadata"))
    for key, unit in _GOOGLE_UNITS.items():
        for share in map(camel, dicts(reported.get(key))):
            if kind := _GOOGLE_KINDS.get(string(share.get("modality")) or ""):
                add_units(usage, unit.format(kind), share.get("tokenCount"))
    tier = string(reported.get("trafficType")) or string(reported.get("serviceTier")) or "standard"
    tier = re.sub("^(on_demand|traffic_type|service_tier)_", "", tier.lower())
    if tier not in ("on_demand", "standard"):
        details_of(usage).tier = tier
    for candidate in map(camel, dicts(reply.get("candidates"))):
        grounding = camel(candidate.get("groundingMetadata"))
        searches = sum(
            len(set(filter(string, sequence(grounding.get(key)))))
            for key in ("webSearchQueries", "imageSearchQueries")
        )
        # The table has no fee for searching Maps, or the customer's own data.
        if grounding.get("retrievalQueries") or any(
            chunk.get("maps") for chunk in map(camel, dicts(grounding.get("groundingChunks")))
        ):
            details_of(usage).has_unknown_charge = True
        # Before Gemini 3, the fee was for the prompt, however many searches it took.
        is_by_prompt = re.search(r"gemini-[12]\.", string(reply.get("modelVersion")) or "")
        add_units(usage, "web_searches", min(searches, 1) if is_by_prompt else searches)
    return usage
