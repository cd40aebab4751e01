"""Token counts and reported costs, in the two shapes that many servers share."""

import math
from typing import Any

from turnspan._formats.wire import Body, count, mapping, string
from turnspan._model.records import Usage


def openai_usage(reply: Body) -> Usage:
    """The usage of a reply from Chat Completions, the Responses API or a server that imitates them."""
    reported = reply.get("usage") or mapping(reply.get("x_groq")).get("usage")
    return _counts(reported, hides_thinking="gemini" in (string(reply.get("model")) or ""))


def _counts(reported: Any, *, hides_thinking: bool = False) -> Usage:
    """Read token counts, here or from the Responses API, which has them under other names."""
    usage = mapping(reported)
    if not usage:
        return Usage()
    inputs = mapping(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = mapping(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    cached = inputs.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))
    cost = usage.get("cost")
    found = Usage(
        count(usage.get("prompt_tokens", usage.get("input_tokens"))),
        count(usage.get("completion_tokens", usage.get("output_tokens"))),
        count(cached),
        count(inputs.get("cache_write_tokens", usage.get("cache_creation_input_tokens"))),
        count(outputs.get("reasoning_tokens")),
        cost=float(cost)
        if type(cost) in (int, float) and cost is not None and 0 <= cost < math.inf
        else None,
    )
    total = count(usage.get("total_tokens"))
    if total is not None and found.input is not None and found.output is not None:
        # Gemini and xAI count thinking in the total, and leave it out of the output.
        hidden = total - found.input - found.output
        if hidden > 0 and (hidden == found.reasoning or hides_thinking):
            found.output, found.reasoning = found.output + hidden, hidden
    return found


def anthropic_usage(reply: Body) -> Usage:
    """The usage of a reply from the Messages API."""
    usage = mapping(reply.get("usage"))
    fresh = count(usage.get("input_tokens"))
    read, written = (
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
    )
    return Usage(
        None if fresh is None else fresh + (read or 0) + (written or 0),
        count(usage.get("output_tokens")),
        read,
        written,
        count(mapping(usage.get("output_tokens_details")).get("thinking_tokens")),
        count(mapping(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
    )
