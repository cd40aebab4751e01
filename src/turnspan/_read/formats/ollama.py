"""Ollama's own API: /api/chat and /api/generate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from turnspan._model.records import Message, Part, Reply, Request, Server, Usage
from turnspan._read.formats import fields, json_lines, wire
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_TEXTS = ("thinking", "content", "response")
_PLAIN_PROMPT_KEYS = frozenset({"model", "prompt", "system", "suffix", "images", "format"})
_OWN_KEYS = frozenset({"stream", "options", "keep_alive", "think", "raw", "template", "context"})


def _is_prompt(body: Body) -> bool:
    """Whether a body asks for text. With no prompt it only loads a model. Other apps use this path too."""
    is_ollama = body.keys() <= _PLAIN_PROMPT_KEYS or not _OWN_KEYS.isdisjoint(body)
    return bool(is_ollama and string(body.get("model")) and string(body.get("prompt")))


def _parts(message: Body) -> list[Part]:
    parts = fields.texts(message.get("thinking"), "reasoning")
    parts += fields.texts(message.get("content") or message.get("response"))
    parts += [wire.blob("image", image) for image in wire.sequence(message.get("images"))]
    for call in dicts(message.get("tool_calls")):
        function = mapping(call.get("function"))
        parts.append(wire.tool_call(call.get("id"), function.get("name"), function.get("arguments") or {}))
    return parts


def _read_message(item: Any) -> Message:
    message = mapping(item)
    role = string(message.get("role")) or "user"
    if role == "tool":
        name = message.get("tool_name") or message.get("name")
        return fields.message(
            role, [fields.result(message.get("tool_call_id"), name, message.get("content"))]
        )
    return fields.message(role, _parts(message))


def _read_request(url: str, body: Body, server: Server) -> Request:
    is_chat = "messages" in body
    prompt = {"role": "user", "content": body.get("prompt"), "images": body.get("images")}
    options = {**mapping(body.get("options")), "reasoning_effort": body.get("think")}
    # A negative limit means none.
    limit = {"num_predict": "max_tokens"} if count(options.get("num_predict")) is not None else {}
    return Request(
        "ollama_chat" if is_chat else "ollama_generate",
        string(body.get("model")),
        wire.sequence(body["messages"]) if is_chat else [prompt],
        _read_message,
        server,
        instructions=string(body.get("system")) or None,
        tools=dicts(body.get("tools")),
        convert_tool=lambda tool: wire.definition("function", mapping(tool.get("function"))),
        sampling=fields.sampling(
            options, limit, is_streamed=body.get("stream") is not False, wants_json=bool(body.get("format"))
        ),
        parameters=wire.without(body, "model", "messages", "prompt", "images", "system", "tools"),
    )


def _is_reply(body: Body) -> bool:
    says_something = type(body.get("message")) is dict or type(body.get("response")) is str
    return says_something and type(body.get("done")) is bool and "model" in body


def _read_reply(body: Body) -> Reply:
    reason = string(body.get("done_reason")) or ("stop" if body.get("done") is True else None)
    return Reply(
        [fields.output(_parts(mapping(body.get("message")) or body), reason, {})],
        model=string(body.get("model")),
        finish_reasons=[reason] if reason else [],
        usage=Usage(count(body.get("prompt_eval_count")), count(body.get("eval_count"))),
        error=wire.error_of(body),
        wire=body,
    )


class _Accumulator:
    """Joins a stream's lines, each of which has the shape of a reply."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._texts: dict[str, list[str]] = {}
        self._calls: list[Body] = []

    def add(self, event: Body) -> bool:
        said = mapping(event.get("message")) or event
        for key in _TEXTS:
            if type(said.get(key)) is str:
                self._texts.setdefault(key, []).append(said[key])
        self._calls += dicts(said.get("tool_calls"))
        self._reply.update(event)
        self.complete |= event.get("done") is True
        return self.complete or bool(event.get("error"))

    def body(self) -> Body:
        said: Body = {key: "".join(pieces) for key, pieces in self._texts.items()}
        if self._calls:
            said["tool_calls"] = self._calls
        if "message" in self._reply:
            return {**self._reply, "message": {"role": "assistant", **said}}
        return {**self._reply, **said}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as a line with all that was said, and a last line with the counts."""
    said = {key: reply[key] for key in ("model", "created_at", "message", *_TEXTS) if key in reply}
    if said:
        yield json_lines.frame({**said, "done": False})
    if reply.get("error"):
        yield json_lines.frame({"error": reply["error"]})
    elif reply.get("done"):
        empty = {"message": {"role": "assistant", "content": ""}} if "message" in reply else {"response": ""}
        yield json_lines.frame({**wire.without(reply, *_TEXTS), **empty})


FORMAT = WireFormat(
    api_names=("ollama_chat",),
    provider="ollama",
    key_variable=None,
    paths=Paths("api/chat"),
    is_request=fields.is_chat,
    read_request=_read_request,
    is_reply=_is_reply,
    read_reply=_read_reply,
    framing=json_lines.FRAMING,
    accumulator=_Accumulator,
    is_event=_is_reply,
    write_stream=_write_stream,
)
GENERATE_FORMAT = replace(
    FORMAT, api_names=("ollama_generate",), paths=Paths("api/generate"), is_request=_is_prompt
)
