"""What the state machine is told, in terms that belong to no provider."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnspan._model.call_paths import CallPath
from turnspan._model.entries import Attributes
from turnspan._model.values import model_fields

# In the shape of the GenAI conventions: {"role": ..., "parts": [{"type": ..., ...}]}.
Message = dict[str, Any]
Part = dict[str, Any]

# On a tool call part: its arguments as the model wrote them. It is never exported.
RAW_ARGUMENTS = "_raw"
ADDED_TOOLS = "_added_tools"  # the schema of each tool that the part adds to those on offer
APPROVED = "_approved"  # on a result that only says whether the server may run the call, and on that call

# Billed calls that no wire format reads. The first may be a loop's step. The second, such as a batch, is not.
UNREAD_CALL, UNREAD_JOB = "unread_call", "unread_job"
# Billed calls that change nothing, and whose replies decide which documents a program retrieves.
RETRIEVALS = ("embeddings", "rerank")
# Billed calls that are not a step of the loop. Each is both a `Request.api` and an operation's name.
BILLED_ONLY = frozenset(
    {*RETRIEVALS, "compaction", "image_generation", "speech_generation", UNREAD_CALL, UNREAD_JOB}
)


def frozen(item: Any) -> Any:
    """A copy in JSON types that the caller's later changes cannot reach. Strings are shared."""
    kind = type(item)
    if kind is dict:
        copy = item.copy()
        for key, value in copy.items():
            if type(value) is not str and value is not None:
                copy[key] = frozen(value)
        return copy
    if kind is list or kind is tuple:
        return list(map(frozen, item))
    if kind is str or kind is int or item is None:
        return item
    fields = model_fields(item)
    if fields is None:
        return {key: frozen(value) for key, value in item.items()} if isinstance(item, dict) else item
    copy = {}
    for key, value in fields.items():
        if value is not None and key[0] != "_":
            copy[key] = value if type(value) in (str, int) else frozen(value)
    return copy


def text_part(text: str) -> Part:
    return {"type": "text", "content": text}


def text_message(role: str, text: str) -> Message:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def text_of(message: Message, part_type: str = "text") -> str:
    parts = message["parts"]
    if len(parts) == 1:
        return parts[0]["content"] if parts[0]["type"] == part_type else ""
    return "\n".join([part["content"] for part in parts if part["type"] == part_type])


def parts_of(message: Message, part_type: str) -> list[Part]:
    return [part for part in message["parts"] if part["type"] == part_type]


@dataclass(slots=True)
class Usage:
    """A call's token counts. Input includes both cache counts, and output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    cache_write_1h: int | None = None  # the part of `cache_write` that is kept for an hour, at a higher rate
    cost: float | None = None  # as the provider reported it
    details: "BillDetails | None" = None  # None for an ordinary call

    def by_rate(self) -> tuple[int, int, int, int]:
        """The tokens that were uncached, read from the cache, written to it, and output."""
        total = self.input or 0
        read = min(self.cache_read or 0, total)
        written = min(self.cache_write or 0, total - read)
        return total - read - written, read, written, self.output or 0


@dataclass(slots=True)
class BillDetails:
    """What bears on a call's price, besides its model and its counts of tokens."""

    # By genai-prices' unit: tokens with their own rate (already in the counts), and uses of hosted tools.
    units: dict[str, int] = field(default_factory=dict)
    tier: str | None = None
    speed: str | None = None
    token_factor: float = 1.0  # a premium on the table's rates for tokens
    # If the server ran several passes, the model (if named) and usage of each. The counts are their sum.
    passes: list[tuple[str | None, Usage]] = field(default_factory=list)
    has_unknown_charge: bool = False  # something else may have been billed, and the reply gives no amount


@dataclass(slots=True, frozen=True)
class Server:
    """Where a request goes, and the provider that runs it."""

    provider: str | None = None
    address: str | None = None
    port: int | None = None
    url: str | None = None


@dataclass(slots=True)
class Request:
    """A request to a model. History and tools stay in wire form, so that only what is new is converted."""

    api: str
    model: str | None
    items: Sequence[Any]
    convert: Callable[[Any], Message]
    server: Server = field(default_factory=Server)
    instructions: str | None = None
    tools: Sequence[Any] = ()
    convert_tool: Callable[[Any], dict[str, Any]] = dict
    sampling: Attributes = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)  # the rest of the body
    query: dict[str, Any] | None = None  # the whole body of an embedding or a reranking
    previous_response_id: str | None = None
    server_conversation: str | None = None
    stored_prompt: str | None = None  # the id and version of a prompt that the provider keeps
    keeps_tools: bool = False  # the server remembers the tools of the request that this one continues
    path: CallPath = field(default_factory=CallPath)  # where in the program it was made
    _read: dict[int, tuple[Any, Message]] = field(default_factory=dict)

    def read(self, position: int) -> tuple[Any, Message]:
        """A frozen copy of one item, and the message that it stands for."""
        found = self._read.get(position)
        if found is None:
            wire = frozen(self.items[position])
            found = self._read[position] = (wire, self.convert(wire))
        return found

    def message(self, position: int) -> Message:
        return (self._read.get(position) or self.read(position))[1]

    def messages(self) -> list[Message]:
        return [self.read(position)[1] for position in range(len(self.items))]

    @property
    def operation(self) -> str:
        """The conventions' name for this kind of call, or ours where they have none."""
        if (api := self.api) in BILLED_ONLY:
            return api
        if api == "completions":
            return "text_completion"
        return "generate_content" if api.startswith("gemini") else "chat"

    @property
    def user_id(self) -> str | None:
        """The end user's id, from OpenAI's request fields or Anthropic's."""
        given, metadata = self.parameters, self.parameters.get("metadata")
        found = given.get("user") or given.get("safety_identifier")
        found = found or (metadata.get("user_id") if type(metadata) is dict else None)
        return str(found) if type(found) in (str, int) and found else None

    @property
    def is_billed_only(self) -> bool:
        """Whether the call is billed but is not a step of the loop, such as an embedding."""
        return self.api in BILLED_ONLY

    @property
    def chained(self) -> bool:
        """Whether the server holds the history, so that every item is new."""
        return bool(self.previous_response_id or self.server_conversation)


@dataclass(slots=True)
class Reply:
    """A model's reply. `wire` is the body that it was read from, which a replay gives back."""

    outputs: list[Message]  # one for each choice
    id: str | None = None
    model: str | None = None
    finish_reasons: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    service_tier: str | None = None
    fingerprint: str | None = None
    error: tuple[str, str] | None = None  # type and message of an error sent with status 200
    wire: Any = None
    is_queued: bool = False  # the server is still at work on it, and the program may fetch it by its id
    is_unread: bool = False  # its body was too large, or in a compression that is not known here

    @property
    def message(self) -> Message:
        return self.outputs[0] if self.outputs else {"role": "assistant", "parts": []}
