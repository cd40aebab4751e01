"""Anthropic's Messages API as Bedrock and Vertex AI serve it, and the other formats served at those paths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from turnspan._model import names
from turnspan._model.records import Reply, Request, Server
from turnspan._read.formats import anthropic_messages, aws_frames, bedrock_converse, fields, openai_chat, wire
from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import Accumulator, Paths, WireFormat

INVOCATION_METRICS = "amazon-bedrock-invocationMetrics"  # Bedrock adds it to the last event of a stream
_INVOKE = Paths("invoke", "invoke-with-response-stream", after="/model/.+/")
# Vertex AI serves token counting under the model name `count-tokens`, which is no model call.
_RAW_PREDICT = Paths("rawPredict", "streamRawPredict", after="/models/(?!count-tokens[:%])[^/]+(?::|%3[Aa])")


def _vertex_model_and_streaming(url: str) -> tuple[str | None, bool]:
    model, _, method = unquote(url.partition("?")[0]).rstrip("/").rpartition("/")[2].rpartition(":")
    return model or None, method == "streamRawPredict"


def _hosted(
    own: WireFormat,
    api: str,
    is_request: Callable[[Body], bool],
    read_url: Callable[[str], tuple[str | None, bool]],
) -> WireFormat:
    """A format whose model, and whether to stream, are named in the URL."""

    def read_request(url: str, body: Body, server: Server) -> Request:
        request = own.read_request(url, body, server)
        request.api = api
        request.model, is_streamed = read_url(url)
        if is_streamed:
            request.sampling[names.STREAM] = True
        return request

    # A reply does not show its host, so replies and events are recognised by the original format alone.
    return replace(
        own,
        api_names=(api,),
        is_request=is_request,
        read_request=read_request,
        is_reply=lambda body: False,
        is_event=None,
        usage_option=None,
    )


def _on_vertex(own: WireFormat, api: str, is_request: Callable[[Body], bool]) -> WireFormat:
    hosted = _hosted(own, api, is_request, _vertex_model_and_streaming)
    return replace(hosted, provider="gcp.vertex_ai", key_variable=None, paths=_RAW_PREDICT)


class _WithMetrics:
    """Joins a stream as the model's own format does, and keeps Bedrock's counts of its tokens."""

    def __init__(self, own: Accumulator) -> None:
        self._own = own
        self._metrics: Body = {}

    @property
    def complete(self) -> bool:
        return self._own.complete

    def add(self, event: Body) -> bool:
        if INVOCATION_METRICS in event:
            self._metrics = {INVOCATION_METRICS: event[INVOCATION_METRICS]}
        return self._own.add(event)

    def body(self) -> Body:
        return {**self._own.body(), **self._metrics}


def on_bedrock(own: WireFormat, api: str, is_request: Callable[[Body], bool]) -> WireFormat:
    """A model's own format, as Bedrock's `invoke` serves it."""

    def read_reply(body: Body) -> Reply:
        reply, metrics = own.read_reply(body), wire.mapping(body.get(INVOCATION_METRICS))
        if metrics and None in (reply.usage.input, reply.usage.output):
            reply.usage.input = wire.count(metrics.get("inputTokenCount"))
            reply.usage.output = wire.count(metrics.get("outputTokenCount"))
        return reply

    def write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
        frames = own.write_stream(reply, request, is_whole)
        events = [event for frame in frames if (event := wire.json_body(own.framing.payload(frame)))]
        if events and INVOCATION_METRICS in reply:
            events[-1][INVOCATION_METRICS] = reply[INVOCATION_METRICS]
        return map(aws_frames.chunk_frame, events)

    return replace(
        _hosted(own, api, is_request, bedrock_converse.model_and_streaming),
        provider=bedrock_converse.FORMAT.provider,
        key_variable=bedrock_converse.FORMAT.key_variable,
        paths=_INVOKE,
        read_reply=read_reply,
        framing=aws_frames.FRAMING,
        accumulator=lambda: _WithMetrics(own.accumulator()),
        write_stream=write_stream,
    )


def _is_anthropic(body: Body) -> bool:
    return "anthropic_version" in body and "messages" in body


def _is_nova(body: Body) -> bool:
    """Nova's own format is that of Converse, whose blocks have no `type`."""
    first = wire.mapping(next(iter(wire.sequence(body.get("messages"))), None))
    blocks = wire.dicts(first.get("content"))
    return "role" in first and bool(blocks) and "type" not in blocks[0]


FORMATS = [
    on_bedrock(anthropic_messages.FORMAT, "bedrock_messages", _is_anthropic),
    on_bedrock(bedrock_converse.FORMAT, "bedrock_nova", _is_nova),
    on_bedrock(openai_chat.FORMAT, "bedrock_chat", fields.has_messages),
    _on_vertex(anthropic_messages.FORMAT, "vertex_messages", _is_anthropic),
    _on_vertex(openai_chat.FORMAT, "vertex_chat", fields.has_messages),
]
