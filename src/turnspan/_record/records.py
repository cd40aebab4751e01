"""What has happened in a run, as the recorder is told it. Text in these records is not yet sanitized.

Times are in nanoseconds since the epoch.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from turnspan._checks.permissions import Grant, Permissions
from turnspan._deliver.spans import OpenSpan
from turnspan._model.entries import SpanData
from turnspan._model.records import Reply
from turnspan._profile.misses import Asked
from turnspan._turns.actions import Action
from turnspan._turns.inputs import CallEnd, Refusal, Spent, ToolEnd
from turnspan._turns.notes import Approval
from turnspan._turns.prompts import Prompt
from turnspan._turns.run_state import Ending, Placement
from turnspan._turns.turn import Totals, Turn


class CallEnded(NamedTuple):
    """A model call has ended, with a reply or an error."""

    span: OpenSpan
    placement: Placement
    end: CallEnd
    reply: Reply | None
    error: BaseException | None
    first_chunk_at: int | None
    prompt: Prompt | None  # the run's prompt at that moment
    is_answer: bool  # the reply was taken for its turn's answer
    deferred: str | None  # the kind of coroutine or generator that an `@llm` function returned
    asked: Asked | None  # for one of the loop's own calls


class UsageReported(NamedTuple):
    """The program has reported a model call that was not traced."""

    turn: Turn
    spent: Spent
    model: str | None
    prompt: Prompt | None


class ToolStarted(NamedTuple):
    """A wrapped tool is about to run."""

    span: OpenSpan
    turn: Turn | None
    action: Action
    arguments: Any
    version: str | None
    writes: bool
    permissions: Permissions
    approval: Approval | None
    details: Mapping[str, Any]  # further attributes, such as an MCP server's address


class ToolResult(NamedTuple):
    """What a replay needs to know about a tool's result, besides its text."""

    type: str | None = None  # None if the tool raised
    is_exact: bool = True  # the recorded copy has lost nothing
    pieces: list[Any] | None = None  # the items that a generator gave
    mcp_result: Any = None


class ToolEnded(NamedTuple):
    """A wrapped tool has returned, raised or been refused."""

    call: ToolStarted
    end: ToolEnd
    result: ToolResult = ToolResult()
    error: BaseException | None = None
    outcome: str | None = None  # cancelled, paused or late
    refusal: Refusal | None = None
    deferred: str | None = None  # the kind of coroutine or generator that the tool returned


class ToolJoinedTurn(NamedTuple):
    """A tool that ended before the run's first turn has turned out to belong to that turn."""

    turn: Turn
    span: SpanData


class TurnClosed(NamedTuple):
    """The state machine has closed a turn."""

    turn: Turn
    grants: Sequence[Grant]


class RunEnded(NamedTuple):
    """A run has ended. All of its turns have closed."""

    ending: Ending
    at: int  # `ending.at` is earlier if the run only waited to see whether its loop went on
    turn_count: int
    totals: Totals
    total_cost: float | None  # with that of the nested runs that have ended
    first_prompt: Prompt | None
    result: str | None  # what the agent returned, if that was text
    error: BaseException | None
    # For each guard, the rules that it could not enforce. The turns ahead in the queue may add to these.
    unenforced: Sequence[Set[str]]


Record = CallEnded | UsageReported | ToolEnded | ToolJoinedTurn | TurnClosed | RunEnded
