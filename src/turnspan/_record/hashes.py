"""Prompts and tool definitions, sanitized and hashed once for all the runs that share them."""

import json
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from turnspan._model.hashing import outline, sha256
from turnspan._text.sanitizer import Sanitizer
from turnspan._turns.prompts import Prompt, ToolDefinitions

_REMEMBERED = 32
_LONGEST_REMEMBERED = 262_144


class HashedPrompt(NamedTuple):
    """A prompt's hash, and its sanitized text if that may be recorded."""

    text: str | None
    hash: str


class HashedTools(NamedTuple):
    """Sanitized tool definitions, and the hash of them."""

    definitions: list[Any]
    hash: str


class PromptHashes:
    """Remembers the prompts and tool lists that were hashed lately."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[Prompt, bool], HashedPrompt] = {}
        self._tools: WeakKeyDictionary[ToolDefinitions, HashedTools] = WeakKeyDictionary()

    def of_prompt(self, prompt: Prompt, sanitizer: Sanitizer, *, is_withheld: bool) -> HashedPrompt:
        """Sanitize and hash a prompt. Of one that is withheld, only the outline is hashed."""
        hashed = self._prompts.get((prompt, is_withheld))
        if hashed is None:
            text = sanitizer.text(prompt.raw)
            hashed = (
                HashedPrompt(None, sha256(outline(text))) if is_withheld else HashedPrompt(text, sha256(text))
            )
            if prompt.is_reused and len(prompt.raw) <= _LONGEST_REMEMBERED:
                if len(self._prompts) >= _REMEMBERED:
                    self._prompts.clear()
                self._prompts[prompt, is_withheld] = hashed
        return hashed

    def of_tools(self, tools: ToolDefinitions, sanitizer: Sanitizer, *, is_withheld: bool) -> HashedTools:
        """Sanitize and hash a list of tools. If it is withheld, only its names and outline are hashed."""
        hashed = self._tools.get(tools)
        if hashed is None:
            definitions = sanitizer.schema(tools.definitions)
            text = json.dumps(definitions, sort_keys=True, ensure_ascii=False)
            if is_withheld:
                text = json.dumps([[tool.get("name") for tool in definitions], outline(text)])
            hashed = self._tools[tools] = HashedTools(definitions, sha256(text))
        return hashed
