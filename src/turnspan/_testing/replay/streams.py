"""A recorded reply as the server-sent events of its API. Each text comes in one piece."""

import json
from collections.abc import Iterator
from typing import Any

from turnspan._formats.wire import Body, dicts, mapping


def events(api: str, reply: Body, *, usage_apart: bool, is_whole: bool) -> Iterator[bytes]:
    """A stream that failed, or that the program left, stops where it did then."""
    if api == "messages":
        yield from map(_named, _messages(reply))
    elif api == "responses":
        for number, event in enumerate(_responses(reply)):
            yield _named({**event, "sequence_number": number})
    else:
        yield from map(_data, _chunks(reply, usage_apart))
        if is_whole and not reply.get("error"):
            yield b"data: [DONE]\n\n"


def _data(event: Body) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def _named(event: Body) -> bytes:
    return f"event: {event['type']}\n".encode() + _data(event)


def _without(body: Body, *keys: str) -> Body:
    return {key: value for key, value in body.items() if key not in keys}


def _chunks(reply: Body, usage_apart: bool) -> Iterator[Body]:
    head = _without(reply, "choices", "usage", "error")
    chunks = [
        {**head, "choices": [piece]} for choice in dicts(reply.get("choices")) for piece in _choice(choice)
    ]
    if usage := reply.get("usage"):
        # A loop that did not ask for usage may take `choices[0]` of every chunk.
        if usage_apart or not chunks:
            chunks.append({**head, "choices": []})
        chunks[-1]["usage"] = usage
    yield from chunks
    if reply.get("error"):
        yield {"error": reply["error"]}


def _choice(choice: Body) -> Iterator[Body]:
    place, reason = {"index": choice.get("index", 0)}, choice.get("finish_reason")
    if "message" not in choice:
        yield {**place, "text": choice.get("text", ""), "finish_reason": reason}
        return
    message = mapping(choice["message"])
    deltas: list[Body] = [{key: value} for key, value in _without(message, "role", "tool_calls").items()]
    deltas += [
        {"tool_calls": [{"index": at, **call}]} for at, call in enumerate(dicts(message.get("tool_calls")))
    ]
    for delta in [{"role": "assistant"}, *deltas]:
        yield {**place, "delta": delta, "finish_reason": None}
    if reason:
        yield {**place, "delta": {}, "finish_reason": reason}


def _messages(reply: Body) -> Iterator[Body]:
    usage, is_complete = mapping(reply.get("usage")), bool(reply.get("stop_reason"))
    ending = {key: reply.get(key) for key in ("stop_reason", "stop_sequence")}
    if "id" in reply or reply.get("content"):
        start = {**_without(reply, "error"), "content": [], **dict.fromkeys(ending)}
        yield {"type": "message_start", "message": {**start, "usage": {**usage, "output_tokens": 0}}}
    blocks = dicts(reply.get("content"))
    for index, block in enumerate(blocks):
        empty, deltas = _block(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if is_complete or type(block.get("input")) is dict or index < len(blocks) - 1:
            yield {"type": "content_block_stop", "index": index}
    if reply.get("error"):
        yield {"type": "error", "error": reply["error"]}
    elif is_complete:
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


def _block(block: Body) -> tuple[Body, list[Body]]:
    """What a content block starts with, and the deltas that fill it."""
    texts = [key for key in ("text", "thinking", "signature") if type(block.get(key)) is str]
    empty: Body = dict.fromkeys(texts, "")
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts if block[key]]
    if given := block.get("input"):
        empty["input"] = {}
        text = given if type(given) is str else json.dumps(given, ensure_ascii=False)
        deltas.append({"type": "input_json_delta", "partial_json": text})
    return empty, deltas


def _responses(reply: Body) -> Iterator[Body]:
    status = reply.get("status")
    if "id" in reply:
        begun: Body = {**_without(reply, "error"), "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(dicts(reply.get("output"))):
        yield from _item(item, index)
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


def _item(item: Body, index: int) -> Iterator[Body]:
    kind, place = item.get("type", ""), {"output_index": index, "item_id": item.get("id", "")}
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
            yield from _part(part, stem, {**place, index_key: number})
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part(part: Body, stem: str, place: Body) -> Iterator[Body]:
    kind = part.get("type")
    key = "refusal" if kind == "refusal" else "text"
    name = "reasoning_summary_text" if kind == "summary_text" else kind
    yield {"type": f"{stem}.added", **place, "part": {**part, key: ""}}
    yield {"type": f"response.{name}.delta", **place, "delta": part.get(key, ""), "logprobs": []}
    yield {"type": f"response.{name}.done", **place, key: part.get(key, ""), "logprobs": []}
    yield {"type": f"{stem}.done", **place, "part": part}
