"""Telling that a request which no wire format reads is billed all the same.

Whatever a model's client posts, or a model's host is sent, counts unless its path is known to be free. So an
endpoint that is newer than this list is counted too.
"""

import dataclasses
import re

from turnspan._model.records import UNREAD_CALL, UNREAD_JOB, Request, Server, Usage
from turnspan._read.formats import gemini
from turnspan._read.formats.billed_calls import usage_only_format
from turnspan._read.formats.usage import anthropic_usage, details_of, openai_usage
from turnspan._read.formats.wire import Body, mapping
from turnspan._read.formats.wire_format import Paths, WireFormat

_MODEL_HOST = re.compile(
    r"https?://(?:"
    r"(?:[\w-]+\.)?api\.(?:openai\.com|anthropic\.com|cohere\.(?:ai|com)|deepseek\.com|groq\.com|mistral\.ai"
    r"|perplexity\.ai|x\.ai|cerebras\.ai|fireworks\.ai|moonshot\.(?:ai|cn)|together\.(?:ai|xyz))"
    r"|[\w.-]+\.(?:openai|ai)\.azure\.com|[\w.-]*bedrock-(?:agent-runtime|runtime|mantle)[\w.-]*\.(?:com|aws)"
    r"|(?:generativelanguage|[\w-]*aiplatform[\w.]*)\.googleapis\.com|dashscope[\w-]*\.aliyuncs\.com"
    r"|openrouter\.ai|router\.huggingface\.co"
    r")(?:[:/]|$)"
)
# boto3 does not name the service in its User-Agent, but these paths are Bedrock's on any host.
_BEDROCK_PATH = re.compile(
    r"/(?:agents/\w+/agentAliases/\w+/sessions/[^/]+/text|flows/[^/]+/aliases/[^/]+|retrieveAndGenerate\w*"
    r"|model/[^/]+/(?:invoke|converse)[\w-]*|model-invocation-job|async-invoke)(?:$|\?)"
)
_MODEL_CLIENTS = ("mistral-client-python", "google-genai-sdk", "cohere/", "ollama-python")

_FREE = re.compile(
    # Whatever is done to these things:
    r"/(?:files|uploads?|vector_stores|fileSearchStores|containers|assistants|threads|evals|vaults|skills"
    r"|(?:memory|history)_stores|environments|libraries|datasets|prompts|connectors|tunnels|user_profiles"
    r"|webhooks|webhook_endpoints|organizations?|api-keys|keys|service-accounts|o?auth|chatkit"
    r"|observability|telemetry|traces|logs|metrics|mcp|api/blobs)(?:[/:]|$)"
    # These acts:
    r"|[/:](?:cancel|delete|archive|pause|unpause|resume|close|hangup|reject|validate|check-api-key"
    r"|count[_-]?[tT]okens|computeTokens|input_tokens|(?:de)?tokenize|moderations|fetchPredictOperation"
    r"|client_secrets|auth_tokens|realtime/\w*sessions|api/(?:show|pull|push|create|copy)|models"
    r"|chat/completions/[^/]+|agents(?:/agent_\w+)?|conversations(?:/[^/]+(?:/items)?)?)$"
)
_RUNS_A_MODEL = re.compile(r"/(?:runs|submit_tool_outputs)$")  # of a thread or an eval, which are free
_JOB = re.compile(
    r"(?i)batch|/(?:audio|images|videos|ocr|fine_tuning|classif\w+|guardrail|retrieve|cachedContents)(?:/|$)"
    r"|embed|rerank|-job$|jobs$|LongRunning$"
)
_ID = re.compile(
    r"(?:(?<=/sessions/)|(?<=/conversations/)|(?<=/projects/))[^/:]+|(?<=/)(?!v\d\w{0,6}/)[^/:]*\d[^/:]*"
)


def is_model_endpoint(url: str) -> bool:
    """Whether a URL is known to be a model provider's."""
    return bool(_MODEL_HOST.match(url) or _BEDROCK_PATH.search(url))


def is_model_client(user_agent: str) -> bool:
    """Whether a User-Agent header is that of a provider's own client."""
    return any(name in user_agent for name in _MODEL_CLIENTS)


def format_of_unread(url: str, body: Body) -> WireFormat | None:
    """The format that counts a POST to a model's provider. None if it is known to be free."""
    path = _path_of(url)
    # OpenAI's conversations only store messages. Mistral's take `inputs`, and answer them.
    answers = "/conversations" in path and ("inputs" in body or "tool_confirmations" in body)
    if _FREE.search(path) and not (answers or _RUNS_A_MODEL.search(path)):
        return None
    return _JOB_FORMAT if _JOB.search(path) else _CALL_FORMAT


def endpoint_of(url: str) -> str:
    """The URL's path with `*` for its ids, which names the same endpoint in every call."""
    return _ID.sub("*", _path_of(url))


def _path_of(url: str) -> str:
    return "/" + re.sub(r"^\w+://[^/]*", "", url.partition("?")[0]).strip("/")


def _usage(reply: Body) -> Usage:
    """The token counts in a reply, if they have a usual shape."""
    if "usageMetadata" in reply:
        usage = gemini.FORMAT.read_reply(reply).usage
    elif "cache_read_input_tokens" in mapping(reply.get("usage")):
        usage = anthropic_usage(reply)
    else:
        usage = openai_usage(reply)
    if not (usage.input or usage.output):
        return Usage(cost=usage.cost or None)  # work that has only been queued reports zeros
    details_of(usage).has_unknown_charge = True  # a model's rates for chat may not hold at this endpoint
    return usage


def _format(operation: str) -> WireFormat:
    plain = usage_only_format(operation, "openai", Paths(), "", _usage)

    def read_request(url: str, body: Body, server: Server) -> Request:
        request = plain.read_request(url, body, server)
        request.sampling["url.template"] = endpoint_of(url)
        return request

    return dataclasses.replace(plain, read_request=read_request)


_CALL_FORMAT, _JOB_FORMAT = _format(UNREAD_CALL), _format(UNREAD_JOB)
