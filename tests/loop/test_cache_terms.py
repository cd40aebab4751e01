"""The cache of Gemini, Bedrock and Ollama, and how a request or a reply speaks of a cache."""

import pytest

from turnspan._model.charges import Miss, PaidRates
from turnspan._model.records import BillDetails, Usage
from turnspan._profile.cache_terms import diagnosis_in, terms_of
from turnspan._profile.misses import Asked, MissFinder

RATES = PaidRates(input=3e-6, cache_read=1e-6, cache_write=4e-6, output=1e-5)


def second_miss(api, model, usages, rates=RATES):
    """Of two calls with different system prompts."""
    finder = MissFinder()
    return [finder.add(Asked(0, api, model, system=at), usage, rates) for at, usage in enumerate(usages)][1]


@pytest.mark.parametrize(
    ("api", "model", "rates", "miss"),
    [
        ("gemini", "gemini-2.5-flash", RATES, Miss("system", 5000, 0.01)),
        ("converse", "us.anthropic.claude-sonnet-4-5-v1:0", RATES, Miss("not_requested", 5000, 0.01)),
        ("converse", "meta.llama3-70b-instruct-v1:0", RATES._replace(cache_read=RATES.input), None),
        ("ollama_chat", "llama3.1", None, None),
    ],
)
def test_a_usage_with_no_cached_count(api, model, rates, miss):
    assert second_miss(api, model, [Usage(5000, 10), Usage(6000, 10)], rates) == miss


def test_the_summed_input_of_a_hosted_search_is_not_a_prompt_to_be_reused():
    searched = Usage(30_000, 10, 20_000, 10_000, details=BillDetails({"web_searches": 2}))
    assert second_miss("messages", "claude-sonnet-4-5", [searched, Usage(15_000, 10, 10_000, 5000)]) is None


@pytest.mark.parametrize(
    ("parameters", "items", "terms"),
    [
        ({"cache_control": {"type": "ephemeral"}}, [], (True, None)),
        ({}, [{"content": [{"text": "Hi"}, {"cachePoint": {"type": "default", "ttl": "1h"}}]}], (True, 3600)),
        ({"prompt_cache_options": {"ttl": "12h"}}, ["Hi"], (False, 43_200)),
        ({"prompt_cache_retention": "24h"}, [], (False, 86_400)),
        ({"cache_control": None, "prompt_cache_options": {"ttl": ["1h"]}}, [{"content": 7}], (False, None)),
    ],
)
def test_what_a_request_asks_of_the_cache(parameters, items, terms):
    assert terms_of(parameters, items)[1:] == terms


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"prompt_cache_diagnostics": {"type": "cache_miss", "reason": "verbosity_changed"}}, "settings"),
        ({"prompt_cache_diagnostics": {"type": "cache_miss", "reason": "input_changed"}}, None),
        ({"diagnostics": {"cache_miss_reason": None}}, None),
        ("text", None),
    ],
)
def test_what_a_reply_says_of_a_miss(reply, cause):
    assert diagnosis_in(reply) == cause
