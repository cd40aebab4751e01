"""One call of a wrapped agent."""

from typing import Any

from turnspan._base.faults import contained
from turnspan._checks.specs import AgentSpec
from turnspan._model import evidence
from turnspan._runs import dispatch, pauses, scope
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.declared import agent_in
from turnspan._runs.enforcing import reachable_tools
from turnspan._runs.enforcing.enforcement import Check, admit_answer
from turnspan._runs.runtime import Runtime
from turnspan._runs.scope import Activation, Scope
from turnspan._turns.resuming import calls_in
from turnspan._wrap import lazy_results
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.llm_arguments import last_messages


class AgentHooks(CallHooks):
    """Makes one call of an `@agent` function a run."""

    def __init__(self, runtime: Runtime, spec: AgentSpec, function: Any, arguments: tuple[Any, ...]) -> None:
        self.runtime = runtime
        # A target on a framework's method may end up inside the patch that declares the same agent.
        agent, owner = agent_in(scope.in_force()), getattr(function, "__self__", None)
        if agent is not None and (agent.run is not None or owner is None or owner is not agent.facts.key):
            agent = None
        here = scope.resolved(scope.in_force() if agent is None else agent.outside, start=True)
        self.run, context = dispatch.begin_run(runtime.runs, here, spec)
        if agent is not None:
            agent.borrow(self.run)
        self.activation = Activation(Scope(self.run.principal, self.run, declared=agent), context)
        if self.run.principal.guards:
            reachable_tools.agent_calls[self.run] = (function, *arguments)
        self.open_bodies: set[_BodyHooks] = set()
        self.answer_is_in_body = False
        self._longest_text = max((each for each in arguments if type(each) is str), key=len, default="")
        with contained("resuming a conversation"):
            if waiting := calls_in(last_messages(arguments)):
                pauses.resume(self.run, waiting)

    def follow(self, result: Any) -> Any:
        if result is None or type(result) is str:
            return result
        with contained("following an agent's result"), self.activation:
            passed_over: list[Any] = []
            followed = lazy_results.follow(result, self._open_body, passed_over)
            # A pair such as `(text, sources)` has its answer now, and the sources may never be read.
            leads_with_text = isinstance(result, tuple) and bool(passed_over) and result[0] is passed_over[0]
            self.answer_is_in_body = bool(self.open_bodies) and not leads_with_text
            result, guards = followed, self.run.principal.guards
            if guards and not self.run.streams and any(map(lazy_results.holds_lazy_work, passed_over)):
                note_unenforced(guards, None, "an agent returned an iterator that is read outside its run")
        return result

    def _open_body(self) -> CallHooks:
        self.open_bodies.add(body := _BodyHooks(self))
        return body

    def check(self, result: Any) -> Check | None:
        run = self.run
        if not run.principal.guards or self.answer_is_in_body:
            return None
        if run.streams and result is not None and type(result) is not str:
            run.check_answer_when_streamed()
            return None
        return admit_answer(run, run.last_answer() if result is None else result)

    def finish(self, result: Any) -> None:
        if not self.open_bodies:
            reachable_tools.agent_calls.pop(self.run, None)
            self._note_question()
            self.run.leave(result)

    def fail(self, error: BaseException) -> None:
        reachable_tools.agent_calls.pop(self.run, None)
        self._note_question()
        self.run.end("returned", error=error)

    def _note_question(self) -> None:
        """Mark which part of the recorded task was the caller's. Being a part, it is already redacted."""
        writer, text = self.run.writer, self._longest_text
        task = writer.task() if writer.capture.has_journal else ""
        if text and task and not self.run.ended and text.strip() in task:
            evidence.QUESTION.write(writer.span.data, text)


class _BodyHooks(CallHooks):
    """One lazy part of an agent's result, such as a response's body. The run ends with the last of them."""

    def __init__(self, agent: AgentHooks) -> None:
        self._agent, self.runtime = agent, agent.runtime
        self.activation = Activation(agent.activation.scope, agent.activation.context)
        self._is_checked = any(held.guard.check_answer for held in agent.run.principal.guards)
        self._text = bytearray()

    def take(self, item: Any) -> None:
        if self._is_checked and isinstance(item, str | bytes):
            self._text += item.encode(errors="replace") if isinstance(item, str) else item

    def check(self, result: Any) -> Check | None:
        agent = self._agent
        if not (self._is_checked and agent.answer_is_in_body and agent.open_bodies == {self}):
            return None
        answer = agent.run.last_answer() if result is None else result
        return admit_answer(agent.run, self._text.decode(errors="replace") if answer is None else answer)

    def finish(self, result: Any) -> None:
        self._agent.open_bodies.discard(self)
        self._agent.finish(result)

    def fail(self, error: BaseException) -> None:
        if self not in self._agent.open_bodies:
            return
        self._agent.open_bodies.discard(self)
        if not (self._agent.open_bodies and isinstance(error, GeneratorExit)):
            self._agent.fail(error)
