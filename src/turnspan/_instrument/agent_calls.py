"""One call of a wrapped agent."""

from typing import Any

from turnspan._instrument.call_hooks import CallHooks
from turnspan._loop import dispatch, scope
from turnspan._loop.enforcement import Check, admit_answer
from turnspan._loop.scope import Activation, Scope
from turnspan._loop.specs import AgentSpec
from turnspan._runtime import Runtime


class AgentHooks(CallHooks):
    """Makes one call of an `@agent` function a run."""

    def __init__(self, runtime: Runtime, spec: AgentSpec) -> None:
        self.runtime = runtime
        self.run, context = dispatch.begin_run(runtime.runs, scope.live(), spec)
        self.activation = Activation(Scope(self.run.principal, self.run), context)

    def check(self, result: Any) -> Check | None:
        run = self.run
        if not run.principal.guards:
            return None
        if run.streams and result is not None and type(result) is not str:
            run.check_answer_when_streamed()
            return None
        turn = run.state.last_turn
        return admit_answer(run, turn.facts.answer if result is None and turn is not None else result)

    def finish(self, result: Any) -> None:
        self.run.leave(result)

    def fail(self, error: BaseException) -> None:
        self.run.end("returned", error=error)
