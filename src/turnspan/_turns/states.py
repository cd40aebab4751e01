"""The named states of a run and a turn. docs/architecture.md draws them."""

from enum import Enum, auto


class RunKind(Enum):
    """How a run came to exist."""

    WRAPPED = auto()  # a call of an `@agent`
    INFERRED = auto()  # recognised from its requests
    MARKED_TURNS = auto()  # inferred from `turn()` blocks with no agent around them
    TOOL_ONLY = auto()  # hosts a tool that was called outside any run, and has no span or record itself


class RunPhase(Enum):
    """How far a run has come."""

    OPEN = auto()
    RETURNED = auto()  # the agent has returned, and a stream that it handed out is still being read
    ENDING = auto()  # it takes no more requests; its streams and its answer's check are being finished
    ENDED = auto()


class TurnPhase(Enum):
    """How far a turn has come."""

    AWAITING_REPLY = auto()
    REPLIED = auto()
    SEALED = auto()  # it has an end time, but the next request may still bring its observations
    CLOSED = auto()


class ReadAs(Enum):
    """What a turn's latest reply looked like."""

    NO_REPLY = auto()
    ACTION = auto()
    ANSWER = auto()
    MAYBE_ACTION = auto()  # such as a block of code, which the loop may run or may return
    SELF_ENDING_CODE = auto()  # code that gives the run's answer, unless it raises
    MAYBE_ANSWER = auto()  # prose, in a loop that may not stop at prose
    FRAGMENT = auto()  # a thought alone, or nothing: a second call may bring the rest
    UNREADABLE = auto()
    CUT_OFF = auto()  # the provider refused, filtered or cut it before an action was whole
    PAUSED = auto()  # the provider wants it sent back, and will then go on


class Standing(Enum):
    """Whether a turn ends its run, as far as is known. What the loop does next overrides `ReadAs`."""

    GOES_ON = auto()
    UNCONFIRMED = auto()  # only the loop's next move can tell
    ANSWERED = auto()


class CallRole(Enum):
    """What a model call is to its turn."""

    MAIN = auto()  # the loop's own: it gives the turn its reply, and the next request builds on it
    OVERLAPPING = auto()  # made while the main call is in flight; it may reply, and adds no history
    SIDE = auto()  # made by a tool, or between an action and its observation; it adds only its cost
