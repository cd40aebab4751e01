"""The results and errors of MCP tools: reading them, what is stored of them, and making them again.

mcp is never imported here. A program that has one of its values has loaded its classes.
"""

import re
import sys
from typing import Any, TypedDict

from turnspan._model.evidence import EvidenceKey


class StoredModel(TypedDict):
    """One of mcp's models, as the journal keeps it."""

    type: str  # the name of its class in `mcp.types`
    fields: dict[str, Any]  # as on the wire


# On a tool span. True if it is the call to the server itself, and not a wrapped tool that makes one.
IS_CALL = EvidenceKey[bool]("mcp_call")
RESULT = EvidenceKey[StoredModel]("mcp_result")
ERROR = EvidenceKey[StoredModel]("mcp_error")

_RESULTS = ("CallToolResult", "InputRequiredResult")


def _class(name: str) -> Any:
    return getattr(sys.modules.get("mcp.types"), name, None)


def is_result(value: Any) -> bool:
    """Whether this is what `call_tool` returns."""
    return "mcp.types" in sys.modules and any(type(value) is _class(name) for name in _RESULTS)


def is_error_result(value: Any) -> bool:
    """Whether this is a result by which a tool reports its failure. mcp 2 renamed the field."""
    return is_result(value) and bool(getattr(value, "is_error", False) or getattr(value, "isError", False))


def error_data(error: BaseException) -> Any:
    """The JSON-RPC error in one of mcp's exceptions, or None for any other exception."""
    data = vars(error).get("error")
    return data if type(data) is _class("ErrorData") else None


def stored(model: Any) -> StoredModel:
    """A result or a JSON-RPC error in JSON types. Its text is not yet sanitized."""
    fields = model.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return StoredModel(type=type(model).__name__, fields=fields)


def restored(model: StoredModel) -> Any:
    """The inverse of `stored`. None if the program has not loaded such a class."""
    kind = _class(model["type"]) if model["type"] in (*_RESULTS, "ErrorData") else None
    return None if kind is None else kind.model_validate(model["fields"])


def text_result(text: str, *, is_error: bool) -> Any:
    """A `CallToolResult` that holds only this text."""
    fields = {"content": [{"type": "text", "text": text}], "isError": is_error}
    return restored(StoredModel(type="CallToolResult", fields=fields))


def observed(result: StoredModel) -> Any:
    """What a result tells the model: its text, or else its structured content, or else what it holds."""
    fields = result["fields"]
    if "content" not in fields:
        return fields
    blocks = fields["content"]
    texts = [block.get("resource", block).get("text") for block in blocks]
    if not any(texts) and fields.get("structuredContent") is not None:
        return fields["structuredContent"]
    return "\n".join(
        f"[{block.get('type')}]" if text is None else text for block, text in zip(blocks, texts, strict=True)
    )


def is_name_for(asked: str, tool: str) -> bool:
    """Whether the model's name for a tool is the server's own, or that with a prefix, as in `shop__find`."""
    # Model APIs take fewer characters in a name than MCP does, so frameworks replace the others.
    asked, tool = (re.sub(r"\W", "_", name.casefold()) for name in (asked, tool))
    return asked == tool or asked.endswith(f"_{tool}")
