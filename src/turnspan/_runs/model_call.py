"""`ModelCall`: one call of a model, from its request to its reply."""

import operator
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._deliver.spans import OpenSpan
from turnspan._model.records import Reply, Request, Server, Usage, text_of
from turnspan._model.values import printed
from turnspan._profile.misses import Asked, asked_of
from turnspan._read.failures.exceptions import outcome_of
from turnspan._read.formats.price_list import context_window
from turnspan._read.formats.usage import add_asked_lifetimes
from turnspan._read.grammar import teaches_acting
from turnspan._record import chat_span
from turnspan._record.pricing import price_call, price_table, rates_of
from turnspan._record.records import CallEnded, UsageReported
from turnspan._runs import (
    active,
    background,
    budgets,
    continued_replies,
    holding,
    pauses,
    provider_calls,
    scope,
)
from turnspan._runs.enforcing.claims import Claim, estimated_usage
from turnspan._runs.enforcing.enforcement import admit_answer, enforce
from turnspan._runs.enforcing.unwrapped_guard import ReplyGuard
from turnspan._runs.replies import read_message
from turnspan._runs.run import OpenStream, Run
from turnspan._runs.tracker import RunTracker
from turnspan._turns import notes
from turnspan._turns.actions import Action
from turnspan._turns.inputs import CallEnd, Failure, ReadReply, Refusal
from turnspan._turns.run_state import Placement, RunState
from turnspan._turns.states import CallRole, RunPhase
from turnspan._turns.turn import Turn


def begin_loop_call(
    tracker: RunTracker, run: Run, request: Request, marked: Turn | None, start: int | None
) -> "ModelCall | None":
    """Begin a call by the run's own loop. Raises `Blocked` if it is refused.

    None if the run has just ended, or is a framework's and is busy with another step, as a graph's may be.
    `marked` is the turn of the `turn()` block that the call stands in.
    """
    run.read_agent_state()
    if (user_id := request.user_id) is not None:
        run.writer.name_user(user_id)
    if run.streams and run.state.history.is_outgrown_by(request):
        run.end_streams(run.state.turn_for(marked))  # the program has moved on from that reply
    conversation = None
    try:
        with run.changing() as state:
            if not state.takes_requests or (marked is None and _is_busy(run, request)):
                return None
            start = start or time.time_ns()
            if not state.trail.requests:
                with contained("resuming a conversation"):
                    conversation = pauses.take_first_request(run, request, start)
                    if run.leads_framework:
                        earlier = tracker.conversations.continued_by(
                            run.principal.owner[:2], request.messages()
                        )
                        conversation = request.server_conversation or earlier or run.conversation_key
            placement = state.on_request(request, start, marked)
            run.start_call(placement, request, start)
    except Blocked:
        tracker.inferred.expect_retry(run)
        raise
    finally:
        if conversation is not None:
            run.writer.join_conversation(conversation)
        if not run.recorder.may_wait:
            run.recorder.write_queued()  # the turn that this request has closed
    return ModelCall(tracker, run, placement, run.writer.turn_span(placement.turn), request, start)


def _is_busy(run: Run, request: Request) -> bool:
    turn = run.state.turn
    if run.writer.identity.program is None or turn is None or not turn.calls_in_flight or turn.replied:
        return False
    return not run.state.history.is_added_to_by(request)


def begin_side_call(
    tracker: RunTracker,
    run: Run,
    request: Request,
    turn: Turn | None,
    tool: OpenSpan | Context,
    start: int | None,
    *,
    is_step: bool = False,
) -> "ModelCall":
    """Begin a call that a tool makes, under the tool's span. Raises `Blocked` if it is refused."""
    start = start or time.time_ns()
    with run.changing() as state:
        placement = state.on_side_request(request, turn)
        run.start_call(placement, request, start, is_step=is_step)
    return ModelCall(tracker, run, placement, tool, request, start)


def add_unseen_call(run: Run, turn: Turn | None, usage: Usage, model: str | None) -> Turn | None:
    """Count a model call that only the program saw, in `turn` or else the open one. Returns that turn."""
    known = turn or run.state.turn
    model = model or (None if known is None else known.model)
    spent, priced_usd = price_call(usage, (model,), Server(), run.settings.prices)
    if (noted := run.note(turn, notes.UnseenCall(spent, model))) is None:
        return None
    budgets.charge(run.principal.guards, *spent, priced_usd)
    run.recorder.add(UsageReported(noted, spent, model, run.state.prompts.current))
    run.recorder.hand_on()
    return noted


def unread(what: str) -> Blocked:
    """The refusal of a request or a reply that a guard has no way to check."""
    return Blocked(f"{what} could not be read, so the Guard cannot check it", "guard")


class ModelCall:
    """A model call under way. Whoever began it must `finish` it, and then raise any `refusal`."""

    def __init__(
        self,
        tracker: RunTracker,
        run: Run,
        placement: Placement,
        parent: OpenSpan | Context,
        request: Request,
        start: int,
    ) -> None:
        self.run = run
        self.first_chunk_at: int | None = None
        self.stated_usage: Usage | None = None  # what the program says, which overrides the reply's
        self.refusal: BaseException | None = None  # of the answer in its reply, or of an action
        # A live replay, which must see the reply before the program does.
        self.screener = replayer if (replayer := active.replayer) and replayer.live else None
        self.deferred: str | None = None  # the kind of coroutine or generator that an `@llm` returned
        self.claim: Claim | None = None  # its hold on the guards' budgets
        is_guarded = run.principal.guards or run.settings.policy is not None
        self._guard = ReplyGuard.of(run) if is_guarded and placement.role is not CallRole.SIDE else None
        self.has_budget = any(
            held.guard.max_tokens or held.guard.max_cost_usd for held in run.principal.guards
        )
        self._request = request if self.has_budget else None  # for an estimate, if no usage comes
        self._index, self._memory, self._reaper = tracker.inferred, tracker.memory, tracker.reaper
        self._placement = placement
        self.turn = placement.turn
        self._replying_turn = None if placement.role is CallRole.SIDE else placement.turn
        self._said_so_far = continued_replies.said_so_far(run, request)
        self._stream: OpenStream | None = None
        self._finishing = threading.Lock()  # taken once, by whoever finishes the call, and never waited for
        self._model, self._server = request.model or None, request.server
        self._items = request.items  # until it is priced
        # A replay reads the request from its span.
        schedule = run.recorder.add if run.recorder.may_wait and replayer is None else operator.call
        self.span = chat_span.start_call(run.writer, placement, parent, request, start, schedule)
        self._asked: Asked | None = None
        self._is_unread = False
        self._note_request(request)
        # It loads while the model thinks. A model with the user's own price needs it for its context window.
        price_table.is_ready_for(request, {})
        run.recorder.write_meanwhile()

    @property
    def ended(self) -> bool:
        """Whether `finish` has been called."""
        return self._finishing.locked()

    @property
    def guards_actions(self) -> bool:
        """Whether a guard must see the actions in its reply before the program does."""
        return self.screener is not None or (self._guard is not None and bool(self._guard.guards))

    @property
    def may_act_in_text(self) -> bool:
        """Whether its reply may ask for an action with no native tool call."""
        state = self.run.state
        is_taught = state.trail.answered_tools or teaches_acting(state.prompts.teaching)
        return self.screener is not None or (state.prompts.tools is None and bool(is_taught))

    def keep_open(self, stream: OpenStream) -> None:
        """The reply is still to be read. The run may end `stream` if the program leaves it."""
        if self._stream is not None:
            self.run.streams.pop(self._stream, None)
        self._stream = stream
        self.run.streams[stream] = self.turn
        if self.claim is not None:
            self.claim.stream = stream

    def adopt(self, request: Request) -> None:
        """Describe an `@llm` function's call by the request that a client sent from inside it."""
        chat_span.describe_again(self.run.writer, self.span.data, request)
        self._note_request(request)
        self._model, self._server = request.model or None, request.server
        self._items = request.items  # until it is priced
        self._request = request if self.has_budget else None
        if request.model and (turn := self._replying_turn) is not None:
            self.run.note(turn, notes.ModelName(request.model))

    def _note_request(self, request: Request) -> None:
        """Keep what would explain a miss of the cache, before the program can change the request."""
        if (delta := self._placement.delta) is not None and (turn := self.turn) is not None:
            with contained("reading a request"):
                self._asked = asked_of(request, delta, turn.tools and turn.tools.wire, self.span.data.start)

    def on_fault(self, error: Exception | None = None) -> None:
        """Some of the reply could not be read. Under a guard, the program must then not have it."""
        if self.run.principal.guards or self.screener:
            self._is_unread = True
            self.refusal = self.refusal or unread("the model's reply")

    def finish(
        self, reply: Reply | None, error: BaseException | None = None, *, partial: bool = False, at: int = 0
    ) -> None:
        """End the call with its reply or its error, now or `at` a time. A `partial` stream was left early."""
        if background.keep_waiting(self, reply) or not self._finishing.acquire(blocking=False):
            return
        run, turn, end = self.run, self._replying_turn, CallEnd(at or time.time_ns(), is_partial=partial)
        good_reply = reply if error is None and reply is not None and reply.error is None else None
        with contained("reading a reply", self.on_fault):
            self._read_outcome(end, reply, error)
            self._price(end, reply)
            end.provider_calls = provider_calls.read(run, reply, end.at)
            if good_reply is not None and turn is not None and not turn.closed:
                good_reply = continued_replies.joined(run, self._said_so_far, good_reply)
                end.choices = self._read_choices(good_reply, turn)
                if run.conversation_key is None:
                    pauses.take_reply(run, good_reply.message)
                    if run.conversation_key and run.leads_framework and turn.facts.index == 1:
                        run.writer.join_conversation(run.conversation_key)
            elif good_reply is not None:
                end.side_reply = text_of(good_reply.message)
        if self.claim is not None:
            self.claim.release()
        afterwards = None
        with run.changing() as state:
            with contained("reading a reply", self.on_fault):
                state.on_reply(self._placement, end)
            is_answer = turn is not None and turn.answered
            first_chunk_at, prompt = self.first_chunk_at, state.prompts.current
            run.recorder.add(
                CallEnded(
                    self.span,
                    self._placement,
                    end,
                    reply,
                    error,
                    first_chunk_at,
                    prompt,
                    is_answer,
                    self.deferred,
                    self._asked,
                )
            )
            if self._stream is not None:
                run.streams.pop(self._stream, None)
                self._stream = None
            with contained("ending a model call", self.on_fault):
                afterwards = self._next_step(state, good_reply)
        if is_answer or error is not None:  # the program may stop here, and will change the exception
            run.recorder.write_queued()
        else:
            run.recorder.hand_on()
        if isinstance(self.refusal, Blocked) and turn is not None:
            run.note(turn, notes.ToolRefused(Refusal.of(self.refusal), withholds_reply=True))
        elif self._guard is not None and reply is not None and error is None:
            self._guard_actions(reply, end.choices)
        self._screen(reply, error, end.choices)
        if afterwards is not None and (self.refusal is None or run.state.phase is RunPhase.ENDING):
            with contained("ending a model call", self.on_fault):
                afterwards()
        if isinstance(self.refusal, Blocked) and run.declared is not None:
            run.declared.stop(self.refusal)
        if run.state.is_inferred and not run.ended:
            with contained("bounding memory"):
                self._memory.weigh(run)

    def check_actions(self, reply: Reply) -> None:
        """Check a reply that came after the call had ended."""
        self._guard_actions(reply, ())
        self._screen(reply, None, ())

    def _screen(self, reply: Reply | None, error: BaseException | None, choices: Sequence[ReadReply]) -> None:
        """Show a live replay the actions in every choice of the reply, or else how the call failed."""
        if self.screener is None:
            return
        failure = (type(error).__name__, printed(error)) if error is not None else reply and reply.error
        if failure or reply is None or reply.is_unread or self._is_unread:
            halt = self.screener.screen(self, ": ".join(failure or ["its reply could not be read"]))
        else:
            try:
                if (turn := self._replying_turn) is None:  # only a native call could be acted on
                    asked = [[a for a in read_message(each).actions if a.native] for each in reply.outputs]
                else:  # a turn drops the actions of a reply that was cut off, and a loop may not
                    asked = self._actions_in(reply, turn, () if turn.is_cut_off else choices)
                halt = self.screener.screen(self, [action for choice in asked for action in choice])
            except Exception as fault:
                halt = self.screener.screen(self, f"its reply could not be checked ({fault!r})")
        self.refusal = halt or self.refusal

    def _actions_in(self, reply: Reply, turn: Turn, choices: Sequence[ReadReply]) -> list[list[Action]]:
        asked = [choice.actions for choice in choices or self._read_choices(reply, turn)]
        return _with_pending(turn, asked) if choices and not turn.closed else asked

    def _guard_actions(self, reply: Reply, choices: Sequence[ReadReply]) -> None:
        """Have the guards check the actions in every choice of a reply. Pass `choices` if they are read.

        A reply that ends in an error or comes too late is checked too, since the program may act on it.
        """
        if self._guard is None or (turn := self._replying_turn) is None:
            return
        if reply.is_unread and self.guards_actions:
            self.on_fault()
        with contained("reading a reply", self.on_fault):
            asked = self._actions_in(reply, turn, choices)
            self.refusal = self.refusal or self._guard.refusal_of(turn, asked)

    def _read_choices(self, reply: Reply, turn: Turn) -> list[ReadReply]:
        offered = None if turn.tools is None else turn.tools.schemas
        cue, parser, prompts = self._placement.cue, self.run.settings.parser, self.run.state.prompts
        on_fault = self.on_fault if self.guards_actions else None
        messages = reply.outputs or [reply.message]
        return [read_message(message, cue, offered, parser, prompts, on_fault) for message in messages]

    def _read_outcome(self, end: CallEnd, reply: Reply | None, error: BaseException | None) -> None:
        shows_text = self.run.writer.capture.shows_all_text
        if error is not None:
            end.outcome = outcome_of(error, self.run.settings.control_flow) or "cancelled"
            if end.outcome != "cancelled":
                end.failure = Failure(type(error).__name__, printed(error) if shows_text else None)
        elif reply is not None and reply.error is not None:
            end.outcome, end.failure = (
                "error",
                Failure(reply.error[0], reply.error[1] if shows_text else None),
            )
        elif end.is_partial:
            end.outcome = "cancelled"

    def _price(self, end: CallEnd, reply: Reply | None) -> None:
        """Work out what the call cost, and charge that, or else an estimate, to the guards' budgets."""
        request, self._request, known = self._request, None, reply or Reply([])
        usage, models = self.stated_usage or known.usage, (known.model, self._model)
        add_asked_lifetimes(usage, self._items)
        self._items = ()
        if (
            self._server.provider == "aws.bedrock"
        ):  # the price depends on a profile that only the request names
            models = (self._model, known.model)
        tariff = (models, self._server, self.run.settings.prices, known.service_tier)
        spent, priced_usd = None, 0.0
        if reply is not None and (end.failure is None or usage.input is not None):
            spent, priced_usd = price_call(usage, *tariff)
            end.rates = rates_of(spent, *tariff)
            if self._asked is not None and not price_table.is_loaded:
                price_table.wait_for_load()
            if price_table.is_loaded:
                end.window = context_window(models, self._server.url, self._server.provider)
        end.spent = spent
        is_counted = self.stated_usage or not (usage.input is None or usage.output is None or end.is_partial)
        was_billed = spent or end.outcome is None or known.message["parts"]
        if request is not None and was_billed and not (is_counted or request.is_billed_only):
            spent, priced_usd = price_call(
                estimated_usage(request, known, is_partial=end.is_partial), *tariff
            )
        if spent is not None and (guards := self.run.principal.guards):
            budgets.charge(guards, *spent, priced_usd)

    def _next_step(self, state: RunState, reply: Reply | None) -> Callable[[], None] | None:
        """Decide whether this reply ends the run. Returns what to do about that once the lock is released."""
        run, turn = self.run, self.turn
        if state.phase is RunPhase.RETURNED and not run.streams:
            state.on_ending()
            is_due = run.checks_streamed_answer and turn is not None and _may_be_shown(turn)
            return partial(self._end_run, turn if is_due else None)
        is_checked_here = run.answers_for is not None and run.principal.guards and not state.is_inferred
        if is_checked_here and (replying := self._replying_turn):
            is_due = reply is not None and bool(_answers(replying)) and not _acts_in_code(state)
            return partial(self._check_answer, replying) if is_due else None
        if not (state.is_inferred and state.takes_requests) or self._replying_turn is None:
            return None
        if turn is None or turn.closed or turn.calls_in_flight or turn.explicit:
            return None
        if reply is None:
            self._index.expect_retry(run)
            return None
        self._index.expect_next(run, turn, reply)
        if turn.answered and holding.should_hold(run):
            holding.end_with_loop(run, self._reaper)
            return partial(self._end_run_if_refused, turn)
        if turn.answered or (turn.is_cut_off and not turn.actions and state.options.must_end_promptly):
            state.on_ending()
            return partial(self._end_run, turn if _may_be_shown(turn) else None)
        if run.principal.guards and _answers(turn) and not _acts_in_code(state):
            # This may be the answer, and a check after the program has shown it would be too late.
            return partial(self._end_run_if_refused, turn)
        return None

    def _end_run(self, answering: Turn | None) -> None:
        try:
            if answering is not None:
                self._check_answer(answering)
        finally:
            self.run.finish("returned", error=self.refusal)

    def _end_run_if_refused(self, turn: Turn) -> None:
        self._check_answer(turn)
        if self.refusal is not None:
            self.run.finish("returned", error=self.refusal)

    def _check_answer(self, turn: Turn) -> None:
        run = self.run.answers_for or self.run
        if run.principal.guards and self.refusal is None:
            run.checked_turn = turn
            try:
                with scope.Activation(scope.Scope(run.principal.for_answer_check()), run.writer.span.context):
                    for answer in _answers(turn) or [turn.facts.answer]:
                        enforce(admit_answer(run, answer))
            except Blocked as refusal:
                self.refusal = refusal


def _with_pending(turn: Turn, choices: list[list[Action]]) -> list[list[Action]]:
    """The turn's pending actions, and then those of each choice that it has not taken for its own."""
    taken = set(turn.actions)
    return [
        turn.pending(),
        *[actions for actions in choices if len(choices) > 1 and taken.isdisjoint(actions)],
    ]


def _answers(turn: Turn) -> list[str | None]:
    """The turn's answer, and that of each other choice, any of which the program may show."""
    answers = [turn.facts.answer, *[choice.reading.answer for choice in turn.choices]]
    return [answer for answer in dict.fromkeys(answers) if answer is not None]


def _may_be_shown(turn: Turn) -> bool:
    """Whether the program has an answer to show, or a part of one, which a guard must check all the same."""
    return turn.answered or (turn.is_cut_off and turn.facts.answer is not None)


def _acts_in_code(state: RunState) -> bool:
    """Whether the loop runs the model's code, or its prompt asks for code."""
    prompt = state.prompts.current
    taught = prompt.raw if prompt is not None and prompt.is_reused else ""
    return state.style.runs_code or "```" in taught or "<code>" in taught
