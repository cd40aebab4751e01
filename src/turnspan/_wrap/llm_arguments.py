"""Reading a request out of the arguments of a function wrapped with `llm`."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from turnspan._model import evidence
from turnspan._model.records import Message, Request, Server, frozen
from turnspan._model.values import model_fields
from turnspan._read.formats import format_named, openai_chat, wire
from turnspan._read.formats.wire import Body

_HISTORY_NAMES = ("messages", "contents")
_PROMPT_NAMES = (
    *_HISTORY_NAMES,
    "prompt",
    "history",
    "conversation",
    "input",
    "text",
    "query",
    "user",
    "message",
)
_SYSTEM_NAMES = ("system", "system_prompt", "instructions")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")


def request_of(model: str | None, arguments: dict[str, Any]) -> Request:
    """Go by the arguments' names. One that is a whole request's body stands for its fields."""
    if not any(name in arguments for name in _PROMPT_NAMES):
        arguments = {**arguments, **next(filter(_is_body, arguments.values()), {})}
    system_name = next((name for name in _SYSTEM_NAMES if type(arguments.get(name)) is str), None)
    others = [name for name in arguments if name not in ("model", "modelId", "stop", "tools", system_name)]
    candidates = (arguments.get(name) for name in (*_PROMPT_NAMES, *others))
    given = next((value for value in candidates if isinstance(value, str | list | tuple) and value), "")
    return Request(
        evidence.FUNCTION_API,
        wire.string(arguments.get("model") or arguments.get("modelId")) or model,
        # A function that goes on to append to its caller's list must not change what was sent.
        [{"role": "user", "content": given}] if isinstance(given, str) else list(given),
        _read_message,
        instructions=None if system_name is None else arguments[system_name],
        tools=[tool for each in wire.dicts(arguments.get("tools")) for tool in _declared_in(each)],
        convert_tool=openai_chat.read_tool,
        sampling=wire.sampling(arguments),
    )


def last_messages(arguments: Iterable[Any]) -> list[Message]:
    """The last message of each argument that is a history, if the model wrote it."""
    ends = [given[-1] for given in arguments if type(given) is list and given]
    # Only a message is copied: any other object may hold a cycle.
    return [_read_message(frozen(end)) for end in ends if _is_from_model(end)]


def _is_from_model(item: Any) -> bool:
    fields = item if isinstance(item, dict) else model_fields(item) or {}
    return fields.get("role") in ("assistant", "model") or fields.get("type") == "function_call"


def _is_body(value: Any) -> bool:
    return type(value) is dict and (
        any(name in value for name in _HISTORY_NAMES)
        or ("model" in value and ("prompt" in value or "input" in value))
    )


def _declared_in(tool: Body) -> list[Body]:
    """Gemini lists its functions inside one tool."""
    return wire.dicts(tool.get("functionDeclarations") or tool.get("function_declarations")) or [tool]


def _read_message(item: Any) -> Message:
    """Read a message in whichever format its shape shows, since no URL says."""
    if type(item) is list and len(item) == 2 and type(item[0]) is str:
        item = {"role": item[0], "content": item[1]}
    fields = wire.mapping(item)
    blocks = wire.dicts(fields.get("content"))
    if "parts" in fields and "content" not in fields:
        return _message_reader("gemini")(item)
    if blocks and not any("type" in block for block in blocks):
        return _message_reader("converse")(item)
    if any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks):
        return _message_reader("messages")(item)
    if fields.get("type") in _RESPONSES_ITEMS:
        return _message_reader("responses")(item)
    return openai_chat.read_message(item)


@cache
def _message_reader(api: str) -> Callable[[Any], Message]:
    wire_format = format_named(api)
    assert wire_format is not None
    return wire_format.read_request("", {}, Server()).convert
