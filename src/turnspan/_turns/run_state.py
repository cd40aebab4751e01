"""`RunState`: the state machine of one run, and the records that it gives back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from turnspan._base.faults import contained
from turnspan._checks.history import RunHistory
from turnspan._checks.rules import Checker
from turnspan._model.facts import TurnFacts
from turnspan._model.records import Request, text_of
from turnspan._read import grammar
from turnspan._turns import notes, transitions
from turnspan._turns.actions import Action
from turnspan._turns.guesses import choices, compaction, side_calls
from turnspan._turns.guesses.endings import Departure
from turnspan._turns.guesses.observations import is_sent_back
from turnspan._turns.guesses.side_calls import looks_like_agent_request
from turnspan._turns.guesses.verdicts import Verdict, can_act, result_beside_quotation, verdict_on
from turnspan._turns.history import LONGEST_QUOTED, Delta, History, Trail, has_history
from turnspan._turns.inputs import CallEnd, EarlierCall, Interruption, Refusal, RunOptions, ToolEnd, ToolStart
from turnspan._turns.prompts import Prompt, PromptState, ToolDefinitions
from turnspan._turns.provider_calls import AwaitedCalls
from turnspan._turns.states import CallRole, ReadAs, RunKind, RunPhase, Standing, TurnPhase
from turnspan._turns.turn import LoopStyle, Totals, Turn


@dataclass(slots=True, frozen=True)
class Placement:
    """Where a model call was put, and what its request has that the run had not seen."""

    role: CallRole
    turn: Turn | None
    turns_used: int  # what counts against `max_turns` if the call is made; 0 for a side call
    delta: Delta | None = None  # for a main call; any other is recorded whole
    instructions: str | None = None
    tools: ToolDefinitions | None = None
    cue: str | None = None
    follows_action: bool = False  # its new messages may hold observations
    is_first_turn: bool = True
    is_beside_loop: bool = False  # a side call that no tool made, such as a critic's
    acted: Sequence[Action] = ()  # those of the turn before, whose results it brings
    instructions_size: int = 0  # new to the run or not
    tools_size: int = 0
    is_chained: bool = False


class Ending(NamedTuple):
    """How a run ended."""

    at: int
    outcome: str
    reason: str
    last_turn: Turn | None


class RunState:
    """Decides where each turn of a run begins and ends. Its `on_*` methods are the only way to change it.

    Times are in nanoseconds since the epoch. A transition may close turns, which `take_closed` hands over.
    """

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.is_inferred = options.kind in (RunKind.INFERRED, RunKind.MARKED_TURNS)  # no `@agent` marks it
        self.phase = RunPhase.OPEN
        self.turn: Turn | None = None  # the open one
        self.last_turn: Turn | None = None
        self.turn_count = 0
        self.work_under_way = 0  # model calls, wrapped tools and `turn()` blocks
        self.history = History(is_weighed=self.is_inferred)
        self.prompts = PromptState(options.template, options.tool_lists)
        self.style = LoopStyle()
        self.trail = Trail()
        self.for_rules = RunHistory() if options.keeps_history else None
        self.is_paused = False  # the program has stopped to wait for a person
        self.totals = Totals()
        self._checker = Checker(options.flags)
        self._agent_state: str | None = None
        self._awaited_calls = AwaitedCalls()
        self._sealed: list[Turn] = []
        self._closed: list[Turn] = []
        self._last_turn_end = 0
        self._unread_replies = 0  # a loop loses nothing when it drops these from its history
        self._extra_calls = 0  # calls that overlap or resume a turn's own; each counts against `max_turns`

    @property
    def takes_requests(self) -> bool:
        """Whether the loop's next request can still join the run."""
        return self.phase in (RunPhase.OPEN, RunPhase.RETURNED)

    @property
    def has_answered(self) -> bool:
        """Whether this is an inferred run that is over, unless its loop goes straight on."""
        turn = self.turn
        return (
            self.options.kind is RunKind.INFERRED and turn is not None and turn.standing is Standing.ANSWERED
        )

    def verdict_on(self, request: Request) -> Verdict | None:
        """What the request shows the open turn's reply to have been, if not the answer it looked like."""
        if (turn := self.turn) is None or turn.is_plain_tool_call:
            return None
        return verdict_on(turn, request, self.history, self.prompts, self.trail)

    def is_side_call(self, request: Request) -> bool:
        """Whether the request is no step of the loop, but a simulated user's or a critic's, say."""
        if request.tools or request.chained:
            return False
        if (turn := self.turn) is None:
            return not self.turn_count and side_calls.opens_as_simulated_user(request)
        return side_calls.is_side_call(
            turn, request, self.history, self.prompts, self.trail, not self.is_inferred
        )

    def is_worker(self, request: Request) -> bool:
        """Whether the request opens another loop, while the run's own is under way on another call stack."""
        turn, ours = self.turn, request.path.calls
        if turn is None or turn.explicit or turn.failure is not None or not ours or has_history(request):
            return False
        if not (turn.replied or can_act(self.prompts, self.trail)):
            return False  # the call under way is the one in the background, such as for a title
        if not self.work_under_way and self.history.is_extended_by(request):
            return False  # a retry, whose failed step lives on only in a kept traceback
        is_elsewhere = any(call() is not None and call not in ours for call in self.trail.opener.calls)
        is_same = len(request.items) == len(self.history.messages) and not self.history.is_edited_in(request)
        is_same = is_same and request.instructions == self.prompts.instructions  # as a hedged request is
        return is_elsewhere and not is_same and looks_like_agent_request(request)

    def turn_for(self, marked: Turn | None) -> Turn | None:
        """The turn that work belongs to, given the `turn()` block that it stands in, if any."""
        return marked if marked is not None and not marked.closed else self.turn

    def turns_used(self, turn: Turn) -> int:
        """What counts against a guard's `max_turns`, up to and including this turn."""
        return turn.facts.index + self._extra_calls

    @property
    def repeats(self) -> int:
        """How many times in a row the same action has come, for a guard's `max_repeats`."""
        return self._checker.repeats.count

    def take_closed(self) -> list[Turn]:
        """Hand over the turns that have closed since this was last called, in order."""
        closed, self._closed = self._closed, []
        return closed

    def on_wrapped_tools(self, names: Collection[str]) -> None:
        """These are the casefolded names of the tools that are wrapped in this process."""
        self.prompts.wrapped_tools = names

    def on_request(self, request: Request, now: int, marked: Turn | None = None) -> Placement:
        """The loop is about to call the model. `on_call_start` or `on_call_refused` must follow."""
        turn = self.turn_for(marked)
        if turn is not None and turn.calls_in_flight and not (turn.replied and has_history(request)):
            return self._outside_history(CallRole.OVERLAPPING, turn, request)
        is_fresh = (
            turn is not None
            and turn.replied
            and bool(self.prompts.system)
            and not has_history(request)
            and side_calls.lacks_system_prompt(request, self.history, self.prompts)
        )
        awaits_results = is_fresh and turn is not None and not turn.explicit and turn.awaits_results
        is_beside = (awaits_results and not looks_like_agent_request(request)) or self.is_side_call(request)
        if is_beside and (turn is None or turn.side_requests < side_calls.MOST_IN_A_TURN):
            return self._outside_history(CallRole.SIDE, turn, request, is_beside_loop=True)
        return self._advance(request, turn, now, is_fresh=is_fresh)

    def on_side_request(self, request: Request, turn: Turn | None) -> Placement:
        """A tool is about to call the model. `on_call_start` or `on_call_refused` must follow."""
        return self._outside_history(CallRole.SIDE, turn, request)

    def on_call_start(self, placement: Placement, request: Request) -> None:
        """The request that was just placed is sent."""
        turn = placement.turn
        self.work_under_way += 1
        self._extra_calls += placement.role is CallRole.OVERLAPPING
        if placement.is_beside_loop:
            self.trail.on_side_request(request, side_calls.role_of(request))
            if turn is not None:
                turn.side_requests += 1
        elif turn is not None and placement.role is not CallRole.SIDE:
            turn.calls_in_flight += 1
            turn.model = request.model or turn.model

    def on_call_refused(self, placement: Placement, refusal: Refusal, now: int) -> None:
        """A guard refuses the request that was just placed."""
        if (turn := placement.turn) is not None and placement.role is not CallRole.SIDE:
            turn.refusal, turn.replied_at = refusal, now

    def on_resume(self, actions: list[Action], at: int, earlier: Sequence[EarlierCall] = ()) -> Turn:
        """The run opens by carrying out actions that the model asked an earlier run for."""
        turn = self._open_turn(at, explicit=False)
        transitions.on_resume(turn, actions, earlier)
        return turn

    def on_pause(self) -> None:
        """The program stops to wait for a person."""
        self.is_paused = True

    def on_reply(self, placement: Placement, end: CallEnd) -> None:
        """A model call has ended, with a reply or without."""
        turn = placement.turn
        self._work_ended(turn, end.at)
        if end.spent is not None:
            self.totals = self.totals.plus(end.spent)
            if turn is not None:
                turn.totals = turn.totals.plus(end.spent)
        if end.provider_calls:
            is_open = turn is not None and not turn.closed
            unwritten = cast("list[Action]", turn.facts.provider_calls) if turn and is_open else []
            unwritten += self._awaited_calls.join(end.provider_calls, unwritten)
            end.provider_calls = [] if is_open else unwritten
        if turn is None or placement.role is CallRole.SIDE:
            self.trail.side_reply = end.side_reply[:LONGEST_QUOTED] or self.trail.side_reply
            return
        turn.calls_in_flight -= 1
        if end.choices and not turn.closed:
            self.prompts.add_tools(end.choices[0].added_tools)
            transitions.on_choices(
                turn, end.choices, end.at, self.style, self.options, is_partial=end.is_partial
            )
        if end.outcome is not None and not turn.replied:  # if it has closed, this is for the run's outcome
            turn.facts.outcome, turn.replied_at = end.outcome, end.at
            turn.failure = end.failure or turn.failure

    def on_tool_start(self, turn: Turn | None, tool: ToolStart) -> Action:
        """A wrapped tool is called. Returns the action that it carries out."""
        if turn is not None and turn.choices:
            transitions.on_choice_taken(turn, choices.run_by(turn, tool), self.style, self.options)
        action = transitions.on_tool(turn, tool)
        self.is_paused = False
        self.work_under_way += 1
        return action

    def on_tool_end(self, turn: Turn | None, action: Action, end: ToolEnd) -> None:
        """A wrapped tool has returned, raised or been refused."""
        self._work_ended(turn, end.at)
        if end.observation is not None:
            action.observation = end.observation
        action.result, action.seconds, action.error = end.result, end.seconds, end.error or action.error
        action.is_paused, action.signal, action.is_untold = end.is_paused, end.signal, end.is_untold
        action.bad_arguments, action.bad_result = action.bad_arguments or end.bad_arguments, end.bad_result
        if turn is not None:
            turn.permissions = turn.permissions.joined(end.permissions)
            if end.is_paused:
                turn.on_actions_changed()

    def on_note(self, turn: Turn | None, note: notes.Note, now: int = 0) -> Turn | None:
        """Give a turn a note. With no `turn`, it goes to the open one, which begins at `now` if need be.

        Returns the turn that took the note. One that has closed takes none.
        """
        if turn is None and self.phase is not RunPhase.ENDED:
            turn = self.turn or self._open_turn(now, explicit=False)
        if turn is None or turn.closed:
            return None
        transitions.on_note(turn, note)
        if isinstance(note, notes.UnseenCall):
            self.totals = self.totals.plus(note.spent)
        return turn

    def on_agent_state(self, text: str | None) -> None:
        """The agent's own state has been read. It is recorded where one turn gives way to the next."""
        self._agent_state = text

    def on_block_start(self, now: int) -> Turn:
        """A `turn()` block is entered."""
        turn = self._open_turn(now, explicit=True)
        self.work_under_way += 1
        return turn

    def on_block_end(self, turn: Turn, now: int, interruption: Interruption | None = None) -> None:
        """A `turn()` block is left. The next request may still bring the turn's observations."""
        self.work_under_way -= 1
        if turn.closed:
            return
        if interruption is not None:
            self._interrupt(turn, interruption)
        turn.state_after = turn.state_after or self._agent_state
        if self.turn is turn:
            self.turn = None
        self._close_sealed(now)
        self._seal(turn, now)
        if not turn.replied or turn.answered or self.phase is RunPhase.ENDED:
            self._close_sealed(now, Departure() if turn.answered else None)

    def on_return_of_stream(self) -> None:
        """The agent has returned, and has handed its caller a stream that keeps the run open."""
        if self.phase is RunPhase.OPEN:
            self.phase = RunPhase.RETURNED

    def on_ending(self) -> None:
        """The run is about to end, and takes no more requests."""
        if self.takes_requests:
            self.phase = RunPhase.ENDING

    def on_shortage_of_memory(self, prompt_hashes: Mapping[Prompt, str], *, is_growing: bool) -> None:
        """Memory is short, so this idle run keeps only hashes of its history and of these prompts.

        If its prompt `is_growing`, the text that it may grow from is kept.
        """
        self.history.shrink(keeps_latest=is_growing)
        self.trail.opening = []
        shortened = {prompt: prompt.shortened(digest) for prompt, digest in prompt_hashes.items()}
        self.prompts.shrink(shortened)
        if self.turn is not None and self.turn.prompt in shortened:
            self.turn.prompt = shortened[self.turn.prompt]

    def on_fork(self) -> None:
        """This is a forked child. The run is the parent's to end, so here it is over and closes nothing."""
        self.phase = RunPhase.ENDED

    def on_end(
        self,
        now: int,
        reason: str = "returned",
        departure: Departure | None = None,
        interruption: Interruption | None = None,
        *,
        was_streaming: bool = False,
    ) -> Ending:
        """The run ends, and its turns close."""
        self.phase = RunPhase.ENDED
        turn, last = self.turn, self.last_turn
        departure = (departure or Departure())._replace(is_unseen=self.is_inferred)
        self._close_sealed(now, departure if turn is None else None)
        if turn is not None:
            for action in turn.pending() if self.is_paused else ():
                action.is_paused = True
            if interruption is not None and (interruption.outcome == "blocked" or not turn.answered):
                self._interrupt(turn, interruption)
            turn.state_after = turn.state_after or self._agent_state
            self._close(turn, now, departure)
        self.history, self.turn, self.last_turn = History(), None, None
        # A caller that has its answer may read no further.
        stopped_reading = departure.stopped_reading and last is not None and last.answered
        if interruption is not None and not stopped_reading:
            outcome = interruption.outcome
        else:
            returned = reason == "returned" and not self.is_inferred
            returned = returned and (not departure.raised or departure.signals_success)
            outcome = _run_outcome(last, returned=returned or (last is None and bool(self.trail.side_reply)))
            outcome = "paused" if self.is_paused and outcome in ("final", "unfinished") else outcome
        if outcome == "final" and reason == "exit" and (was_streaming or not self.is_inferred):
            outcome = "unfinished"  # its caller never had the whole answer
        if not self.is_inferred:
            return Ending(now, outcome, reason, last)
        # An inferred run ends with its last turn, however long it then waited for another request.
        reason = "returned" if outcome in ("final", "incomplete", "paused") else reason
        return Ending(self._last_turn_end or now, outcome, reason, last)

    def _advance(self, request: Request, turn: Turn | None, now: int, *, is_fresh: bool) -> Placement:
        """Take the loop's next request: it ends the turn before it, unless it only continues that."""
        history, prompts, style = self.history, self.prompts, self.style
        verdict = None
        with contained("reading a request"):
            if (last := self._sealed[-1] if self._sealed else turn) is not None and last.choices:
                transitions.on_choice_taken(last, choices.sent_back_in(last, request), style, self.options)
                last.choices = ()
            verdict = self._take_verdict(request)
        side_reply = self.trail.side_reply
        self.trail.on_request(request)
        self.is_paused = False
        delta = history.advance(request)
        is_text_loop = history.messages and not (turn and any(action.native for action in turn.actions))
        style.cue = grammar.read_cue(text_of(history.messages[-1])) if is_text_loop else None
        earlier = self._sealed[-1] if self._sealed else turn
        follows_action = earlier is not None and earlier.replied and not earlier.answered
        turn = self._observe_then_open(turn, delta, now, verdict, is_fresh=is_fresh)
        if self.for_rules is not None:
            self.for_rules.on_request(turn.facts.index, delta.new, is_first=delta.shape == "first")
        is_next_task = delta.dropped and earlier and earlier.answered and not has_history(request)
        is_next_task = is_next_task or verdict is Verdict.QUOTED
        self._unread_replies -= (no_loss := min(self._unread_replies, delta.dropped))
        if delta.dropped > no_loss and not (
            is_fresh
            or is_next_task
            or compaction.is_summarised(delta, history.messages, side_reply)
            or compaction.is_trimmed(delta, history.messages, by_framework=self.options.is_declared)
        ):
            turn.facts.dropped_messages += delta.dropped - no_loss
        known = (None, None) if self.options.full_history else (prompts.instructions, prompts.tools)
        prompts.on_request(
            request, history.messages, delta.new, self.turn_count, has_grown=delta.shape == "grown"
        )
        style.tool_choice = _tool_choice_of(request)
        turn.prompt, turn.tools = prompts.current, prompts.tools or turn.tools
        return Placement(
            CallRole.MAIN,
            turn,
            self.turns_used(turn),
            delta,
            None if prompts.instructions == known[0] else prompts.instructions,
            None if prompts.tools is known[1] else prompts.tools,
            style.cue,
            follows_action,
            self.turn_count <= 1,
            acted=() if earlier is None or earlier is turn else earlier.actions,
            instructions_size=len(request.instructions or ""),
            tools_size=0 if prompts.tools is None else prompts.tools.size,
            is_chained=request.chained,
        )

    def _take_verdict(self, request: Request) -> Verdict | None:
        turn, verdict = self.turn, self.verdict_on(request)
        if turn is None or verdict is None:
            return None
        if verdict is Verdict.RAN:
            transitions.on_result_in_prompt(turn, result_beside_quotation(turn, request) or "", self.style)
        elif verdict is Verdict.QUOTED:
            self.trail.on_stage(turn.reply_text)
        else:
            self.trail.has_refused_prose |= turn.is_prose and self.trail.side_role is None
        return verdict

    def _outside_history(
        self, role: CallRole, turn: Turn | None, request: Request, *, is_beside_loop: bool = False
    ) -> Placement:
        """Place a call that is not the main one. It is recorded whole, and the history stays as it is."""
        is_side, is_later = role is CallRole.SIDE, self.turn_count > 1
        return Placement(
            role,
            turn,
            0 if turn is None or is_side else self.turns_used(turn) + 1,
            instructions=request.instructions,
            tools=self.prompts.tools_in(request),
            cue=None if is_side else self.style.cue,
            follows_action=is_later,
            is_first_turn=not is_later,
            is_beside_loop=is_beside_loop,
        )

    def _observe_then_open(
        self, turn: Turn | None, delta: Delta, now: int, verdict: Verdict | None, *, is_fresh: bool
    ) -> Turn:
        continues = False
        was_paused = turn is not None and turn.read_as is ReadAs.PAUSED
        with contained("reading observations"):
            if self._sealed:
                transitions.on_next_request(self._sealed[-1], delta, self.style, is_fresh=False)
            elif turn is not None and (turn.replied or turn.actions):
                continues = transitions.on_next_request(turn, delta, self.style, verdict, is_fresh=is_fresh)
        self._close_sealed(now)
        self._extra_calls += continues and was_paused
        if turn is not None and (turn.explicit or continues or not (turn.replied or turn.actions)):
            return turn
        return self._open_turn(now, explicit=False)

    def _work_ended(self, turn: Turn | None, at: int) -> None:
        self.work_under_way -= 1
        if turn is not None:
            turn.last_child_end = max(turn.last_child_end, at)

    def _open_turn(self, now: int, *, explicit: bool) -> Turn:
        previous = self.turn
        if previous is not None and not previous.explicit:
            previous.state_after = previous.state_after or self._agent_state
            if explicit and previous.replied:
                self._seal(previous, now)
            else:
                self._close(previous, now, None)
        self.turn_count += 1
        facts = TurnFacts(self.turn_count, history=self.for_rules)
        self.turn = self.last_turn = Turn(facts, self.prompts, explicit, now, state_before=self._agent_state)
        return self.turn

    @staticmethod
    def _interrupt(turn: Turn, interruption: Interruption) -> None:
        turn.interruption, turn.refusal = interruption, turn.refusal or interruption.refusal
        if interruption.outcome == "error":
            turn.failure = interruption.failure

    def _seal(self, turn: Turn, now: int) -> None:
        turn.phase, turn.end = TurnPhase.SEALED, now
        self._sealed.append(turn)

    def _close_sealed(self, now: int, departure: Departure | None = None) -> None:
        while self._sealed:
            self._close(self._sealed.pop(0), now, departure)

    def _close(self, turn: Turn, now: int, departure: Departure | None) -> None:
        """Close a turn. There is a `departure` only if it is the run's last."""
        if turn.closed:
            return
        turn.phase, end = TurnPhase.CLOSED, turn.end or now
        turn.prompt = turn.prompt or self.prompts.current
        with contained("ending a turn"):
            if turn.choices and departure is not None:
                transitions.on_choice_taken(
                    turn, choices.left_with(turn, departure), self.style, self.options
                )
            transitions.settle_outcome(turn, self.style, self.prompts, self.trail, departure)
            transitions.settle_actions(turn, end, self.style, self.prompts, self.options.content)
            if not turn.explicit and (turn.answered or (departure is not None and self.is_inferred)):
                # Waiting for the user's next question, or for a timeout, is no part of the turn.
                end = max(turn.replied_at, turn.last_child_end)
            for action in turn.actions:
                if not (self.style.tool_choice == "forced" and is_sent_back(action)):
                    self.trail.on_answered(action.name)
            self._unread_replies += turn.facts.outcome == "unparsed"
            turn.flags = self._checker.check(turn.facts)
            if self.for_rules is not None:
                self.for_rules.on_turn(turn.facts)
        self._last_turn_end = turn.end = max(end, turn.start)
        self._closed.append(turn)


def _tool_choice_of(request: Request) -> Literal["free", "forced", "barred"]:
    """Whether a request makes the model call one tool, or none."""
    choice = request.parameters.get("tool_choice")
    if choice in ("none", {"type": "none"}):
        return "barred"
    return "forced" if type(choice) is dict else "free"


def _run_outcome(last: Turn | None, *, returned: bool) -> str:
    """A run's outcome by its last turn. `returned` says that a wrapped agent returned normally."""
    if last is None or last.facts.outcome is None:
        return "final" if returned else "unfinished"
    if last.facts.outcome in ("error", "cancelled", "incomplete", "paused"):
        return last.facts.outcome
    if last.facts.outcome == "blocked" and (not last.actions or not returned):
        return "blocked"
    return "final" if last.answered else "unfinished"
