"""A recorded turn's actions, worked out from its spans. Every reader gets them from here."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnspan._model import evidence, names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.records import Part, parts_of
from turnspan._model.values import from_json, readable_json

MOST_ACTION_NAMES = 64  # `react.action.names` is cut at this length
PROVIDER_TOOL_TYPE = (
    "extension"  # the conventions' `gen_ai.tool.type` for a tool that the client does not run
)


def is_run_by_provider(span: SpanData | None) -> bool:
    """Whether this is the span of a tool that the provider ran inside a model call."""
    attributes = {} if span is None else span.attributes
    return attributes.get(names.TOOL_TYPE) == PROVIDER_TOOL_TYPE and bool(attributes.get(names.INFERRED))


@dataclass(slots=True, eq=False)
class RecordedAction:
    """One action of a turn, and the span of the tool call that carried it out.

    A tool call that is no action, such as one in `inner_calls`, is given in the same form.
    """

    name: str
    span: SpanData | None = None  # None if it never ran, or its result was never seen
    # The input as the turn span has it, for the first action, or else as the model's reply does.
    asked_input: str | None = None
    # The tools that its tool called, at any depth, in the order they started.
    inner_calls: list["RecordedAction"] = field(default_factory=list)

    @property
    def input(self) -> str | None:
        """The arguments that the tool was given, or else those asked for. None if neither is recorded."""
        given: str | None = None if self.span is None else self.span.content.get(names.TOOL_ARGUMENTS)
        return self.asked_input if given is None else given

    @property
    def only_began(self) -> bool:
        """Whether the tool started and no end is recorded, so that its effect is unknown."""
        return self.span is not None and not self.span.end

    @property
    def result(self) -> str | None:
        """What the tool returned, if that is recorded."""
        return None if self.span is None else self.span.content.get(names.TOOL_RESULT)


class ToolUse(NamedTuple):
    """A turn's tool spans, sorted out. Each is in one of the lists, or in the `inner_calls` of an item."""

    actions: list[RecordedAction]
    # Calls that match no action: the provider's, one that only took the answer, or one with no known caller.
    other_calls: list[RecordedAction]


def action_names(attributes: Attributes) -> list[str]:
    """Return the names of the actions that a turn span lists, in the order the model asked for them."""
    first = attributes.get(names.ACTION_NAME)
    listed: Any = attributes.get(names.ACTION_NAMES) or ([] if first is None else [first])
    return [str(name) for name in listed]


def tool_use_of(turn: SpanData, children: Sequence[SpanData]) -> ToolUse:
    """Work out a turn's actions from its span and the chat and tool spans under it.

    The turn span says which actions there are, and in what order. Each is paired with its tool span,
    whatever order the tools ran in. Calls of one tool are told apart by their ids in the model's reply.
    Without those, the first is known by its input, and the rest are taken in the order they started.
    """
    actions = [RecordedAction(name) for name in action_names(turn.attributes)]
    requests = _requests_for(actions, turn, children)
    if actions and names.ACTION_INPUT in turn.content:  # or else the reply's arguments may be withheld
        actions[0].asked_input = turn.content[names.ACTION_INPUT]
        for action, request in zip(actions[1:], requests[1:], strict=True):
            action.asked_input = _as_text(request.get("arguments"))
    calls = outermost_calls(children, turn)
    # A resumed turn has no model call, and its tool may have started before the turn span existed.
    resumes = not any(child.role == "chat" and child.parent_id == turn.span_id for child in children)
    waiting = [call for call in calls if call.span and (resumes or call.span.parent_id == turn.span_id)]
    waiting = [call for call in waiting if not is_run_by_provider(call.span)]
    ids = dict(zip(actions, (request.get("id") for request in requests), strict=True))
    ids |= {call: call.span and call.span.attributes.get(names.TOOL_CALL_ID) for call in waiting}
    paired = _pair(actions, waiting, lambda each: ids[each] and (each.name, str(ids[each])))
    if actions and actions[0].span is None and sum(each.name == actions[0].name for each in actions) > 1:
        paired |= _pair(actions[:1], [c for c in waiting if c not in paired], _name_and_values)
    paired |= _pair(actions, [call for call in waiting if call not in paired], lambda each: each.name)
    if len(actions) >= MOST_ACTION_NAMES:
        actions += [call for call in waiting if call not in paired]
        paired.update(waiting)
    return ToolUse(actions, [call for call in calls if call not in paired])


def outermost_calls(spans: Iterable[SpanData], owner: SpanData) -> list[RecordedAction]:
    """Return the tool calls among `spans` that no other of them made, each with its inner calls.

    `owner` is the turn or run that the spans belong to. The calls are in the order they started.
    """
    outermost: list[RecordedAction] = []
    root_of: dict[int | None, RecordedAction] = {}  # by span id
    tools = [span for span in spans if span.role == "tool"]
    # Of two that start at the same instant, the caller must come first.
    for span in sorted(tools, key=lambda span: (span.start, span.parent_id != owner.span_id)):
        call = RecordedAction(str(span.attributes.get(names.TOOL_NAME)), span)
        root = root_of.get(span.parent_id)
        if root is None and span.parent_id != owner.span_id:
            # Another library's span may lie between a tool and the tool that it calls.
            around = list(_running_throughout(span, outermost))
            root = around[0] if len(around) == 1 else None
        (outermost if root is None else root.inner_calls).append(call)
        root_of[span.span_id] = root or call
    return outermost


def _running_throughout(span: SpanData, calls: Iterable[RecordedAction]) -> Iterator[RecordedAction]:
    return (
        call
        for call in calls
        if call.span and call.span.start <= span.start and 0 < span.end <= call.span.end
    )


def _requests_for(actions: list[RecordedAction], turn: SpanData, children: Sequence[SpanData]) -> list[Part]:
    """Return, for each action, the part of the model's reply that asked for it, or {} if none is recorded."""
    by_name: dict[Any, deque[Part]] = defaultdict(deque)
    for chat in children:
        if chat.role == "chat" and chat.parent_id == turn.span_id and not evidence.ASIDE.read(chat):
            for message in chat.content.get(names.OUTPUT_MESSAGES, ())[:1]:
                for part in parts_of(message, "tool_call"):
                    by_name[part.get("name")].append(part)
    return [by_name[action.name].popleft() if by_name[action.name] else {} for action in actions]


def _pair(
    actions: list[RecordedAction], calls: list[RecordedAction], key: Callable[[RecordedAction], Hashable]
) -> set[RecordedAction]:
    """Give each action that has no span the earliest call with the same key. Return the calls given."""
    by_key: dict[Hashable, deque[RecordedAction]] = defaultdict(deque)
    for call in calls:
        by_key[key(call)].append(call)
    given = set()
    for action in actions:
        if action.span is None and (wanted := key(action)) and by_key[wanted]:
            given.add(call := by_key[wanted].popleft())
            action.span, action.inner_calls = call.span, call.inner_calls
    return given


def _name_and_values(action: RecordedAction) -> Hashable:
    """A key that is equal for `search[x]` as the model wrote it and `{"query": "x"}` as the tool got it."""
    if action.input is None:
        return None
    value = from_json(action.input, action.input)
    values = value.values() if type(value) is dict else [value]
    return action.name, frozenset(map(str, values))


def _as_text(arguments: Any) -> str | None:
    return arguments if arguments is None or type(arguments) is str else readable_json(arguments)
