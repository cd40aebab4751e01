"""What stands in for tools all through a retest, so that no thread ever finds the real ones."""

from typing import Any, NoReturn

from turnspan._model.records import Request
from turnspan._offline.replay.player import Player
from turnspan._offline.replay.verdict import Halt
from turnspan._offline.retest.opening import Opening
from turnspan._record.chat_span import whole_request
from turnspan._runs import active, scope
from turnspan._runs.tool_call import ToolCall
from turnspan._wrap.requests.exchanges import Exchange


class BetweenTries:
    """Stops every chat and wrapped tool during the import, and between one try and the next."""

    live = False

    def request(self, exchange: Exchange) -> None:
        if exchange.is_traced and exchange.request.query is None:  # an import may build a search index
            self.refuse("it calls a model")

    def function(self, request: Request) -> NoReturn:
        self.refuse("it calls a model")

    def tool(self, call: ToolCall, *, is_async: bool) -> NoReturn:
        self.refuse(f"it calls the tool {call.name}")

    def tool_refused(self, call: ToolCall) -> None:
        """No tool ran, so there is nothing to stop."""

    def screen(self, call: Any, outcome: object) -> None:
        """No request is let through, so there is no reply to screen."""

    def before_running(self, what: str) -> NoReturn:
        self.refuse(f"it would run {what}")

    def refuse(self, reason: str) -> NoReturn:
        raise Halt(f'{reason} before it is asked anything. Put that under `if __name__ == "__main__":`.')


class TryPlayer(Player):
    """A player that checks how the try opens, and is deaf to what earlier tries have left running."""

    opening: Opening | None = None  # until the first request

    def ask_model_throughout(self) -> None:
        """Send even the requests that the record could answer."""
        self._departed.add(self.recordings.wanted)

    def request(self, exchange: Exchange) -> Any:
        self._admit(exchange.request if exchange.is_traced else None)
        return super().request(exchange)

    def function(self, request: Request) -> Any:
        self._admit(None if (answer := super().function(request)) is None else request)
        return answer

    def tool(self, call: ToolCall, *, is_async: bool) -> Any:
        self._admit(None)
        return super().tool(call, is_async=is_async)

    def tool_refused(self, call: ToolCall) -> None:
        self._admit(None)
        super().tool_refused(call)

    def _admit(self, request: Request | None) -> None:
        outermost = scope.in_force().principal
        while outermost.outer is not None:
            outermost = outermost.outer
        if outermost.block is not None and not outermost.block.is_open:
            raise Halt("the try that began this work is over")
        opening, runtime = self.opening, active.runtime
        if opening and runtime and request is not None and not request.is_billed_only:
            self.opening = None
            if reason := opening.objection(whole_request(request, runtime.runs.sanitizer)["messages"]):
                self.refuse(reason)
