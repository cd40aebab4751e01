"""Calls that are billed and are no step of a loop, such as embeddings.

Only the model and the usage are read. What goes in and what comes out is never exported.
"""

import re
from collections.abc import Callable
from urllib.parse import unquote

from turnspan._model.records import RETRIEVALS, Reply, Request, Server, Usage, text_message
from turnspan._read.formats.server_sent_events import FRAMING
from turnspan._read.formats.usage import add_units, details_of, openai_usage, with_google_details
from turnspan._read.formats.wire import Body, count, dicts, error_of, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_MODEL_IN_PATH = re.compile(r"/model/(.+)/invoke|/models/([^/:]+):|/deployments/([^/]+)/")


def _input_only(tokens: object) -> Usage:
    counted = count(tokens)
    return Usage() if counted is None else Usage(counted, 0)


def _openai_embedding_usage(reply: Body) -> Usage:
    usage = openai_usage(reply)
    if usage.input is None:
        usage.input = count(mapping(reply.get("usage")).get("total_tokens"))
    if usage.input is not None:
        usage.output = usage.output or 0
    return usage


def _generated_usage(unit: str) -> Callable[[Body], Usage]:
    """A reader for replies whose output is all of one kind, unless they say otherwise."""

    def read(reply: Body) -> Usage:
        usage = openai_usage(reply)
        if unit not in details_of(usage).units:
            add_units(usage, unit, usage.output)
        return usage

    return read


def _google_usage(reply: Body) -> Usage:
    predictions = dicts(reply.get("predictions"))
    statistics = [mapping(mapping(each.get("embeddings")).get("statistics")) for each in predictions]
    counts = [count(each.get("token_count")) for each in statistics]
    if counts and None not in counts:
        return _input_only(sum(filter(None, counts)))
    reported = mapping(reply.get("usageMetadata"))
    kinds = reported.get("promptTokenDetails") or reported.get("promptTokensDetails")
    usage = _input_only(reported.get("promptTokenCount"))
    return with_google_details(usage, {"usageMetadata": {"promptTokensDetails": kinds}})


def _cohere_usage(reply: Body) -> Usage:
    billed = mapping(mapping(reply.get("meta")).get("billed_units"))
    if not billed:
        return _openai_embedding_usage(reply)
    usage = _input_only(billed.get("input_tokens"))
    if any(billed.get(unit) for unit in ("images", "image_tokens", "search_units")):
        details_of(usage).has_unknown_charge = True  # the table has only the rate for text
    return usage


def _ollama_usage(reply: Body) -> Usage:
    return _input_only(reply.get("prompt_eval_count"))


def _bedrock_usage(reply: Body) -> Usage:
    return _input_only(reply.get("inputTextTokenCount"))


class _UsageEvent:
    """Keeps only the usage and any error from a stream of images or audio."""

    def __init__(self) -> None:
        self._body: Body = {}

    @property
    def complete(self) -> bool:
        return bool(self._body)

    def add(self, event: Body) -> bool:
        self._body.update({key: event[key] for key in ("usage", "usageMetadata", "error") if event.get(key)})
        return False

    def body(self) -> Body:
        return self._body


def usage_only_format(
    operation: str, provider: str, paths: Paths, body_keys: str, read_usage: Callable[[Body], Usage]
) -> WireFormat:
    """The format of a call whose request has one of `body_keys`, and a model in its body or path."""
    keys = body_keys.split()
    needs_model = "model" not in paths.pattern.pattern

    def is_request(body: Body) -> bool:
        has_model = not needs_model or type(body.get("model")) is str
        return has_model and any(key in body for key in keys)

    def read_request(url: str, body: Body, server: Server) -> Request:
        found = _MODEL_IN_PATH.search(url.partition("?")[0])
        in_path = None if found is None else unquote(next(filter(None, found.groups())))
        model = (string(body.get("model")) or in_path) if needs_model else in_path
        query = body if operation in RETRIEVALS else None
        return Request(operation, model, (), lambda _: text_message("user", ""), server, query=query)

    def read_reply(body: Body) -> Reply:
        reply = Reply(
            [], string(body.get("id")), string(body.get("model")), usage=read_usage(body), wire=body
        )
        reply.service_tier, reply.error = string(body.get("service_tier")), error_of(body)
        return reply

    return WireFormat(
        api_names=(operation,),
        provider=provider,
        key_variable=None,
        paths=paths,
        is_request=is_request,
        read_request=read_request,
        is_reply=lambda _: False,  # what an `llm` function returns is a step of the loop
        read_reply=read_reply,
        framing=FRAMING,
        accumulator=_UsageEvent,
        write_stream=lambda *_: iter(()),  # no stream is recorded, so none is replayed
    )


_GEMINI_EMBEDDINGS = Paths(":embedContent", ":batchEmbedContents", after="/models/[^/]+")
_VERTEX_EMBEDDINGS = Paths(":predict", after="/models/[^/]*embedding[^/]*")
_BEDROCK_INPUTS = "inputText inputImage texts images inputs taskType"
_BEDROCK_IMAGES = Paths("/invoke", after=r"/model/.*(titan-image|nova-canvas|stability\.).*")
_BEDROCK_EMBEDDINGS = Paths("/invoke", after="/model/.*embed.*")
_BEDROCK_RERANK = Paths("/invoke", after="/model/.*rerank.*")
_OPENAI_IMAGES = Paths("images/generations", "images/edits")
_GEMINI_IMAGES = Paths(":predict", after="/models/imagen[^/]*")

FORMATS: list[WireFormat] = [
    usage_only_format("embeddings", "openai", Paths("embeddings"), "input", _openai_embedding_usage),
    usage_only_format("embeddings", "gcp.gemini", _GEMINI_EMBEDDINGS, "content requests", _google_usage),
    usage_only_format("embeddings", "gcp.vertex_ai", _VERTEX_EMBEDDINGS, "instances", _google_usage),
    usage_only_format(
        "embeddings", "cohere", Paths("v1/embed", "v2/embed"), "texts images inputs", _cohere_usage
    ),
    usage_only_format(
        "embeddings", "ollama", Paths("api/embed", "api/embeddings"), "input prompt", _ollama_usage
    ),
    usage_only_format("embeddings", "aws.bedrock", _BEDROCK_EMBEDDINGS, _BEDROCK_INPUTS, _bedrock_usage),
    usage_only_format("rerank", "cohere", Paths("rerank"), "documents", _cohere_usage),
    usage_only_format("rerank", "aws.bedrock", _BEDROCK_RERANK, "documents", _bedrock_usage),
    usage_only_format(
        "compaction", "openai", Paths("responses/compact"), "input previous_response_id", openai_usage
    ),
    usage_only_format(
        "image_generation", "openai", _OPENAI_IMAGES, "prompt", _generated_usage("output_image_tokens")
    ),
    usage_only_format("image_generation", "gcp.gemini", _GEMINI_IMAGES, "instances", _google_usage),
    usage_only_format(
        "image_generation", "aws.bedrock", _BEDROCK_IMAGES, "taskType prompt text_prompts", _bedrock_usage
    ),
    usage_only_format(
        "speech_generation", "openai", Paths("audio/speech"), "input", _generated_usage("output_audio_tokens")
    ),
]
