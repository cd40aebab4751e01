"""The provider behind a base URL."""

from functools import lru_cache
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
    "aiplatform.us.rep.googleapis.com": "gcp.vertex_ai",
    "aiplatform.eu.rep.googleapis.com": "gcp.vertex_ai",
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
    "ollama.com": "ollama",
    "openrouter.ai": "openrouter",
    "together.ai": "together",
    "together.xyz": "together",
}


@lru_cache(maxsize=256)
def server_at(base_url: str, provider: str | None = None) -> Server:
    """The server at a URL. Unless `provider` is given it is told from the host, and may stay None."""
    parts = urlsplit(base_url)
    host = parts.hostname or ""
    by_host = (
        name for domain, name in _PROVIDERS.items() if f".{host}".endswith((f".{domain}", f"-{domain}"))
    )
    is_bedrock = host.startswith("bedrock") or (".bedrock" in host and host.endswith(".vpce.amazonaws.com"))
    provider = provider or next(by_host, "aws.bedrock" if is_bedrock else None)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return Server(provider, host or None, port, f"{parts.scheme}://{host}{parts.path}")
