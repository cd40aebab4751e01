"""What is known of one turn, and what the turns of a run add up to."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

from turnspan._checks.permissions import UNKNOWN, Permissions
from turnspan._checks.schema import schema_problem
from turnspan._model.facts import TurnFacts
from turnspan._read import grammar
from turnspan._turns.actions import Action, WaitingActions
from turnspan._turns.inputs import Failure, Interruption, ReadReply, Refusal, Spent
from turnspan._turns.notes import Approval
from turnspan._turns.prompts import Prompt, PromptState, ToolDefinitions
from turnspan._turns.states import ReadAs, Standing, TurnPhase


@dataclass(slots=True)
class LoopStyle:
    """How the run's loop has behaved so far. This decides a reply that could be read two ways."""

    cue: str | None = None  # the label that its latest prompt ended in, such as "thought"
    tool_choice: Literal["free", "forced", "barred"] = "free"  # in its latest request
    runs_code: bool = False
    runs_wrapped_tools: bool = False
    has_dispatcher: bool = False  # one wrapped function runs all of its tools
    rejects_prose: bool = False


class Totals(NamedTuple):
    """The tokens and cost of a turn's or a run's model calls. A sum is None while nothing is known."""

    input: int | None = None
    output: int | None = None
    cost: float | None = None
    calls_without_usage: int = 0
    calls_without_price: int = 0

    def plus(self, spent: Spent) -> "Totals":
        """The totals with one more model call."""
        usage, cost = spent
        return Totals(
            self.input if usage.input is None else (self.input or 0) + usage.input,
            self.output if usage.output is None else (self.output or 0) + usage.output,
            self.cost if cost is None else round((self.cost or 0.0) + cost, 12),
            self.calls_without_usage + (usage.input is None and usage.output is None),
            self.calls_without_price + (cost is None),
        )


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class Turn:
    """What is known of one turn. The functions in `transitions.py` change it."""

    facts: TurnFacts  # the part that rules see
    _prompts: PromptState
    explicit: bool  # a `turn()` block marks it

    # Its times, in nanoseconds since the epoch
    start: int
    replied_at: int = field(init=False)
    last_child_end: int = 0
    end: int | None = None

    # Its state
    phase: TurnPhase = TurnPhase.AWAITING_REPLY
    read_as: ReadAs = ReadAs.NO_REPLY
    standing: Standing = Standing.GOES_ON
    is_uncertain: bool = False  # it closed with a reading that nothing confirmed
    calls_in_flight: int = 0
    side_requests: int = 0  # calls beside the loop since its reply, such as a critic's
    continuations: int = 0  # requests that only asked for the rest of its reply

    # What was asked, said and done
    actions: list[Action] = field(init=False)  # the same list as `facts.actions`
    _waiting: WaitingActions | None = None
    prompt: Prompt | None = None
    tools: ToolDefinitions | None = None
    model: str | None = None
    reply_text: str = ""
    choices: Sequence[ReadReply] = ()  # of a reply that has several, until the loop has taken one
    choice: ReadReply | None = None  # the choice that is assumed until then
    paused_thoughts: list[str] = field(default_factory=list)  # what the model said before each pause
    answer_is_whole_reply: bool = False  # an unclear reply turned out to be the answer, thought and all
    complaint: str | None = None  # what the loop sent back when there was no action
    stated_actions: list[Action] = field(default_factory=list)
    stated_answer: str | None = None

    # What went wrong
    failure: Failure | None = None
    interruption: Interruption | None = None
    refusal: Refusal | None = None
    flags: dict[str, str] = field(default_factory=dict)  # the built-in rules that fired, with their reasons

    # What is only recorded
    totals: Totals = field(default_factory=Totals)
    permissions: Permissions = UNKNOWN
    approval: Approval | None = None
    state_before: str | None = None
    state_after: str | None = None

    def __post_init__(self) -> None:
        self.replied_at, self.actions = self.start, cast("list[Action]", self.facts.actions)

    @property
    def replied(self) -> bool:
        """Whether the model has replied."""
        return self.read_as is not ReadAs.NO_REPLY

    @property
    def closed(self) -> bool:
        """Whether nothing more can be learnt of it."""
        return self.phase is TurnPhase.CLOSED

    @property
    def answered(self) -> bool:
        """Whether it is taken to have given the run's answer."""
        return self.standing is Standing.ANSWERED

    @property
    def answered_by_call(self) -> bool:
        """Whether its answer is the input of a native call such as `final_result`, and not in its text."""
        return self.answered and not self.actions and (self.facts.answer or "") not in self.reply_text

    @property
    def unconfirmed(self) -> bool:
        """Whether only the loop's next move can say what its reply was."""
        return self.standing is Standing.UNCONFIRMED

    @property
    def awaits_results(self) -> bool:
        """Whether it has asked for actions that the loop will run, and not just for what looks like one."""
        return bool(self.actions) and (not self.unconfirmed or self._prompts.tools is not None)

    @property
    def is_plain_tool_call(self) -> bool:
        """Whether it asked for tools through the API, so that nothing about its reply has to be guessed."""
        return self.standing is Standing.GOES_ON and bool(self.actions) and self.actions[0].native

    @property
    def may_have_ended_run(self) -> bool:
        """Whether it ends its run, unless another request shows otherwise."""
        return self.unconfirmed or self.read_as is ReadAs.SELF_ENDING_CODE

    @property
    def is_unsettled(self) -> bool:
        """Whether the loop has probably stopped here, without a clear answer."""
        is_unclear = self.facts.outcome in ("cancelled", "unparsed", "incomplete") or self.refusal is not None
        is_closing = self.tools is not None and any(a.name in self.tools.closing for a in self.actions)
        return self.may_have_ended_run or not self.replied or is_unclear or is_closing

    @property
    def is_cut_off(self) -> bool:
        """Whether the provider refused, filtered or cut its reply. The program may still show that text."""
        return self.read_as is ReadAs.CUT_OFF

    @property
    def is_prose(self) -> bool:
        """Whether its reply was taken for an answer only because nothing in it said otherwise."""
        if self.facts.answer is None or self.stated_answer is not None:
            return False
        return self.facts.answer.strip() == grammar.split_reasoning(self.reply_text)[1].strip()

    @property
    def wrapped_tools(self) -> Collection[str]:
        """The casefolded names of the tools that are wrapped in this process."""
        return self._prompts.wrapped_tools

    def pending(self) -> list[Action]:
        """The actions that are not yet known to have run."""
        return [action for action in self.actions if not action.ran and action.observation is None]

    @property
    def waiting(self) -> WaitingActions:
        """The actions that a wrapped tool may still carry out. It needs the run's lock."""
        self._waiting = self._waiting or WaitingActions(self.actions)
        return self._waiting

    def on_actions_changed(self) -> None:
        """An action has been added, removed, edited or paused. One that has only run needs no notice."""
        self._waiting = None

    def awaits_call_of(self, tool: str) -> bool:
        """Whether an action of this name has yet to run."""
        return any(not action.ran for action in self.waiting.having("name", tool.casefold()))

    def drop_actions(self, kept: Iterable[Action] = ()) -> None:
        """Remove every action but these."""
        self.actions[:], self._waiting = kept, None

    def unwrapped_actions(self, style: LoopStyle) -> list[Action]:
        """The actions that the loop ran without a wrapper, or may have run, if this is its last turn."""
        unseen = [action for action in self.actions if not action.ran and action.known is not False]
        return [
            a
            for a in unseen
            if a.is_inferred or not (style.has_dispatcher or a.name.casefold() in self.wrapped_tools)
        ]

    def knows(self, name: str) -> bool | None:
        """Whether a tool of this name exists. None if nothing says which tools do."""
        if name in self._prompts.added_tools:
            return True
        if self.tools is not None:
            return name in self.tools.schemas
        return True if name.casefold() in self.wrapped_tools or self._prompts.mentions(name) else None

    def argument_problem(self, action: Action) -> str | None:
        """Why the arguments that the model gave do not fit the tool's schema, if they do not."""
        schemas = {} if self.tools is None else self.tools.schemas
        if action.asked_name not in schemas:
            schemas = self._prompts.added_tools
        if action.native and type(action.input) is str and action.written is None:
            return "the arguments are not valid JSON" if schemas.get(action.name) else None
        schema = schemas.get(action.asked_name or "")
        if type(schema) is not dict or not (action.native or type(action.input) is dict):
            return None
        return schema_problem({} if action.input is None else action.input, schema)
