"""The Responses API."""

import re
from collections.abc import Iterator
from typing import Any

from turnspan._model import names
from turnspan._model.records import Reply, Request, Server
from turnspan._read.formats import fields, server_sent_events, wire
from turnspan._read.formats.openai_chat import is_refusal
from turnspan._read.formats.openai_items import flat_tools, read_item, read_output, read_tool
from turnspan._read.formats.usage import openai_usage
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_NOT_PARAMETERS = frozenset({"input", "instructions", "model", "tools"})
# Fields that mark a model call. Other APIs, such as those of surveys, also serve `/responses`.
_OWN_FIELDS = frozenset({"max_output_tokens", "tool_choice", "parallel_tool_calls", "agent_reference"})
_PLAIN_FIELDS = frozenset(
    {"model", "input", "instructions", "prompt", "previous_response_id", "conversation", "tools", "stream"}
    | {"store", "include", "reasoning", "temperature", "top_p", "truncation", "metadata", "background"}
)
TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The finish reason of a response that stopped short and does not say why.
_SHORT_STATUSES = {"incomplete": "length", "failed": "error", "cancelled": "error"}
_STREAMED_INPUTS = {"custom_tool_call": "input", "code_interpreter_call": "code"}


def _is_request(body: Body) -> bool:
    # No field is required: a stored prompt, an earlier response or the URL may stand for the model.
    given, prompt = body.get("input"), string(mapping(body.get("prompt")).get("id")) or ""
    previous = string(body.get("previous_response_id")) or ""
    has_input = given is not None and type(given) not in (dict, int, float, bool)
    if not (has_input or prompt or previous or body.get("instructions") or body.get("conversation")):
        return fields.names_model(body) and body.keys() <= _PLAIN_FIELDS
    items = dicts(given[:1]) if type(given) is list else []
    return (
        fields.names_model(body)
        or prompt.startswith("pmpt_")
        or previous.startswith("resp_")
        or any("role" in item or "call_id" in item for item in items)
        or not _OWN_FIELDS.isdisjoint(body)
        or all(key in _PLAIN_FIELDS or (key in ("text", "agent") and mapping(body[key])) for key in body)
    )


def _read_request(url: str, body: Body, server: Server) -> Request:
    given, conversation = body.get("input"), body.get("conversation")
    sampling = {**wire.sampling(body), names.OPENAI_API_TYPE: "responses"}
    if previous := string(body.get("previous_response_id")):
        sampling[names.PREVIOUS_RESPONSE_ID] = previous
    return Request(
        "responses",
        string(body.get("model")),
        [{"role": "user", "content": given}] if isinstance(given, str) else wire.sequence(given),
        read_item,
        server,
        instructions=string(body.get("instructions")),
        tools=flat_tools(wire.sequence(body.get("tools"))),
        convert_tool=read_tool,
        sampling=sampling,
        parameters={key: value for key, value in body.items() if key not in _NOT_PARAMETERS},
        previous_response_id=previous,
        stored_prompt=_stored_prompt(mapping(body.get("prompt"))),
        server_conversation=string(conversation) or string(mapping(conversation).get("id")),
    )


def _stored_prompt(prompt: Body) -> str | None:
    name, version = string(prompt.get("id")), prompt.get("version")
    return f"{name} version {version}" if name and type(version) in (str, int) else name


def _is_queued(body: Body) -> bool:
    status = body.get("status")
    is_under_way = status == "queued" or (status == "in_progress" and body.get("background") is True)
    return is_under_way and not body.get("error")


def read_reply(body: Body) -> Reply:
    items = dicts(body.get("output"))
    parts = read_output(items)
    reason = string(mapping(body.get("incomplete_details")).get("reason"))
    if reason is None and body.get("status") in ("completed", None):
        reason = "tool_calls" if any(part["type"] == "tool_call" for part in parts) else "stop"
    ending = wire.finish_reason(reason)
    if any(map(is_refusal, items)):
        ending = "content_filter"
    elif ending not in ("length", "content_filter"):
        ending = _SHORT_STATUSES.get(string(body.get("status")) or "", ending)
    return Reply(
        [{"role": "assistant", "parts": parts, "finish_reason": ending}],
        string(body.get("id")),
        string(body.get("model")),
        [reason] if reason else [],
        openai_usage(body),
        string(body.get("service_tier")),
        error=wire.error_of(body),
        wire=body,
        is_queued=_is_queued(body),
    )


def _has_whole_reply(event: Body) -> bool:
    return event.get("type") in TERMINAL_EVENTS and bool(mapping(event.get("response")).get("output"))


class _Accumulator:
    """Joins a stream's events into a response."""

    def __init__(self) -> None:
        self.complete = False
        self._response: Body = {}
        self._items: dict[int, Body] = {}
        self._pieces: dict[int, list[str]] = {}
        self._refusals: set[int] = set()

    def add(self, event: Body) -> bool:
        kind, index = string(event.get("type")) or "", count(event.get("output_index")) or 0
        if kind.endswith(".delta"):
            if type(event.get("delta")) is str and "audio" not in kind:
                self._pieces.setdefault(index, []).append(event["delta"])
                if kind == "response.refusal.delta":
                    self._refusals.add(index)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._items[index] = mapping(event.get("item"))
            self._pieces.pop(index, None)
        elif type(event.get("response")) is dict:
            self._response = event["response"]
            self.complete = kind in TERMINAL_EVENTS
        elif kind == "error" or wire.error_of(event):
            self._response = {**self._response, "error": event.get("error") or event}
            return True
        return self.complete

    def body(self) -> Body:
        if self.complete and self._response.get("output"):
            return self._response
        indexes = sorted(self._items.keys() | self._pieces.keys())
        return {"status": "in_progress", **self._response, "output": [self._item(index) for index in indexes]}

    def _item(self, index: int) -> Body:
        item = self._items.get(index) or {"type": "message", "role": "assistant"}
        if index not in self._pieces:
            return item
        text, kind = "".join(self._pieces[index]), string(item.get("type")) or "message"
        if index in self._refusals:
            return {**item, "content": [{"type": "refusal", "refusal": text}]}
        if kind == "shell_call":
            return {**item, "action": {**mapping(item.get("action")), "commands": [text]}}
        if kind == "message":
            return {**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}
        if kind == "reasoning":
            return {**item, "summary": [{"type": "summary_text", "text": text}]}
        return {**item, _STREAMED_INPUTS.get(kind, "arguments"): text}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as numbered events. Each text comes in one piece."""
    for number, event in enumerate(_events(reply)):
        yield server_sent_events.named_frame({**event, "sequence_number": number})


def _events(reply: Body) -> Iterator[Body]:
    status = reply.get("status")
    if "id" in reply:
        begun: Body = {**wire.without(reply, "error"), "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(dicts(reply.get("output"))):
        yield from _item_events(item, index)
    if status in ("completed", "incomplete", "failed"):
        yield {"type": f"response.{status}", "response": reply}
    elif error := mapping(reply.get("error")):
        yield error if error.get("type") == "error" else {"type": "error", "error": error}


# For each list in an output item: the stem of its part events, and the key that numbers the parts.
_PART_LISTS = {
    "content": ("response.content_part", "content_index"),
    "summary": ("response.reasoning_summary_part", "summary_index"),
}
_CALL_INPUTS = {"function_call": "arguments", "custom_tool_call": "input", "mcp_call": "arguments"}


def _item_events(item: Body, index: int) -> Iterator[Body]:
    kind, place = string(item.get("type")) or "", {"output_index": index, "item_id": item.get("id", "")}
    lists = [key for key in _PART_LISTS if type(item.get(key)) is list]
    empty: dict[str, Any] = {key: [] for key in lists}
    if (input_key := _CALL_INPUTS.get(kind)) is not None:
        empty[input_key] = ""
    yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}
    if input_key is not None:
        stem, text = f"response.{kind}_{input_key}", item.get(input_key, "")
        yield {"type": f"{stem}.delta", **place, "delta": text}
        yield {"type": f"{stem}.done", **place, "name": item.get("name"), input_key: text}
    for key in lists:
        stem, index_key = _PART_LISTS[key]
        for number, part in enumerate(dicts(item[key])):
            yield from _part_events(part, stem, {**place, index_key: number})
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: Body, stem: str, place: Body) -> Iterator[Body]:
    kind = part.get("type")
    key = "refusal" if kind == "refusal" else "text"
    name = "reasoning_summary_text" if kind == "summary_text" else kind
    yield {"type": f"{stem}.added", **place, "part": {**part, key: ""}}
    yield {"type": f"response.{name}.delta", **place, "delta": part.get(key, ""), "logprobs": []}
    yield {"type": f"response.{name}.done", **place, key: part.get(key, ""), "logprobs": []}
    yield {"type": f"{stem}.done", **place, "part": part}


FORMAT = WireFormat(
    api_names=("responses",),
    provider="openai",
    key_variable="OPENAI_API_KEY",
    paths=Paths("responses"),
    is_request=_is_request,
    read_request=_read_request,
    is_reply=lambda body: type(body.get("output")) is list,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    urgent_mark=re.compile(rb'"(?:response|error)"'),
    condense=lambda frames, next_event: b"" if _has_whole_reply(next_event) else frames,
    write_stream=_write_stream,
)
