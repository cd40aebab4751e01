"""One run of an agent: it decides where each turn begins and ends."""

import json
import re
import threading
import time
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from turnspan import _grammar as grammar
from turnspan._checks.flags import Checker
from turnspan._errors import Blocked
from turnspan._export.spans import OpenSpan, Recorder, new_id
from turnspan._faults import contained
from turnspan._loop import match_keys
from turnspan._loop.enforcement import admit_answer, enforce, over_budget
from turnspan._loop.failures import outcome_of
from turnspan._loop.history import Delta, History
from turnspan._loop.model_call import Call
from turnspan._loop.prompts import SYSTEM_ROLES, Prompt, ToolDefinitions, system_text
from turnspan._loop.run_span import close_run
from turnspan._loop.scope import Activation, Scope
from turnspan._loop.specs import AgentSpec, Grant
from turnspan._loop.totals import Totals
from turnspan._loop.turn import Turn
from turnspan._loop.turn_span import close_turn
from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.records import Reply, Request, text_of
from turnspan._model.values import Snapshot, printed
from turnspan._text.budget import Budget
from turnspan._text.messages import TURN_KINDS

if TYPE_CHECKING:
    from turnspan._checks.guard import Guard
    from turnspan._loop.inferred_runs import RunMatchState
    from turnspan._runtime import Runtime

_REMEMBERED_MENTIONS = 256


class Run:
    def __init__(
        self,
        runtime: "Runtime",
        spec: AgentSpec,
        scope: Scope,
        outer: Context,
        *,
        inferred: bool = False,
        conversation_id: str | None = None,
        start: int | None = None,
        hollow: bool = False,
    ) -> None:
        """A `hollow` run has no span or record of its own: it hosts a tool called outside any run."""
        self.runtime, self.spec, self.outer, self.inferred = runtime, spec, outer, inferred
        self.hollow = hollow
        self.settings = settings = runtime.settings
        self.parent = parent = scope.run
        self.lock = threading.RLock()
        self.id = f"{new_id(128):032x}"
        self.sanitizer = sanitizer = runtime.sanitizer.for_run()
        self.active_at = time.monotonic()
        self.ended = False
        self.leaving = False  # the agent has returned, and only its stream keeps the run open
        self.checks_on_leaving = False
        self.busy = 0  # calls and wrapped tools under way
        self.trail: RunMatchState | None = None
        self.turn: Turn | None = None
        self.last_turn: Turn | None = None
        self.sealed: list[Turn] = []  # explicit turns that wait for their observations
        self.turns = 0
        self.last_turn_end = 0
        self.streams: list[Call] = []
        self.nested: list[Run] = []
        self.strays: list[SpanData] = []
        self.history = History()
        self.totals = Totals()
        self.checker = Checker(settings.flags)
        self.flags: set[str] = set()
        self.scores: Attributes = {}
        self.unmeasured: set[str] = set()
        self.offer: ToolDefinitions | None = None
        self.cue: str | None = None
        self.state: str | None = None  # as last read
        self.runs_code = self.has_run_tools = self.forces_tool = self.bars_tools = False
        self.rejects_prose = False
        self.prompt: Prompt | None = None
        self.first_prompt: Prompt | None = None
        self.stored_prompt: str | None = None
        self._instructions: str | None = None
        self._system = self._opening = ""
        self._mentions: dict[str, bool] = {}
        self._inherit(scope)

        route = runtime.route()
        sinks = () if hollow else route.sinks
        self.metrics = route.metrics
        name = sanitizer.name(spec.name)
        self.agent_label = (names.AGENT_NAME, None if hollow else name)
        common: Attributes = {} if hollow else {names.AGENT_NAME: name, names.RUN_ID: self.id}
        self.conversation_id: str | None = (
            scope.ambient.conversation_id or (parent.conversation_id if parent else None) or conversation_id
        )
        if self.conversation_id:
            common[names.CONVERSATION_ID] = sanitizer.identifier(self.conversation_id)
        # A nested run shares its caller's trace, and so the limit on that trace's size.
        budget = parent.recorder.budget if parent else Budget(int(settings.content_budget), route.ceiling)
        self.recorder: Recorder = Recorder(route.tracer, sinks, budget, self.id, common)
        self.is_watched = True
        if not hollow:
            self.span: OpenSpan = self._start_span(scope, name, start or time.time_ns())
            self.is_watched = bool(sinks) or self.span.span.is_recording()
            runtime.opened(self)
        self.kinds = settings.content if self.is_watched else frozenset()
        if runtime.replayer is not None:  # a replay compares all the text, and stores none
            self.kinds |= TURN_KINDS | {"messages"}
        self.shows_all_text = self.kinds >= TURN_KINDS and "messages" in self.kinds
        self.has_journal = route.has_journal and not hollow
        self.keeps_evidence = self.has_journal and self.shows_all_text
        if spec.prompt is not None:
            self.prompt = self.first_prompt = runtime.prompts.prompt("template", spec.prompt, sanitizer)

    def _inherit(self, scope: Scope) -> None:
        parent, spec = self.parent, self.spec
        self.guards: list[tuple[Guard, Run]] = list(parent.guards) if parent else []
        if self.hollow and scope.former is not None:
            self.guards = [(guard, self) for guard, _ in scope.former.guards]
        general = None if parent or self.guards or scope.checking else self.settings.guard
        self.guards += [(guard, self) for guard in dict.fromkeys((general, spec.guard)) if guard is not None]
        grants = (spec.permissions, scope.ambient.permissions)
        self.grants: list[Grant] = [grant for grant in grants if grant is not None]
        if parent is not None and spec.permissions is None:
            self.grants += [grant for grant in parent.grants if grant not in self.grants]

    def _start_span(self, scope: Scope, name: str, start: int) -> OpenSpan:
        attributes: Attributes = {names.OPERATION: "invoke_agent", names.INFERRED: self.inferred}
        if scope.ambient.user_id is not None:
            attributes[names.USER_ID] = self.sanitizer.identifier(scope.ambient.user_id)
        if self.parent is not None:
            attributes[names.RUN_PARENT_ID] = self.parent.id
        span = self.recorder.start("run", f"invoke_agent {name}", self.outer, attributes, start)
        self.recorder.announce(span)
        return span

    def begin_call(self, request: Request, explicit: Turn | None, start: int | None = None) -> Call:
        """A call by the loop itself. Raises `Blocked` if a guard refuses it."""
        self.read_state()
        with self.lock:
            self.active_at = time.monotonic()
            now = start or time.time_ns()
            turn = explicit if explicit is not None and not explicit.closed else self.turn
            if self.streams and self.history.is_outgrown_by(request):
                self.end_streams(turn)
            if (
                turn is not None
                and turn.calls_in_flight
                and not (turn.replied and match_keys.has_history(request))
            ):
                return self._begin_beside(turn, request, now)
            is_fresh = turn is not None and turn.replied and self._is_another_conversation(request)
            if (
                turn is not None
                and is_fresh
                and turn.takes_an_aside()
                and not match_keys.looks_like_agent_request(request)
            ):
                return self.begin_call_in_tool(request, turn, turn.span, now)
            delta = self.history.advance(request)
            if not (turn and any(step.native for step in turn.steps)) and self.history.messages:
                self.cue = grammar.read_cue(text_of(self.history.messages[-1]))
            else:
                self.cue = None
            earlier = self.sealed[-1] if self.sealed else turn
            acted = earlier is not None and earlier.replied and not earlier.concluded
            turn = self._turn_for(turn, delta, now, is_fresh=is_fresh)
            is_next_task = (
                delta.dropped and earlier and earlier.concluded and not match_keys.has_history(request)
            )
            turn.facts.dropped_messages += 0 if is_fresh or is_next_task else delta.dropped
            instructions, offer = self._read_setup(request, delta)
            turn.prompt, turn.offer = self.prompt, self.offer or turn.offer
            self.enforce_budget(turn)
            call = Call(self, turn, turn.span, request, now, leads=True)
            with contained("reading a request"):
                call.write_input(request, delta, instructions, offer, acted=acted)
            return call

    def _is_another_conversation(self, request: Request) -> bool:
        """It has no history and a prompt of its own, as a summary's or a critic's has."""
        if not self._system or match_keys.has_history(request) or self.history.resembles(request):
            return False
        return not system_text(request, request.messages()).startswith(self._system[: len(self._system) // 2])

    def _turn_for(self, turn: Turn | None, delta: Delta, now: int, *, is_fresh: bool) -> Turn:
        continues = False
        with contained("reading observations"):
            if self.sealed:
                self.sealed[-1].observe(delta)
            elif turn is not None and (turn.replied or turn.steps):
                continues = turn.observe(delta, is_fresh=is_fresh)
        self._close_sealed(now)
        if turn is not None and (turn.explicit or continues or not (turn.replied or turn.steps)):
            return turn
        return self.open_turn(now, explicit=False)

    def _begin_beside(self, turn: Turn, request: Request, now: int) -> Call:
        """Calls that overlap share a turn, and leave the history to the first of them."""
        self.enforce_budget(turn)
        return self._begin_whole(request, turn, turn.span, now, leads=True)

    def begin_call_in_tool(
        self, request: Request, turn: Turn | None, tool: OpenSpan, start: int | None
    ) -> Call:
        with self.lock:
            if self.guards and (refusal := over_budget(self, 0)) is not None:
                raise refusal
            return self._begin_whole(request, turn, tool, start or time.time_ns(), leads=False)

    def _begin_whole(
        self, request: Request, turn: Turn | None, parent: OpenSpan, now: int, *, leads: bool
    ) -> Call:
        call = Call(self, turn, parent, request, now, leads=leads)
        if self.keeps_evidence:
            call.span.data.evidence["aside"] = True  # the next request does not build on this one
        if self.is_watched:
            with contained("reading a request"):
                offer = self.runtime.prompts.offer(request, self.offer, self.sanitizer)
                whole = Delta("first", request.messages(), 0)
                call.write_input(request, whole, request.instructions, offer, acted=self.turns > 1)
        return call

    def _read_setup(self, request: Request, delta: Delta) -> tuple[str | None, ToolDefinitions | None]:
        """Brings the prompt and tools up to date, and returns those of them that changed."""
        prompts, messages, everything = (
            self.runtime.prompts,
            self.history.messages,
            self.settings.full_history,
        )
        offer = prompts.offer(request, self.offer, self.sanitizer) or (
            self.offer if request.keeps_tools else None
        )
        new_offer = offer if everything or offer is not self.offer else None
        new_instructions = (
            request.instructions if everything or request.instructions != self._instructions else None
        )
        self.offer, self._instructions = offer, request.instructions
        choice = request.parameters.get("tool_choice")
        self.bars_tools = choice in ("none", {"type": "none"})
        self.forces_tool = type(choice) is dict and not self.bars_tools
        system = system_text(request, messages)
        # A scratchpad that grows inside the system text is not another prompt.
        if system and system != self._system and not (delta.shape == "grown" and self._system):
            self._system = system
            self._mentions.clear()
            if self.spec.prompt is None:
                self.prompt = prompts.prompt("system", system, self.sanitizer)
        if self.turns <= 1 and not self._opening:
            self._opening = next((text_of(m) for m in messages if m["role"] not in SYSTEM_ROLES), "")
            if self.prompt is None and self._opening:
                self.prompt = prompts.prompt("first_message", self._opening, self.sanitizer)
        self.first_prompt = self.first_prompt or self.prompt
        return new_instructions, new_offer

    def prompt_mentions(self, name: str) -> bool:
        found = self._mentions.get(name)
        if found is None:
            texts = (self.spec.prompt or "", self._system, self._opening)
            word = rf"(?<![a-z0-9_]){re.escape(name.lower())}(?![a-z0-9_])"
            found = len(name) <= 64 and any(re.search(word, text.lower()) for text in texts)
            if len(self._mentions) < _REMEMBERED_MENTIONS:
                self._mentions[name] = found
        return found

    def enforce_budget(self, turn: Turn) -> None:
        if self.guards and (refusal := over_budget(self, turn.facts.index)) is not None:
            turn.refusal, turn.replied_at = refusal, time.time_ns()
            if self.trail is not None:
                self.runtime.trails.expect_retry(self.trail)
            raise refusal

    def open_turn(self, now: int, *, explicit: bool) -> Turn:
        previous, state = self.turn, self.state
        if previous is not None and not previous.explicit:
            previous.state_after = previous.state_after or state
            if explicit and previous.replied:
                previous.sealed_at = now
                self.sealed.append(previous)
            else:
                close_turn(previous, now, is_last=False)
        self.turns += 1
        self.turn = self.last_turn = Turn(self, self.turns, now, state, explicit=explicit)
        return self.turn

    def seal(self, turn: Turn) -> None:
        """An explicit turn's block has ended. The next request may still hold its observations."""
        with self.lock:
            self.end_streams(turn, only_paused=True)
            turn.sealed_at = now = time.time_ns()
            turn.state_after = turn.state_after or self.state
            if self.turn is turn:
                self.turn = None
            self._close_sealed(now)
            if turn.replied and not turn.concluded:
                self.sealed.append(turn)
            else:
                close_turn(turn, now, is_last=turn.concluded)

    def _close_sealed(self, now: int, *, is_last: bool = False) -> None:
        while self.sealed:
            close_turn(self.sealed.pop(0), now, is_last=is_last)

    def read_state(self) -> None:
        """Never under our lock: the callable may take one of the program's, whose holder calls a tool."""
        if self.spec.state is not None and "state" in self.kinds and not self.lock._is_owned():  # type: ignore[attr-defined]
            self.state = None
            with contained("the state callable"):
                self.state = self.state_text(self.spec.state())

    def state_text(self, state: Any) -> str:
        return json.dumps(self.sanitizer.value(Snapshot(state).value), ensure_ascii=False)

    def keep(self, data: SpanData, turn: Turn | None) -> None:
        """Holds a finished chat or tool span for the entry that it belongs in."""
        if turn is not None and not turn.closed:
            turn.children.append(data)
        elif self.has_journal:
            self.strays.append(data)

    def after_call(self, call: Call, reply: Reply | None) -> None:
        if call in self.streams:
            self.streams.remove(call)
        if self.leaving and not self.streams:
            self.end_with_answer(call, checked=self.checks_on_leaving)
        elif self.trail is not None and call.leads and not self.ended:
            self.runtime.trails.after_call(self.trail, call, reply)

    def end_with_answer(self, call: Call, *, checked: bool) -> None:
        """The reply to `call` ends the run, so it is that call which must raise a refusal."""
        if checked and call.turn is not None and call.turn.concluded:
            self.check_answer(call)
        self.end("returned", error=call.refusal)

    def check_answer(self, call: Call) -> None:
        if self.guards and call.turn is not None:
            call.turn.is_checked = True
            try:
                with Activation(Scope(checking=True), self.span.context):
                    enforce(admit_answer(self, call.turn.facts.answer))
            except Blocked as refusal:
                call.refusal = refusal

    def end_streams(self, turn: Turn | None = None, *, only_paused: bool = False) -> None:
        for call in list(self.streams):
            tap = call.stream
            if tap is not None and turn in (None, call.turn) and (tap.paused_at or not only_paused):
                tap.end()

    def leave(self, result: Any) -> None:
        """The agent has returned. If it has handed a stream to its caller, the run goes on."""
        self.read_state()
        with self.lock:
            self.end_streams(only_paused=type(result) is not str and result is not None)
            if self.streams:
                self.leaving = True
            else:
                self.end("returned", result=result)

    def end(self, reason: str, *, result: Any = None, error: BaseException | None = None) -> None:
        for nested in self.nested:
            nested.end(reason)
        if not self.ended:
            self.read_state()
        with self.lock:
            if self.ended:
                return
            self.leaving = False
            trail, self.trail = self.trail, None
            self.end_streams()
            self.ended = True
            now = time.time_ns()
            outcome = None if error is None else outcome_of(error, self.settings.control_flow)
            if self.turn is not None and type(result) is str:
                self.turn.was_returned = result.strip() == (self.turn.facts.answer or "").strip()
            with contained("ending a run"):
                self._close_turns(now, outcome, error)
            close_run(self, now, reason, result, outcome, error)
            self.runtime.closed(self, trail)
            self.history, self.turn, self.last_turn, self.nested = History(), None, None, []

    def _close_turns(self, now: int, outcome: str | None, error: BaseException | None) -> None:
        turn = self.turn
        self._close_sealed(now, is_last=turn is None)
        if turn is None:
            return
        if error is not None and outcome is not None and (outcome == "blocked" or not turn.concluded):
            turn.interrupt(outcome, error, printed(error) if self.shows_all_text else None)
        turn.state_after = turn.state_after or self.state
        close_turn(turn, now, is_last=True)
