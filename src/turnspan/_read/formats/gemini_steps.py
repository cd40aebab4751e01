"""The steps that the input and the reply of a Gemini interaction are made of."""

from itertools import groupby
from typing import Any

from turnspan._model.records import Message, Part
from turnspan._read.formats import fields, wire
from turnspan._read.formats.gemini_content import listed
from turnspan._read.formats.wire import Body, dicts, mapping, string

_MEDIA = ("image", "audio", "video", "document")
_ROLES = {
    **dict.fromkeys(("text", "user_input", *_MEDIA), "user"),
    "system_input": "system",
    "function_result": "tool",
}


def history(given: Any) -> list[Body]:
    """A request's input, with the adjacent steps of one speaker as one item."""
    steps = [{"type": "text", "text": given}] if isinstance(given, str) else dicts(listed(given))
    return [{"role": role, "steps": list(group)} for role, group in groupby(steps, _role)]


def _role(step: Body) -> str:
    return _ROLES.get(string(step.get("type")) or "text", "assistant")


def read_message(item: Body) -> Message:
    return {"role": item["role"], "parts": parts(item["steps"])}


def reply_steps(interaction: Body) -> list[Body]:
    """The steps since the program last spoke. A stored interaction lists its input too."""
    items = history(dicts(interaction.get("steps")))
    return dicts(items[-1]["steps"]) if items and items[-1]["role"] == "assistant" else []


def parts(steps: list[Body]) -> list[Part]:
    return [part for step in steps for part in _step_parts(step)]


def _step_parts(step: Body) -> list[Part]:
    kind = string(step.get("type")) or "text"
    if kind == "model_output":
        return wire.with_texts_joined(_content(step.get("content")))
    if kind in ("user_input", "system_input"):
        return _content(step.get("content"))
    if kind == "thought":
        said = [wire.as_text(each.get("text")) for each in dicts(step.get("summary"))]
        return fields.texts("".join(said), "reasoning")
    if kind == "function_call":
        return [wire.tool_call(step.get("id"), step.get("name"), step.get("arguments", {}))]
    if kind == "function_result":
        result = _function_result(step)
        return [{**result, "is_error": True} if step.get("is_error") is True else result]
    tool, _, side = kind.rpartition("_")
    details = wire.without(step, "type", "id", "call_id", "name", "signature", "arguments")
    if side == "call":
        name, given = string(step.get("name")) or tool, {**details, "input": step.get("arguments")}
        return [wire.server_call(step.get("id"), name, tool, given)]
    if side == "result":
        return [wire.server_result(step.get("call_id"), tool, _without_media(details))]
    return _content(step)


def _is_content(value: Any) -> bool:
    blocks = wire.sequence(value)
    return bool(blocks) and all(mapping(block).get("type") in ("text", *_MEDIA) for block in blocks)


def _function_result(step: Body) -> Part:
    if _is_content(value := step.get("result")):
        value = wire.tool_result(None, _content(value))["response"]
    return fields.result(step.get("call_id"), step.get("name"), value)


def _without_media(details: Body) -> Body:
    return (
        {**details, "result": _content(details["result"])} if _is_content(details.get("result")) else details
    )


def _content(given: Any) -> list[Part]:
    if isinstance(given, str):
        return fields.texts(given)
    return [part for block in dicts(listed(given)) for part in _block_parts(block)]


def _block_parts(block: Body) -> list[Part]:
    kind = string(block.get("type")) or "text"
    if kind == "text":
        return fields.texts(block.get("text"))
    if kind not in _MEDIA:
        return [wire.other(kind)]
    if block.get("uri"):
        return [wire.linked(kind, block["uri"])]
    return [wire.blob(kind, block.get("data"), block.get("mime_type"))]


def joined(start: Body, deltas: list[Body]) -> Body:
    """The step that a stream began with `start` and filled with these deltas."""
    step = dict(start)
    for kind, group in groupby(deltas, lambda delta: string(delta.get("type")) or ""):
        alike = list(group)
        if kind == "text":
            text = "".join(wire.as_text(delta.get("text")) for delta in alike)
            step["content"] = [*dicts(step.get("content")), {"type": "text", "text": text}]
        elif kind in _MEDIA:
            step["content"] = dicts(step.get("content")) + alike
        elif kind == "thought_summary":
            step["summary"] = dicts(step.get("summary")) + dicts([delta.get("content") for delta in alike])
        elif kind == "text_annotation_delta":
            if blocks := dicts(step.get("content")):
                notes = [note for each in (blocks[-1], *alike) for note in dicts(each.get("annotations"))]
                step["content"] = [*blocks[:-1], {**blocks[-1], "annotations": notes}]
        elif kind in ("thought_signature", step.get("type")):
            for delta in alike:
                step.update(wire.without(delta, "type"))
    pieces = [delta.get("arguments") for delta in deltas if delta.get("type") == "arguments_delta"]
    if text := "".join(map(wire.as_text, pieces)):
        step["arguments"] = wire.tool_call(None, None, text)["arguments"]
    return step


def pieces_of(step: Body) -> tuple[Body, list[Body]]:
    """What a step starts with in a stream, and the deltas that fill it. Each text comes in one piece."""
    kind, deltas = step.get("type"), []
    if kind == "model_output":
        for block in dicts(step.get("content")):
            deltas.append(wire.without(block, "annotations"))
            if block.get("annotations") and block.get("type") == "text":
                deltas.append({"type": "text_annotation_delta", "annotations": block["annotations"]})
        return wire.without(step, "content"), deltas
    if kind == "thought":
        deltas = [{"type": "thought_summary", "content": each} for each in dicts(step.get("summary"))]
        if step.get("signature"):
            deltas.append({"type": "thought_signature", "signature": step["signature"]})
        return wire.without(step, "summary", "signature"), deltas
    if kind == "function_call":
        text = wire.as_text(step.get("arguments"))
        return {**step, "arguments": {}}, [{"type": "arguments_delta", "arguments": text}]
    return step, [wire.without(step, "id", "call_id")]
