"""Readers shared by the wire formats. Servers and callers send almost anything, so none assumes a type."""

import json
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._model.records import ADDED_TOOLS, RAW_ARGUMENTS, Part, text_part
from turnspan._model.values import Snapshot, describe_base64, from_json, readable_json

Body = dict[str, Any]

_NOTHING: Body = {}
_INT64 = 2**63
_MOST_STOP_SEQUENCES = 16
_SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": (names.TEMPERATURE, float),
    "top_p": (names.TOP_P, float),
    "top_k": (names.TOP_K, int),
    "frequency_penalty": (names.FREQUENCY_PENALTY, float),
    "presence_penalty": (names.PRESENCE_PENALTY, float),
    "max_tokens": (names.MAX_TOKENS, int),
    "max_completion_tokens": (names.MAX_TOKENS, int),
    "max_output_tokens": (names.MAX_TOKENS, int),
    "seed": (names.SEED, int),
    "n": (names.CHOICE_COUNT, int),
}
_FINISH_REASONS = {
    "tool_calls": "tool_call",
    "function_call": "tool_call",
    "tool_use": "tool_call",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "max_messages": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "reasoning_deadline_exceeded": "length",
    "refusal": "content_filter",
    "sensitive": "content_filter",
    "schema_enforcement_failed": "error",
    "server_timeout": "error",
    "insufficient_system_resource": "error",
    "abort": "error",
}
_OUTPUT_SETTINGS = frozenset(
    {
        "modalities",
        "output_config",
        "output_format",
        "reasoning",
        "reasoning_effort",
        "response_format",
        "text",
    }
)
_OUTPUT_TYPES = {"text": "text", "json_object": "json", "json_schema": "json"}


def json_body(content: bytes | bytearray) -> Body:
    """The JSON object in `content`, or an empty one if it holds anything else."""
    body = from_json(content)
    return body if type(body) is dict else {}


def without(body: Body, *keys: str) -> Body:
    return {key: value for key, value in body.items() if key not in keys}


def mapping(value: Any) -> Body:
    return value if type(value) is dict else _NOTHING


def dicts(value: Any) -> list[Body]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def sequence(value: Any) -> list[Any]:
    """The items of a list or tuple. An iterator gives none, since reading it would empty the request."""
    return value if type(value) is list else list(value) if isinstance(value, list | tuple) else []


def string(value: Any) -> str | None:
    if type(value) is str:
        return value
    return Snapshot(value).value if isinstance(value, str) else None


def count(value: Any) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < _INT64 else None


def as_text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else readable_json(Snapshot(value).value)


def is_blank(value: Any) -> bool:
    """Whether a value holds nothing. Some servers fill each unused field with an object of empty values."""
    if type(value) is dict:
        for key, item in value.items():
            if item and key not in ("type", "index") and (type(item) is str or not is_blank(item)):
                return False
        return True
    return all(map(is_blank, value)) if type(value) is list else not value


def finish_reason(reason: Any) -> str:
    return _FINISH_REASONS.get(reason, reason) if type(reason) is str and reason else "unknown"


def error_of(body: Body) -> tuple[str, str] | None:
    if (error := body.get("error")) is None:
        return None
    details = mapping(error)
    if is_blank(error) and not details.get("type"):
        return None
    kind = details.get("type") or details.get("code") or "provider_error"
    return str(kind), as_text(details.get("message", error))


def sampling(body: Mapping[str, Any]) -> Attributes:
    found: Attributes = {}
    for key, value in body.items():
        if key in _SAMPLING and type(value) in (int, float) and abs(value) < _INT64:
            name, kind = _SAMPLING[key]
            found[name] = kind(value)
    stop = body.get("stop") or body.get("stop_sequences")
    if stop:
        texts = [stop] if type(stop) is str else sequence(stop)[:_MOST_STOP_SEQUENCES]
        found[names.STOP_SEQUENCES] = [text for text in texts if type(text) is str]
    if body.get("stream") is True:
        found[names.STREAM] = True
    if _OUTPUT_SETTINGS.isdisjoint(body):
        return found
    if output_type := _output_type(body):
        found[names.OUTPUT_TYPE] = output_type
    settings = mapping(body.get("reasoning")) or mapping(body.get("output_config"))
    if level := string(body.get("reasoning_effort")) or string(settings.get("effort")):
        found[names.REASONING_LEVEL] = level
    return found


def _output_type(body: Mapping[str, Any]) -> str | None:
    if "audio" in sequence(body.get("modalities")):
        return "speech"
    settings = mapping(body.get("text")) or mapping(body.get("output_config"))
    asked = mapping(body.get("response_format") or settings.get("format") or body.get("output_format"))
    return _OUTPUT_TYPES.get(string(asked.get("type")) or "")


def tool_call(call_id: Any, name: Any, arguments: Any, *, is_json: bool = True) -> Part:
    part: Part = {"type": "tool_call", "name": string(name) or "", "arguments": arguments}
    if call_id and type(call_id) is str:
        part["id"] = call_id
    if not is_json and type(arguments) is str:
        part[RAW_ARGUMENTS] = arguments
    elif type(arguments) is str:
        try:
            part["arguments"] = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            return part
        if len(arguments) > 1024:
            part["arguments"] = Snapshot(part["arguments"]).value
        part[RAW_ARGUMENTS] = arguments or "{}"
    return part


def tool_result(call_id: Any, parts: list[Part]) -> Part:
    texts = [part["content"] if part["type"] == "text" else readable_json(part) for part in parts]
    part: Part = {"type": "tool_call_response", "response": texts[0] if len(texts) == 1 else "\n".join(texts)}
    if call_id and type(call_id) is str:
        part["id"] = call_id
    return part


def server_call(call_id: Any, name: str, kind: str, given: Body) -> Part:
    """A call of a tool that the provider runs itself."""
    part = {"type": "server_tool_call", "name": name, "server_tool_call": {"type": kind, **given}}
    return {**part, "id": call_id} if call_id and type(call_id) is str else part


def server_result(call_id: Any, kind: str, result: Body) -> Part:
    """The result of a tool that the provider ran. Encrypted fields are dropped, and files are hashed."""
    details = {"type": kind, **_readable(Snapshot(result).value)}
    part = {"type": "server_tool_call_response", "server_tool_call_response": details}
    return {**part, "id": call_id} if call_id and type(call_id) is str else part


def _readable(value: Any) -> Any:
    if type(value) is list:
        return list(map(_readable, value))
    if type(value) is str and value.startswith("data:") and ";base64," in value[:128]:
        return without(linked("file", value), "content", "modality")
    if type(value) is not dict:
        return value
    if value.get("type") == "base64":
        return without(blob("file", value.get("data"), value.get("media_type")), "content", "modality")
    kept = {key: item for key, item in value.items() if item is not None and not key.startswith("encrypted_")}
    return {key: _readable(item) for key, item in kept.items()}


def adding_tools(part: Part, definitions: list[Body]) -> Part:
    """The part, marked as making these tools available to the model."""
    schemas = {tool["name"]: tool.get("parameters") for tool in definitions}
    return {**part, ADDED_TOOLS: schemas} if schemas else part


def vouched_for(call: Part) -> Part:
    """A call of a tool that the provider says exists, though the request does not list it by name."""
    return adding_tools(call, [{"name": call["name"]}])


def with_texts_joined(parts: list[Part]) -> list[Part]:
    """The parts, with adjacent texts as one. A citation splits a reply in mid-sentence."""
    if len(parts) < 2:
        return parts
    joined: list[Part] = []
    for kind, group in groupby(parts, itemgetter("type")):
        alike = list(group)
        joined += [text_part("".join([part["content"] for part in alike]))] if kind == "text" else alike
    return joined


def blob(modality: str, encoded: Any, mime_type: Any = None) -> Part:
    """A part for base64 data, which keeps only its type, size and hash."""
    facts = describe_base64(string(encoded) or "", string(mime_type))
    return {"type": "blob", "modality": modality, "content": "", **facts}


def linked(modality: str, url: Any) -> Part:
    address = string(url) or ""
    header, comma, encoded = address.partition(",") if address.startswith("data:") else ("", "", "")
    if comma:
        return blob(modality, encoded, header[5:].partition(";")[0][:100] or None)
    return {"type": "uri", "modality": modality, "uri": address}


def other(kind: Any) -> Part:
    """A part of an unknown kind. It may hold anything, so only its type is kept."""
    return {"type": "other", "name": string(kind) or "unknown"}


def definition(kind: Any, tool: Body, schema_key: str = "parameters") -> Body:
    kind = string(kind) or "function"
    found: Body = {"type": kind, "name": string(tool.get("name")) or kind}
    if type(tool.get("description")) is str:
        found["description"] = tool["description"]
    if type(tool.get(schema_key)) is dict:
        found["parameters"] = tool[schema_key]
    return found
