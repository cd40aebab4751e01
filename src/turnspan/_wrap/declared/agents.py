"""Declaring a framework's agents, by a hook or by wrapping a method."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.steps import Steps
from turnspan._model.values import Snapshot
from turnspan._runs import dispatch, scope
from turnspan._runs.declared import AgentFacts, DeclaredRun, agent_in
from turnspan._runs.enforcing.enforcement import Check, admit_answer, enforce_async
from turnspan._runs.forwarding import WaitingSpan
from turnspan._runs.run import Outcome, Run
from turnspan._runs.scope import Activation, Scope
from turnspan._turns import notes
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.declared.patches import Declaration, FrameworkPatches, scope_under


class DeclaredAgent(Declaration):
    """An agent, a group or a side job that a framework has begun. Times are in nanoseconds since the epoch.

    If it `is_repeat`, it only declares again the agent that it is directly inside, and does not end that.
    """

    def __init__(
        self,
        patches: FrameworkPatches,
        facts: AgentFacts,
        parent: Declaration | Scope | None = None,
        start: int = 0,
        outer: Context | None = None,
    ) -> None:
        super().__init__()
        outside = scope_under(parent)
        agent, is_in_tool = agent_in(outside), outside.tool is not None and not outside.tool.ended
        self.is_repeat = agent is not None and not is_in_tool and agent.is_described_by(facts)
        if agent is not None and self.is_repeat:
            agent.learn(facts)
        else:
            outer = dispatch.outer_context(outside) if outer is None else outer
            patches.agents.add(agent := DeclaredRun(patches.runtime.runs, facts, outside, outer, start))
            agent.framework = patches.name
        self.declared, self.scope = agent, Scope(outside.principal, declared=agent)
        self.answer: Any = None  # what `end` takes if it is given none

    @property
    def run(self) -> Run | None:
        """Its run, once that has started."""
        return self.declared.run

    @property
    def guarded_tools(self) -> Container[str]:
        """The tools that are sure to be called through `patch_tool`. Others are checked at the reply."""
        return self.declared.speaker.guarded_tools

    @guarded_tools.setter
    def guarded_tools(self, names: Container[str]) -> None:
        self.declared.speaker.guarded_tools = names

    def started(self) -> Run:
        """The run that takes the next turn, which is started if need be."""
        return self.declared.speaker.started()

    def hand_over(self, name: str | None, guarded_tools: Container[str] | None = None) -> None:
        """Give the later turns to the agent of this name, if it is another."""
        self.declared.hand_over(name, guarded_tools)

    async def accept(self, answer: Any) -> None:
        """Take the open turn's call of an output tool as this answer. Raises `Blocked` if a guard refuses."""
        if (run := self.declared.speaker.run) is None or (turn := run.state.turn) is None:
            return
        text = run.writer.result_text(Snapshot(answer).value, is_pieces=False) or ""
        run.note(turn, notes.Answer(text))
        if (lead := run.answers_for) is not None and lead.principal.guards and lead.checked_turn is not turn:
            lead.checked_turn = turn
            try:
                with Activation(Scope(lead.principal.for_answer_check()), lead.writer.span.context):
                    await enforce_async(admit_answer(lead, text))
            except Blocked as refusal:
                self.declared.stop(refusal)
                raise

    def end(self, answer: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        """End it with its answer, an `Outcome` or an exception. With none, its last turn decides."""
        answer = self.answer if answer is None else answer
        if not self.is_repeat:
            self.declared.end(answer, error, at)
        elif answer is not None:
            self.declared.answer = answer


def current_agent() -> DeclaredAgent | None:
    """The innermost declared agent in scope, as a repeat, whose `end` leaves it open."""
    here = scope.in_force()
    if (declared := agent_in(here)) is None:
        return None
    agent = object.__new__(DeclaredAgent)
    Declaration.__init__(agent)
    agent.declared, agent.is_repeat, agent.answer = declared, True, None
    agent.scope = Scope(here.principal, declared=declared)
    return agent


def patch_agent(
    patches: FrameworkPatches, owner: Any, method: str, describe: Callable[..., AgentFacts | None]
) -> None:
    """Make each call of a method an agent's run. `describe(instance, args, kwargs)` may give None to pass."""

    def begin(instance: Any, args: Any, kwargs: Any) -> CallHooks | None:
        if (facts := patches.ask(describe, instance, args, kwargs)) is None:
            return None
        return _AgentHooks(patches, dataclasses.replace(facts, key=instance) if facts.key is None else facts)

    patches.wrap(owner, method, begin)


class _AgentHooks(CallHooks):
    """One call of a method that runs an agent."""

    intercepts = True

    def __init__(self, patches: FrameworkPatches, facts: AgentFacts) -> None:
        self.runtime, self._patches, self._facts = patches.runtime, patches, facts
        self._agent = agent = DeclaredAgent(patches, facts)
        context = agent.scope.trace_context()
        if not agent.is_repeat:
            agent.declared.checks_result = True
            span = WaitingSpan(lambda: agent.declared.speaker.run or agent.run, context)
            context = trace.set_span_in_context(span, context)
        self.activation = Activation(agent.scope, context)

    def steps(self, body: Callable[[], Any], *, is_async: bool) -> Steps:
        """Give the program a guard's refusal, and not an error that the framework has made of it."""
        try:
            return (yield body)
        except Exception as error:
            if (refusal := self._agent.declared.root.refusal) is None or refusal is error:
                raise
        raise refusal

    def take(self, item: Any) -> None:
        if self._facts.read_item is not None:
            self._patches.ask(self._facts.read_item, self._agent, item)

    def check(self, result: Any) -> Check | None:
        agent, declared = self._agent, self._agent.declared
        declared.refuse_if_stopped()
        if self._facts.read_result is not None and result is not None:
            agent.answer = self._patches.ask(self._facts.read_result, result)
        run = declared.run
        if agent.is_repeat or run is None or run.answers_for is not run or not run.principal.guards:
            return None
        answer = declared.answer if agent.answer is None else agent.answer
        answer = run.last_answer() if answer is None else answer
        was_checked = run.checked_turn is not None and answer == run.checked_turn.facts.answer
        return (
            None
            if was_checked or answer is None or isinstance(answer, Outcome)
            else admit_answer(run, answer)
        )

    def finish(self, result: Any) -> None:
        self._agent.end()

    def fail(self, error: BaseException) -> None:
        if not self._agent.is_repeat:
            self._agent.declared.checks_result = False
        has_answered = isinstance(error, GeneratorExit) and self._agent.answer is not None
        self._agent.end(error=None if has_answered else error)
