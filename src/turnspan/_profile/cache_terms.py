"""What a request asks of the prompt cache, and what a reply says about a miss."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from turnspan._model.charges import MissCause
from turnspan._read.formats.wire import dicts, mapping, string

# The parameters, under each API's names, that become part of the prompt or choose which cache is asked.
SETTINGS = frozenset(
    {
        *("tool_choice", "parallel_tool_calls", "toolConfig"),
        *("thinking", "reasoning", "reasoning_effort", "additionalModelRequestFields"),
        *("response_format", "text", "verbosity", "output_config", "output_format", "outputConfig"),
        *("service_tier", "serviceTier", "speed", "prompt_cache_key", "cachedContent"),
    }
)
_LIFETIMES = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200, "24h": 86_400}
_LAST_MESSAGES = 3  # a marker that caches the conversation is in one of these
_DIAGNOSES: dict[str | None, MissCause] = {
    "model_changed": "model",
    "tools_changed": "tools",
    "system_changed": "system",
    "messages_changed": "history",
    "context_compacted": "history",
    "prompt_cache_key_changed": "settings",
    "text_format_changed": "settings",
    "reasoning_effort_changed": "settings",
    "verbosity_changed": "settings",
    "service_tier_changed": "settings",
    # OpenAI's "input_changed" is left out, since it does not tell the system prompt from the history.
}


class CacheTerms(NamedTuple):
    """What a request's parameters and markers mean for the cache."""

    settings: int = 0  # a hash, which is stable within this process
    is_marked: bool = False  # it asks for the conversation to be cached, and not only the prompt or the tools
    lifetime: int | None = None  # in seconds, if it names one


def terms_of(parameters: Mapping[str, Any], items: Sequence[Any] = ()) -> CacheTerms:
    """Read a request's parameters, and its messages in wire form if they are at hand."""
    marker = parameters.get("cache_control")
    for item in items[-_LAST_MESSAGES:]:
        for block in dicts(mapping(item).get("content")):
            marker = block.get("cache_control") or block.get("cachePoint") or marker
    named = mapping(marker or parameters.get("prompt_cache_options")).get("ttl")
    lifetime = _LIFETIMES.get(string(named or parameters.get("prompt_cache_retention")) or "")
    settings = [(name, parameters[name]) for name in sorted(SETTINGS.intersection(parameters))]
    return CacheTerms(hash(repr(settings)), bool(marker), lifetime)


def diagnosis_in(reply: Any) -> MissCause | None:
    """The cause that a reply's body names. A provider gives one only if the program asked for it."""
    body = mapping(reply)
    if anthropic := body.get("diagnostics"):
        return _DIAGNOSES.get(string(mapping(mapping(anthropic).get("cache_miss_reason")).get("type")))
    return _DIAGNOSES.get(string(mapping(body.get("prompt_cache_diagnostics")).get("reason")))
