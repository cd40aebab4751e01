"""Reading and writing the wire formats of model APIs, and pricing a call."""

from turnspan._formats import anthropic_messages, billed_calls, openai_chat, openai_responses
from turnspan._formats.wire import Body
from turnspan._formats.wire_format import WireFormat

# Where two would match, the first is taken.
FORMATS: list[WireFormat] = [
    openai_chat.FORMAT,
    openai_responses.FORMAT,
    anthropic_messages.FORMAT,
    *billed_calls.FORMATS,
]


def formats_at(url: str) -> list[WireFormat]:
    """The formats served at this URL or path. With none, a request's body need not be decoded."""
    path = url.partition("?")[0].rstrip("/")
    return [each for each in FORMATS if each.path.search(path)]


def format_of_request(url: str, body: Body) -> WireFormat | None:
    return next((each for each in formats_at(url) if each.is_request(body)), None)


def format_of_reply(body: Body) -> WireFormat | None:
    return next((each for each in FORMATS if each.is_reply(body)), None)


def format_of_events(events: list[Body]) -> WireFormat | None:
    return next((each for each in FORMATS if each.is_event and any(map(each.is_event, events))), None)


def format_named(api: object) -> WireFormat | None:
    """The format of a recorded call, from the `api` in its evidence."""
    return next((each for each in FORMATS if api in each.api_names), None)
