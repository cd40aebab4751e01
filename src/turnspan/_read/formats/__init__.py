"""Reading and writing the wire formats of model APIs, and pricing a call."""

from turnspan._read.formats import (
    anthropic_hosted,
    anthropic_messages,
    aws_frames,
    bedrock_converse,
    bedrock_prompts,
    billed_calls,
    cohere,
    cohere_v1,
    gemini,
    gemini_interactions,
    json_lines,
    ollama,
    openai_chat,
    openai_responses,
    server_sent_events,
)
from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import Framing, WireFormat

# Where two would match, the first is taken.
FORMATS: list[WireFormat] = [
    openai_chat.FORMAT,
    openai_responses.FORMAT,
    anthropic_messages.FORMAT,
    gemini.FORMAT,
    gemini_interactions.FORMAT,
    bedrock_converse.FORMAT,
    ollama.FORMAT,
    ollama.GENERATE_FORMAT,
    cohere.FORMAT,
    cohere_v1.FORMAT,
    *anthropic_hosted.FORMATS,
    *bedrock_prompts.FORMATS,
    *billed_calls.FORMATS,
]
_FRAMINGS = {
    "text/event-stream": server_sent_events.FRAMING,
    "application/vnd.amazon.eventstream": aws_frames.FRAMING,
    "application/x-ndjson": json_lines.FRAMING,
    "application/ndjson": json_lines.FRAMING,
    "application/jsonl": json_lines.FRAMING,
    "application/x-jsonl": json_lines.FRAMING,
    "application/jsonlines": json_lines.FRAMING,
    "application/stream+json": json_lines.FRAMING,
}


def framing_of(content_type: str) -> Framing | None:
    """How a response with this Content-Type header divides into frames. None if it is not a stream."""
    return _FRAMINGS.get(content_type.partition(";")[0].strip().lower())


def formats_at(url: str) -> list[WireFormat]:
    """The formats served at this URL or path. If there is none, the body need not be decoded."""
    path = url.partition("?")[0].rstrip("/")
    return [each for each in FORMATS if path.endswith(each.paths.endings) and each.paths.pattern.search(path)]


def format_of_request(url: str, body: Body) -> WireFormat | None:
    return next((each for each in formats_at(url) if each.is_request(body)), None)


def format_of_reply(body: Body) -> WireFormat | None:
    return next((each for each in FORMATS if each.is_reply(body)), None)


def format_of_events(events: list[Body]) -> WireFormat | None:
    return next((each for each in FORMATS if each.is_event and any(map(each.is_event, events))), None)


def format_named(api: object) -> WireFormat | None:
    """The format of a recorded call, from the `api` in its evidence."""
    return next((each for each in FORMATS if api in each.api_names), None)
