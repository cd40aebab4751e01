"""A request's prompt and tools, hashed once for all the runs that share them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from turnspan._model.hashing import sha256
from turnspan._model.records import Message, Request, frozen, text_of
from turnspan._text.sanitizer import Sanitizer

_REMEMBERED = 32
_LONGEST_REMEMBERED = 262_144
SYSTEM_ROLES = ("system", "developer")


class Prompt(NamedTuple):
    source: str
    raw: str
    text: str  # gated
    hash: str


class ToolDefinitions:
    """The tools in a request."""

    __slots__ = ("definitions", "hash", "schemas", "wire")

    def __init__(self, request: Request, sanitizer: Sanitizer) -> None:
        self.wire: list[Any] = frozen(list(request.tools))
        definitions = [request.convert_tool(tool) for tool in self.wire if type(tool) is dict]
        self.schemas: dict[str, Any] = {tool["name"]: tool.get("parameters") for tool in definitions}
        self.definitions: list[Any] = sanitizer.schema(definitions)
        self.hash = sha256(json.dumps(self.definitions, sort_keys=True, ensure_ascii=False))


def system_text(request: Request, messages: Sequence[Message]) -> str:
    texts = [request.instructions] if request.instructions else []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            break
        texts.append(text_of(message))
    return "\n".join(texts)


class Prompts:
    def __init__(self) -> None:
        self._prompts: dict[tuple[str, str], Prompt] = {}
        self._offers: list[ToolDefinitions] = []

    def prompt(self, source: str, raw: str, sanitizer: Sanitizer) -> Prompt:
        prompt = self._prompts.get((source, raw))
        if prompt is None:
            text = sanitizer.text(raw)
            prompt = Prompt(source, raw, text, sha256(text))
            if source != "first_message" and len(raw) <= _LONGEST_REMEMBERED:
                if len(self._prompts) >= _REMEMBERED:
                    self._prompts.clear()
                self._prompts[source, raw] = prompt
        return prompt

    def offer(
        self, request: Request, previous: ToolDefinitions | None, sanitizer: Sanitizer
    ) -> ToolDefinitions | None:
        if not request.tools:
            return None
        if previous is not None and previous.wire == request.tools:
            return previous
        offer = next((offer for offer in self._offers if offer.wire == request.tools), None)
        if offer is None:
            offer = ToolDefinitions(request, sanitizer)
            self._offers = [offer, *self._offers[: _REMEMBERED - 1]]
        return offer
