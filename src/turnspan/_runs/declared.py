"""`DeclaredRun`: an agent that a framework has declared. Its run starts at its first model call or tool."""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.locks import Lock, RLock
from turnspan._checks.specs import AgentSpec
from turnspan._model import evidence
from turnspan._read.failures.exceptions import outcome_of
from turnspan._runs import dispatch
from turnspan._runs.forwarding import with_real_span
from turnspan._runs.run import Outcome, Run
from turnspan._runs.scope import Scope, resolved
from turnspan._runs.tracker import RunTracker
from turnspan._turns.states import RunKind

_borrowing = Lock()  # so that of two agents side by side, only one takes the program's own run


class Role(Enum):
    """What a declared piece of work is."""

    AGENT = auto()
    GROUP = auto()  # a crew, a group chat or a graph, whose members take the turns
    SIDE_JOB = auto()  # a summary or a guardrail, whose model calls cost but are no turns


@dataclass(slots=True, frozen=True)
class AgentFacts:
    """What a framework knows of an agent as it begins. With no name, the agent takes the program's."""

    name: str | None
    user_id: object = None
    conversation_id: object = None
    role: Role = Role.AGENT
    key: object = None  # the framework's own object, by which an agent that is declared twice is known
    guarded_tools: Container[str] = ()  # the tools that are sure to be called through `patch_tool`
    read_result: Callable[[Any], Any] | None = None  # gives the answer in what the method returned
    read_item: Callable[[Any, Any], object] | None = None  # is given the agent, and each item that it yields
    is_resumed: bool = False  # it takes up a run that paused, whose last actions may have been declined


def agent_in(scope: Scope) -> "DeclaredRun | None":
    """The innermost declared agent of a scope that has not ended."""
    agent = cast("DeclaredRun | None", scope.declared)
    return agent_in(agent.outside) if agent is not None and agent.ended else agent


class DeclaredRun:
    """One declared agent, group or side job. Any thread may use it."""

    outside: Scope
    outer: Context
    ended: bool

    def __init__(
        self, tracker: RunTracker, facts: AgentFacts, outside: Scope, outer: Context, start: int = 0
    ) -> None:
        """`outside` and `outer` are the scope and the OpenTelemetry context that it begins in."""
        while (around := cast("DeclaredRun | None", outside.declared)) is not None and around.ended:
            outside = around.outside._replace(principal=outside.principal)
        self.user_id = None if facts.user_id is None else str(facts.user_id)
        if around is not None and outside.tool is None and around.is_for_another(self.user_id):
            outside, outer, around = Scope(outside.principal), around.root.outer, None
        self.tracker, self.facts, self.name, self.role = tracker, facts, facts.name, facts.role
        self.outside, self.outer, self.start = outside, outer, start or time.time_ns()
        self.root: DeclaredRun = self if around is None else around.root
        if around is not None:
            self.user_id = around.user_id or self.user_id
            self.role = Role.SIDE_JOB if around.is_side_job else self.role
        self.is_side_job: bool = self.role is Role.SIDE_JOB
        self.guarded_tools = facts.guarded_tools
        self.run: Run | None = None
        self.framework = ""  # the name of the integration that declared it
        self.ended = False
        self.answer: Any = None  # as a second declaration of it has told
        self.is_borrowed = False  # its run is that of the program's own `@agent`, which also ends it
        self.checks_result = False  # a wrapper has the guards check its answer before the program gets it
        self.refusal: Blocked | None = None  # on the root: what has stopped the whole request
        self._successor: DeclaredRun | None = None  # the agent that it has handed over to
        self._lock = RLock()

    @property
    def speaker(self) -> "DeclaredRun":
        """The agent that takes the next turn: this one, or the one that it has handed over to."""
        return self._successor or self

    @property
    def is_resumed(self) -> bool:
        """Whether it takes up a run that paused."""
        return self.facts.is_resumed

    def is_for_another(self, user_id: str | None) -> bool:
        """Whether the framework has said that this is some other user's work."""
        return bool(user_id and self.user_id) and user_id != self.user_id

    def is_described_by(self, facts: AgentFacts) -> bool:
        """Whether these facts, given directly inside it, only declare it again."""
        if self.ended or self.is_side_job or facts.role is Role.SIDE_JOB:
            return False
        if self.is_for_another(None if facts.user_id is None else str(facts.user_id)):
            return False
        if facts.key is not None and self.facts.key is not None and facts.key is self.facts.key:
            return True
        is_alike = facts.role is self.role and facts.name == self.speaker.name
        return is_alike and (facts.name is not None or facts.key is None or self.facts.key is None)

    def learn(self, facts: AgentFacts) -> None:
        """Take from a second declaration what the first did not know."""
        self.speaker.guarded_tools = self.speaker.guarded_tools or facts.guarded_tools
        self.name = self.name or facts.name
        if self.user_id is None and facts.user_id is not None:
            self.user_id = str(facts.user_id)
        if self.facts.conversation_id is None:
            self.facts = replace(self.facts, conversation_id=facts.conversation_id)

    def resolve(self, scope: Scope, *, start: bool) -> Scope:
        """`scope`, with the run that work done in it belongs to. With `start`, that run is started."""
        agent = self.speaker
        if start and self.run is None and self.user_id and self.outside.principal.user_id is None:
            self.user_id = scope.principal.user_id or self.user_id  # a `context` inside it comes first
        is_aside = self.is_side_job and not self.ended
        run = None if self.ended or is_aside else agent.started() if start else agent.run
        tool = None if scope.tool is None or scope.tool.ended else scope.tool
        if run is None and (self.ended or (run := self.run) is None):
            around = resolved(self.outside._replace(principal=scope.principal, llm=scope.llm), start=start)
            around = around._replace(declared=self) if is_aside else around
            return around if tool is None else around._replace(tool=tool)
        principal = scope.principal.inside(run.principal)
        return scope._replace(principal=principal, run=run, tool=tool, declared=self)

    def started(self) -> Run:
        """Its run, which is started if need be, after those of the agents round it."""
        with self._lock:
            if self.run is None:
                lead = agent_in(self.outside)
                is_successor = lead is not None and lead.speaker is self
                here = resolved(self.outside, start=not is_successor)
                with _borrowing:
                    is_mine = here.declared is None and here.run and self._stands_for(here.run, here)
                    if is_mine and here.run is not None:
                        here.run.declared = self
                if is_mine and here.run is not None:
                    self.borrow(here.run)
                    return here.run
                self.run = self._start(here, is_successor=is_successor)
            return self.run

    def _stands_for(self, run: Run, here: Scope) -> bool:
        """Whether this is the agent that the program has put its own `@agent` round."""
        if here.tool is not None or run.kind is not RunKind.WRAPPED:
            return False
        if (first := run.declared) is not None:
            return first.ended and first.name == self.name and not self.is_for_another(first.user_id)
        return (turn := run.state.turn) is None or not turn.pending()  # or else it is that action's tool

    def borrow(self, run: Run) -> None:
        """Take the run of the program's own `@agent` for this agent's."""
        self.run, self.is_borrowed, run.declared, run.told = run, True, self, None
        if self.user_id is not None:
            run.writer.name_user(self.user_id)
        if self.facts.conversation_id is not None:
            run.writer.join_conversation(str(self.facts.conversation_id))

    def _start(self, here: Scope, *, is_successor: bool) -> Run:
        name = self.name or self.tracker.unnamed_agent.name
        parent, outer = here.run, with_real_span(self.outer)
        if is_successor and parent is not None:
            outer = trace.set_span_in_context(parent.writer.turn_span(parent.state.turn).span, outer)
        else:
            parent, outer = dispatch.place_run(here, name, outer)
        if here.tool is not None:
            outer = trace.set_span_in_context(here.tool.span.span, outer)
        conversation = self.facts.conversation_id
        run = self.tracker.start_run(
            RunKind.WRAPPED,
            AgentSpec(name),
            here.principal._replace(user_id=here.principal.user_id or self.user_id),
            parent,
            outer,
            conversation_id=None if conversation is None else str(conversation),
            start=self.start,
            is_declared=True,
        )
        run.declared = self
        # As for an inferred run, an answer is checked at the reply, unless it is a member's and a
        # wrapper will check the whole group's.
        if parent is None:
            run.answers_for = run
        elif here.tool is None and (lead := parent.declared) is not None:
            is_member = (turn := parent.state.turn) is None or not turn.pending()
            if is_successor or is_member:
                parent.delegate, parent.told = run, None
                run.answers_for = parent.answers_for if is_successor or not lead.checks_result else None
        return run

    def hand_over(self, name: str | None, guarded_tools: Container[str] | None = None) -> None:
        """Give the later turns to another agent, whose run goes under this one's."""
        with self._lock:
            earlier = self.speaker
            if self.ended or self.is_side_job:
                return
            if self.run is None:
                self.name = name
            elif name == self.name:
                self._successor = None
            elif name != earlier.name:
                inside = Scope(self.outside.principal, declared=self)
                facts = AgentFacts(name, guarded_tools=earlier.guarded_tools)
                self._successor = DeclaredRun(self.tracker, facts, inside, self.outer)
                self._successor.framework = self.framework
            if guarded_tools is not None:
                self.speaker.guarded_tools = guarded_tools
        if earlier is not self and earlier is not self.speaker:
            earlier.end(Outcome.DONE)

    def stop(self, refusal: Blocked) -> None:
        """Refuse every later model call of the request, since a framework may catch a guard's refusal."""
        self.root.refusal = self.root.refusal or refusal

    def refuse_if_stopped(self) -> None:
        """Raise the `Blocked` that has stopped the request, if one has."""
        if self.root.refusal is not None:
            raise self.root.refusal

    def end(self, answer: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        """End it, and its run if it has one. A second call does nothing."""
        with self._lock:
            if self.ended:
                return
            self.ended, run = True, self.run
        answer = self.answer if answer is None else answer
        if error is not None and outcome_of(error, ()) is None:  # it hands over to the graph round it
            answer, error = Outcome.DONE, None
        if not isinstance(error, Blocked) and self.root.refusal is not None:
            error = self.root.refusal
        if self._successor is not None:
            self._successor.end(answer, error, at)
        if run is None:
            return
        for call in list(run.watched_calls):  # no hook will tell how these end
            call.end_watched(error, at)
        run.told = answer
        evidence.FRAMEWORK.write(run.writer.span.data, self.framework)
        if not self.is_borrowed:
            run.finish("returned", error=error, at=at)
