"""What is known of one turn, and what the turns of a run add up to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from turnspan._checks.permissions import UNKNOWN
from turnspan._checks.schema import schema_problem
from turnspan._model.facts import TurnFacts
from turnspan._read import grammar
from turnspan._turns.actions import Action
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


class Turn:
    """What is known of one turn. The functions in `transitions.py` change it."""

    __slots__ = (
        "__weakref__",
        "_prompts",
        "actions",
        "answer_is_whole_reply",
        "approval",
        "calls_in_flight",
        "choice",
        "choices",
        "complaint",
        "continuations",
        "end",
        "explicit",
        "facts",
        "failure",
        "flags",
        "interruption",
        "is_uncertain",
        "last_child_end",
        "model",
        "paused_thoughts",
        "permissions",
        "phase",
        "prompt",
        "read_as",
        "refusal",
        "replied_at",
        "reply_text",
        "side_requests",
        "standing",
        "start",
        "state_after",
        "state_before",
        "stated_actions",
        "stated_answer",
        "tools",
        "totals",
    )

    def __init__(self, index: int, start: int, prompts: PromptState, *, explicit: bool) -> None:
        self.explicit = explicit  # a `turn()` block marks it
        self._prompts = prompts

        # Its state
        self.phase = TurnPhase.AWAITING_REPLY
        self.read_as = ReadAs.NO_REPLY
        self.standing = Standing.GOES_ON
        self.is_uncertain = False  # it closed with a reading that nothing confirmed
        self.calls_in_flight = 0
        self.side_requests = 0  # calls beside the loop since its reply, such as a critic's
        self.continuations = 0  # requests that only asked for the rest of its reply

        # Its times, in nanoseconds since the epoch
        self.start = self.replied_at = start
        self.last_child_end = 0
        self.end: int | None = None

        # What was asked, said and done
        self.facts = TurnFacts(index)
        self.actions = cast("list[Action]", self.facts.actions)
        self.prompt: Prompt | None = None
        self.tools: ToolDefinitions | None = None
        self.model: str | None = None
        self.reply_text = ""
        self.choices: Sequence[ReadReply] = ()  # of a reply that has several, until the loop has taken one
        self.choice: ReadReply | None = None  # the choice that is assumed until then
        self.paused_thoughts: list[str] = []  # what the model said before each pause of its reply
        self.answer_is_whole_reply = False  # an unclear reply turned out to be the answer, thought and all
        self.complaint: str | None = None  # what the loop sent back when there was no action
        self.stated_actions: list[Action] = []
        self.stated_answer: str | None = None

        # What went wrong
        self.failure: Failure | None = None
        self.interruption: Interruption | None = None
        self.refusal: Refusal | None = None
        self.flags: dict[str, str] = {}  # the built-in rules that fired, with their reasons

        # What is only recorded
        self.totals = Totals()
        self.permissions = UNKNOWN
        self.approval: Approval | None = None
        self.state_before: str | None = None
        self.state_after: str | None = None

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

    def awaits_call_of(self, tool: str) -> bool:
        """Whether an action of this name has yet to run."""
        return any(not action.ran and action.name.casefold() == tool.casefold() for action in self.actions)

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
