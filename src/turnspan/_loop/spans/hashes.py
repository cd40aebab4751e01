"""Prompts and tool definitions, sanitized and hashed once for all the runs that share them."""

import json
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from turnspan._loop.machine.prompts import Prompt, ToolDefinitions
from turnspan._model.hashing import sha256
from turnspan._text.sanitizer import Sanitizer

_REMEMBERED = 32
_LONGEST_REMEMBERED = 262_144


class HashedPrompt(NamedTuple):
    """A prompt's sanitized text, and the hash of that."""

    text: str
    hash: str


class HashedTools(NamedTuple):
    """Sanitized tool definitions, and the hash of them."""

    definitions: list[Any]
    hash: str


class PromptHashes:
    """Remembers the prompts and tool lists that were hashed lately."""

    def __init__(self) -> None:
        self._prompts: dict[Prompt, HashedPrompt] = {}
        self._tools: WeakKeyDictionary[ToolDefinitions, HashedTools] = WeakKeyDictionary()

    def of_prompt(self, prompt: Prompt, sanitizer: Sanitizer) -> HashedPrompt:
        """Sanitize and hash a prompt."""
        hashed = self._prompts.get(prompt)
        if hashed is None:
            text = sanitizer.text(prompt.raw)
            hashed = HashedPrompt(text, sha256(text))
            if prompt.is_reused and len(prompt.raw) <= _LONGEST_REMEMBERED:
                if len(self._prompts) >= _REMEMBERED:
                    self._prompts.clear()
                self._prompts[prompt] = hashed
        return hashed

    def of_tools(self, tools: ToolDefinitions, sanitizer: Sanitizer) -> HashedTools:
        """Sanitize and hash a list of tools."""
        hashed = self._tools.get(tools)
        if hashed is None:
            definitions = sanitizer.schema(tools.definitions)
            digest = sha256(json.dumps(definitions, sort_keys=True, ensure_ascii=False))
            hashed = self._tools[tools] = HashedTools(definitions, digest)
        return hashed
