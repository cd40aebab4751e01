"""The prompt and the tools that a run's requests carry."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from turnspan._model.records import ADDED_TOOLS, Message, Request, frozen, text_of
from turnspan._read import grammar

SYSTEM_ROLES = ("system", "developer")
_REMEMBERED_TOOL_LISTS = 32
_REMEMBERED_MENTIONS = 256
_KEPT_OF_A_PROMPT = 256
_MOST_ADDED_TOOLS = 1024


class Prompt(NamedTuple):
    """The text that a turn's prompt hash stands for."""

    source: str  # template, stored, system or first_message
    raw: str
    hash: str | None = None  # set once `raw` is only the start of the text
    stored_as: str | None = None  # the id and version of the provider's prompt, which `raw` adds to

    @property
    def is_long(self) -> bool:
        """Whether shortening it would save memory. A template is the program's own, and lives on anyway."""
        return len(self.raw) > _KEPT_OF_A_PROMPT and self.source != "template"

    def shortened(self, digest: str) -> "Prompt":
        """The prompt's start, with the hash of the whole."""
        return Prompt(self.source, self.raw[:_KEPT_OF_A_PROMPT], digest)

    @property
    def is_reused(self) -> bool:
        """Whether it is the agent's own text. A first message is another text in every run."""
        return self.source != "first_message"


class ToolDefinitions:
    """The tools on offer in a request."""

    __slots__ = ("__weakref__", "closing", "definitions", "schemas", "size", "wire")

    def __init__(self, request: Request) -> None:
        self.wire: list[Any] = frozen(list(request.tools))
        self.definitions = [request.convert_tool(tool) for tool in self.wire if type(tool) is dict]
        self.size = len(str(self.definitions))
        self.schemas: dict[str, Any] = {tool["name"]: tool.get("parameters") for tool in self.definitions}
        self.closing = frozenset(  # those by which the model ends the loop
            tool["name"]
            for tool in self.definitions
            if grammar.is_closing_tool(str(tool["name"]), str(tool.get("description") or ""))
        )


class ToolLists:
    """The lists of tools seen lately, so that the runs which share one read it once."""

    def __init__(self) -> None:
        self._recent: list[ToolDefinitions] = []

    def read(self, request: Request, previous: ToolDefinitions | None) -> ToolDefinitions | None:
        """The request's tools: the same object as before, if they are the same tools."""
        if not request.tools:
            return None
        if previous is not None and previous.wire == request.tools:
            return previous
        tools = next((tools for tools in self._recent if tools.wire == request.tools), None)
        if tools is None:
            tools = ToolDefinitions(request)
            self._recent = [tools, *self._recent[: _REMEMBERED_TOOL_LISTS - 1]]
        return tools


def system_text(request: Request, messages: Iterable[Message]) -> str:
    """The request's instructions and its leading system messages, as one text."""
    texts = [request.instructions] if request.instructions else []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            break
        texts.append(text_of(message))
    return "\n".join(texts)


def system_of(request: Request) -> str:
    """The request's `system_text`. It reads no further than the system messages."""
    return system_text(request, map(request.message, range(len(request.items))))


def tools_added_by(messages: Iterable[Message]) -> dict[str, Any]:
    """The schema of each tool that these messages put on offer, as the result of a search for tools does."""
    added: dict[str, Any] = {}
    for message in messages:
        for part in message["parts"]:
            added.update(part.get(ADDED_TOOLS, ()))
    return added


class PromptState:
    """A run's prompt, instructions and tools, as of its latest request."""

    def __init__(self, template: str | None, tool_lists: ToolLists) -> None:
        self.current = self.first = None if template is None else Prompt("template", template)
        self.tools: ToolDefinitions | None = None
        self.added_tools: dict[str, Any] = {}  # by the conversation, and not in the request's list
        self.wrapped_tools: Collection[str] = ()  # the casefolded names of those in the process
        self.instructions: str | None = None
        self.system = ""
        self._template = template
        self._tool_lists = tool_lists
        self._opening = ""
        self._mentions: dict[str, bool] = {}

    @property
    def teaching(self) -> str:
        """The texts that may show the model how to act: the system's, and the opening message."""
        return f"{self.system}\n{self._opening}"

    def tools_in(self, request: Request) -> ToolDefinitions | None:
        """The tools that a request offers."""
        return self._tool_lists.read(request, self.tools)

    def on_request(
        self,
        request: Request,
        messages: list[Message],
        new: list[Message],
        turn_index: int,
        *,
        has_grown: bool,
    ) -> None:
        """Take the loop's next request. `has_grown` says that it only adds text to one message."""
        self.tools = self.tools_in(request) or (self.tools if request.keeps_tools else None)
        self.add_tools(tools_added_by(new))
        self.instructions = request.instructions
        system = system_text(request, messages)
        # A scratchpad that grows inside the system text is not another prompt.
        if system and system != self.system and not (has_grown and self.system):
            self.system = system
            self._mentions.clear()
            if self._template is None:
                self.current = Prompt("system", system)
        if request.stored_prompt and self._template is None:
            stored = Prompt("stored", self.system, stored_as=request.stored_prompt)
            self.current = self.current if self.current == stored else stored
        if turn_index <= 1 and not self._opening:
            self._opening = next((text_of(m) for m in messages if m["role"] not in SYSTEM_ROLES), "")
            if self.current is None and self._opening:
                self.current = Prompt("first_message", self._opening)
        self.first = self.first or self.current

    def add_tools(self, schemas: Mapping[str, Any] | None) -> None:
        """Put more tools on offer for the rest of the run."""
        if schemas and len(self.added_tools) < _MOST_ADDED_TOOLS:
            self.added_tools.update(schemas)

    def shrink(self, shortened: Mapping[Prompt, Prompt]) -> None:
        """Keep only the start of each text. The next request brings the system text again."""
        self.current = self.current and shortened.get(self.current, self.current)
        self.first = self.first and shortened.get(self.first, self.first)
        self.instructions = self.instructions and self.instructions[:_KEPT_OF_A_PROMPT]
        self.system, self._opening = self.system[:_KEPT_OF_A_PROMPT], self._opening[:_KEPT_OF_A_PROMPT]

    def mentions(self, name: str) -> bool:
        """Whether the prompt or the opening message has this name as a whole word."""
        found = self._mentions.get(name)
        if found is None:
            texts = (self._template or "", self.system, self._opening)
            word = rf"(?<![a-z0-9_]){re.escape(name.lower())}(?![a-z0-9_])"
            found = len(name) <= 64 and any(re.search(word, text.lower()) for text in texts)
            if len(self._mentions) < _REMEMBERED_MENTIONS:
                self._mentions[name] = found
        return found
