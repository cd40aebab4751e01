"""The runtime in force. Decorators read it at each call, so it must cost nothing to import."""

from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from turnspan._base import upcalls

if TYPE_CHECKING:
    from collections.abc import Callable

    from turnspan._base.steps import Steps
    from turnspan._model.records import Request
    from turnspan._runs.runtime import Runtime
    from turnspan._runs.tool_call import ToolCall
    from turnspan._turns.actions import Action


class Replayer(Protocol):
    """Answers in place of models and tools. A method that returns None lets the real one run."""

    live: bool  # the real model may answer, and each of its replies must pass `screen`

    def request(self, exchange: Any) -> "Steps | None":
        """Steps that give the response to a client's `Exchange`."""

    def function(self, request: "Request") -> "Callable[[Any, bool], Steps | None] | None":
        """What gives the result of an `llm` function, once told its call and whether that is async."""

    def tool(self, call: "ToolCall", *, is_async: bool) -> "Steps | None":
        """Steps that give the result of a wrapped tool."""

    def tool_refused(self, call: "ToolCall") -> None:
        """Hear that a guard has refused the call of a wrapped tool."""

    def screen(self, call: Any, outcome: "list[Action] | str") -> BaseException | None:
        """What to raise in place of a `ModelCall`'s reply with these actions. A text says how it failed."""

    def before_running(self, what: str) -> None:
        """Hear of a tool's code that no recorded result can stand in for. A live replay refuses it."""

    def refuse(self, reason: str) -> NoReturn:
        """Stop a program that does what no recording can answer."""


runtime: "Runtime | None" = None
replayer: Replayer | None = None  # set for the length of a replay, whichever runtime is in force


def for_guards() -> "Runtime":
    """The runtime in force, or else a new one that only enforces guards."""
    held: Runtime = runtime or upcalls.hold_guards()
    return held
