"""One call of a wrapped agent."""

from typing import TYPE_CHECKING, Any

from turnspan._instrument.call_hooks import CallHooks
from turnspan._loop import dispatch, scope
from turnspan._loop.enforcement import Check, admit_answer
from turnspan._loop.scope import Activation, Scope
from turnspan._loop.specs import AgentSpec

if TYPE_CHECKING:
    from turnspan._runtime import Runtime


class AgentHooks(CallHooks):
    def __init__(self, runtime: "Runtime", spec: AgentSpec) -> None:
        here = scope.live()
        self.runtime = runtime
        self.run, context = dispatch.begin_run(runtime, here, spec)
        self.activation = Activation(Scope(here.ambient, self.run, checking=here.checking), context)

    def check(self, result: Any) -> Check | None:
        run = self.run
        if not run.guards:
            return None
        if run.streams and result is not None and type(result) is not str:
            run.checks_on_leaving = True  # the answer is still to come
            return None
        turn = run.last_turn
        return admit_answer(run, turn.facts.answer if result is None and turn is not None else result)

    def finish(self, result: Any) -> None:
        self.run.leave(result)

    def fail(self, error: BaseException) -> None:
        self.run.end("returned", error=error)
