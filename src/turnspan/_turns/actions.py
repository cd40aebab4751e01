"""A turn's actions, and which of them a tool call or a native tool result belongs to."""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from turnspan._checks.permissions import UNKNOWN, Permissions
from turnspan._model.facts import ActionFacts
from turnspan._model.records import APPROVED, RAW_ARGUMENTS, Message, Part
from turnspan._model.values import WITHHELD, readable_json
from turnspan._read.failures.exceptions import TOOL_ERROR, Signal
from turnspan._turns.history import Delta, reply_group

_LONGEST_SEARCHED = 4096
_MOST_SCANNED = 4  # so few actions are not worth a table
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Action(ActionFacts):
    """One tool call that a reply asked for, or that the loop made."""

    call_id: str | None = None
    native: bool = False  # from the API's tool calls, and not read out of text
    written: str | None = None  # the arguments as the model wrote them
    asked_name: str | None = None  # None for a tool that ran unasked
    ran: bool = False  # a wrapped tool was called for it
    is_untold: bool = False  # a hook saw that tool end, but not its result
    is_dispatched: bool = False  # that tool is a dispatcher
    result: Any = None  # what that tool returned, in JSON types
    shown: str | None = None  # what the model was sent, if the observation is known another way
    approved: bool | None = None  # the program's answer, if the provider asked whether it may run the tool
    permissions: Permissions = UNKNOWN  # by the policy, until a wrapped tool says more
    writes: bool = False
    is_paused: bool = False  # its tool stopped to wait for a person, and may be called again
    signal: Signal | None = None  # its tool raised an exception that may only end the loop
    inferred_start: int | None = None  # set once it is known that an unwrapped tool ran for it
    inferred_end: int = 0

    @property
    def is_inferred(self) -> bool:
        """Whether an unwrapped tool ran for it, so that its span comes from the conversation."""
        return not self.ran and self.inferred_start is not None

    @property
    def is_waiting(self) -> bool:
        """Whether a call of a wrapped tool may still carry it out."""
        return not self.ran or self.is_paused

    def label(self, allowed: frozenset[str]) -> str:
        """Its name. An unknown name may be any text of the model's, and is withheld if actions are."""
        return self.name if self.known or "action" in allowed or _NAME.fullmatch(self.name) else WITHHELD

    def on_shown(self, text: str) -> None:
        """Take the text that the loop sent the model as this action's result."""
        if self.observation is None and (self.is_untold or not self.ran):
            self.observation = text
        else:
            self.shown = text


def native_action(call: Part) -> Action:
    """The action that one of the API's own tool calls asks for."""
    name, written = call["name"], call.get(RAW_ARGUMENTS)
    return Action(
        name, call.get("arguments"), call_id=call.get("id"), native=True, written=written, asked_name=name
    )


def input_key(value: Any) -> frozenset[str]:
    """A key that is equal for `search[x]`, `{"query": "x"}` and `search("x")`."""
    values = value.values() if type(value) is dict else value if type(value) is list else [value]
    return frozenset([item if type(item) is str else repr(item) for item in values if item is not None])


def _leaves(value: Any, depth: int = 3) -> frozenset[str]:
    if not depth or type(value) not in (dict, list):
        return input_key([value])
    items = value.values() if type(value) is dict else value
    return frozenset().union(*[_leaves(item, depth - 1) for item in items])


def is_passed_whole(input: Any, arguments: Any) -> bool:
    """Whether a call's arguments hold every value of an input that has some, however they nest them."""
    return frozenset() < _leaves(input) <= _leaves(arguments, 5)


def is_named_in(action: Action, arguments: Any) -> bool:
    """Whether a call's arguments name the action, as those of a function that runs every tool do."""
    if action.asked_name is None:
        return False
    said = re.compile(rf"""(?:^|["']){re.escape(action.asked_name)}(?:$|["'(\[: ])""", re.IGNORECASE)
    return any(said.search(value, 0, _LONGEST_SEARCHED) for value in input_key(arguments))


def _hashable(value: Any) -> Hashable:
    """A key that is equal for equal values in JSON types."""
    if type(value) is dict:
        return frozenset(zip(value, map(_hashable, value.values()), strict=True))
    if type(value) is list:
        return tuple(map(_hashable, value))
    return value if isinstance(value, str | int | float) else (None, repr(value))


_KEYS: dict[str, Callable[[Action], Hashable]] = {
    "all": lambda action: None,
    "id": lambda action: action.call_id,
    "name": lambda action: action.name.casefold(),
    "values": lambda action: input_key(action.input),
    "name and input": lambda action: (action.name.casefold(), _hashable(action.input)),
    "name and values": lambda action: (action.name.casefold(), input_key(action.input)),
}


class WaitingActions:
    """Finds the actions that no wrapped tool has taken, in a time that does not depend on their number.

    It notices that an action has run. After any other change to the actions, make a new one.
    """

    __slots__ = ("_actions", "_tables")

    def __init__(self, actions: list[Action]) -> None:
        self._actions = actions
        self._tables: dict[str, dict[Hashable, deque[Action]]] = {}

    def having(self, kind: str, key: Hashable) -> Iterator[Action]:
        """The waiting actions that have this key, in order. `kind` is one of `_KEYS`."""
        actions: Collection[Action] = self._actions
        if len(actions) <= _MOST_SCANNED:
            actions = [action for action in actions if _KEYS[kind](action) == key]
        else:
            if kind not in self._tables:
                table = self._tables[kind] = {}
                for action in actions:
                    table.setdefault(_KEYS[kind](action), deque()).append(action)
            actions = queue = self._tables[kind].get(key, deque())
            while queue and not queue[0].is_waiting:
                queue.popleft()
        return (action for action in actions if action.is_waiting)

    def for_call(self, name: str, arguments: Any, *taken: Collection[str]) -> Action | None:
        """Find the action that a call of a wrapped tool answers: by name and arguments, then by name.

        `taken` are sets of other functions' names, casefolded. An action with such a name is not for it.
        """
        name = name.casefold()
        if (first := next(self.having("name", name), None)) is not None:
            if first.input == arguments:
                return first
            same = next(self.having("name and input", (name, _hashable(arguments))), None)
            return same or next(self.having("name and values", (name, input_key(arguments))), first)

        # The loop may know the function by another name.
        def others(kind: str = "all", key: Hashable = None) -> Iterator[Action]:
            unrun = (action for action in self.having(kind, key) if not action.is_inferred)
            return (a for a in unrun if not any(a.name.casefold() in names for names in taken))

        passed_on = (action for action in others() if is_named_in(action, arguments))
        added_to = (action for action in others() if is_passed_whole(action.input, arguments))
        written = (action for action in others() if not action.native)
        return next(chain(others("values", input_key(arguments)), passed_on, added_to, written), None)


def action_for(actions: list[Action], name: str, arguments: Any, *taken: Collection[str]) -> Action | None:
    """`WaitingActions.for_call`, for a single search."""
    return WaitingActions(actions).for_call(name, arguments, *taken)


def says_the_same(shown: str, observation: str, value: Any) -> bool:
    """Whether the model was sent the tool's result, in whatever notation."""
    if shown == observation or shown.strip() == observation.strip():
        return True
    if type(value) is not str and shown == str(value):
        return True
    try:
        return bool(json.loads(shown) == value)
    except (ValueError, RecursionError):
        return False


def _results_in(messages: list[Message]) -> list[Part]:
    return [part for message in messages for part in message["parts"] if part["type"] == "tool_call_response"]


def result_text(result: Part) -> str:
    """A native tool result as text."""
    response = result["response"]
    return response if type(response) is str else readable_json(response)


def match_results(waiting: list[Action], delta: Delta) -> bool:
    """Give native results to their calls: by id, then by name, then in order. False if there are none."""
    results = _results_in(delta.new[reply_group(delta.new)[1] :])
    if len(results) < len(waiting) and delta.shape == "extended":
        results = _results_in(delta.new)  # some loops put each result straight after a copy of its call
    if not results:
        return False
    for field, attribute in (("id", "call_id"), ("name", "asked_name"), (None, "")):
        by_key: dict[Any, list[Action]] = {}
        for action in reversed(waiting):
            by_key.setdefault(field and getattr(action, attribute), []).append(action)
        unmatched, matched = [], set()
        for result in results:
            key = field and result.get(field)
            if (key or field is None) and by_key.get(key):
                action = by_key[key].pop()
                matched.add(action)
                _take_result(action, result)
            else:
                unmatched.append(result)
        results, waiting = unmatched, [action for action in waiting if action not in matched]
        if not (results and waiting):
            break
    return True


def _take_result(action: Action, result: Part) -> None:
    if APPROVED in result:
        action.approved = result[APPROVED]  # nothing has run yet
        return
    action.on_shown(result_text(result))
    if result.get("is_error") and not action.ran:
        action.error = TOOL_ERROR
