"""The provider behind a client's base URL."""

from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from turnspan._model.records import Server

# The conventions' well-known names first. Any other server is named after the API that it speaks.
_PROVIDERS = {
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "ai.azure.com": "azure.ai.inference",
    "anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "cohere.ai": "cohere",
    "cohere.com": "cohere",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "perplexity.ai": "perplexity",
    "x.ai": "x_ai",
    "cerebras.ai": "cerebras",
    "dashscope.aliyuncs.com": "dashscope",
    "dashscope-intl.aliyuncs.com": "dashscope",
    "fireworks.ai": "fireworks",
    "huggingface.co": "huggingface",
    "moonshot.ai": "moonshot_ai",
    "moonshot.cn": "moonshot_ai",
    "openrouter.ai": "openrouter",
    "together.ai": "together",
    "together.xyz": "together",
}
_BY_CLIENT = {"AzureOpenAI": "azure.ai.openai", "Bedrock": "aws.bedrock", "Vertex": "gcp.vertex_ai"}


_latest: list[tuple[object, type | None, Server]] = [(None, None, Server())]


def server_of(library: str, client: Any) -> Server:
    """Printing a URL is slow, and most programs have one client."""
    url, kind, server = _latest[0]
    if client.base_url is not url or client.__class__ is not kind:
        server = _server_at(library, client.__class__, str(client.base_url))
        _latest[0] = (client.base_url, client.__class__, server)
    return server


@lru_cache(maxsize=256)
def _server_at(library: str, client_class: type, base_url: str) -> Server:
    parts = urlsplit(base_url)
    host = parts.hostname or ""
    class_names = " ".join(kind.__name__ for kind in client_class.__mro__)
    by_client = (name for mark, name in _BY_CLIENT.items() if mark in class_names)
    by_host = (
        name for domain, name in _PROVIDERS.items() if f".{host}".endswith((f".{domain}", f"-{domain}"))
    )
    provider = next(by_client, None) or next(
        by_host, "aws.bedrock" if host.startswith("bedrock") else library
    )
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return Server(provider, host or None, port, f"{parts.scheme}://{host}{parts.path}")
