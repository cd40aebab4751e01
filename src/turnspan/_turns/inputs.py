"""The plain records that the state machine is given. Any text of a user's object is already read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnspan._base.errors import Blocked
from turnspan._checks.permissions import UNKNOWN, Permissions
from turnspan._model.charges import PaidRates
from turnspan._model.records import Usage
from turnspan._read.failures.exceptions import Signal
from turnspan._read.grammar import Reading
from turnspan._text.messages import KINDS
from turnspan._turns.actions import Action
from turnspan._turns.prompts import ToolLists
from turnspan._turns.states import ReadAs, RunKind


@dataclass(slots=True, frozen=True)
class RunOptions:
    """The settings and surroundings of one run."""

    kind: RunKind = RunKind.WRAPPED
    template: str | None = None  # the prompt that `@agent` declares
    flags: Mapping[str, float] = field(default_factory=dict)  # the rules in force, with their thresholds
    content: frozenset[str] = KINDS  # the kinds of text that may be recorded
    full_history: bool = False
    # A guard checks answers, and must do so before the loop shows whether it accepts one.
    checks_answers: bool = False
    # The process may stop without warning, and a run left open would be lost with it.
    must_end_promptly: bool = False
    keeps_history: bool = False  # a user's rule reads earlier turns
    is_declared: bool = False  # a framework runs the loop
    tool_lists: ToolLists = field(default_factory=ToolLists)


class Failure(NamedTuple):
    """An error's type, and its message if that may be shown."""

    type: str
    message: str | None


class Refusal(NamedTuple):
    """What a guard's `Blocked` said, and the name of its class."""

    type: str
    rule: str
    reason: str

    @classmethod
    def of(cls, error: Blocked) -> "Refusal":
        """Copy out of the exception, which holds the program's frames."""
        return cls(type(error).__name__, error.rule, error.reason)


class Interruption(NamedTuple):
    """An exception that left a turn or a run, and was not mere control flow."""

    outcome: str  # error, cancelled, blocked or paused
    failure: Failure
    refusal: Refusal | None = None  # if the exception is a guard's


class ReadReply(NamedTuple):
    """A reply's text, what it was read as, and the actions that it asks for."""

    text: str
    reading: Reading
    actions: list[Action]
    stopped_short: ReadAs | None = None  # CUT_OFF or PAUSED, which override the reading
    added_tools: Mapping[str, Any] | None = None  # the schema of each tool that it puts on offer


class EarlierCall(NamedTuple):
    """A wrapped tool ran before the request that shows which action it was for."""

    asked: Action
    done: Action
    permissions: Permissions


class Spent(NamedTuple):
    """The tokens of one model call, and its cost in USD if that is known."""

    usage: Usage
    cost: float | None


@dataclass(slots=True)
class CallEnd:
    """How a model call ended."""

    at: int
    choices: Sequence[ReadReply] = ()  # of its reply; none if it failed, or was a side call
    # The tools that the provider ran. Those that no open turn takes are left here, to be written at once.
    provider_calls: list[Action] = field(default_factory=list)
    side_reply: str = ""  # what a side call said
    is_partial: bool = False  # the program left the stream before its end
    outcome: str | None = None  # error, cancelled or blocked
    failure: Failure | None = None
    spent: Spent | None = None
    rates: PaidRates | None = None  # if it has a cost
    window: int | None = None  # its model's context window, in tokens


class ToolStart(NamedTuple):
    """A wrapped tool is called."""

    name: str  # for a dispatcher, of the tool that it is asked for
    arguments: Any
    is_action: bool = True  # False if another tool called it
    is_dispatcher: bool = False
    is_target: bool = False  # it was wrapped by `--tool` or the like, and not in the program's code
    name_on_server: str | None = None  # of an MCP tool, which the model may know by another name
    running_functions: Collection[str] = ()  # casefolded; needed only if no action has the tool's name
    call_id: str | None = None  # of the model's call that it carries out, if a framework says


@dataclass(slots=True)
class ToolEnd:
    """How a call of a wrapped tool ended. None leaves what the action already has."""

    at: int = 0
    seconds: float = 0.0
    observation: str | None = None
    result: Any = None  # the returned value, in JSON types
    error: str | None = None
    bad_arguments: str | None = None
    bad_result: str | None = None
    is_paused: bool = False
    is_untold: bool = False  # a hook saw it end, but not its result
    signal: Signal | None = None
    permissions: Permissions = field(default=UNKNOWN)
