"""One turn: a reply, what it led to, and what came back."""

import re
from typing import TYPE_CHECKING, cast

from turnspan import _grammar as grammar
from turnspan._checks import permissions
from turnspan._checks.schema import schema_problem
from turnspan._errors import Blocked
from turnspan._export.spans import OpenSpan
from turnspan._grammar import Reading
from turnspan._loop import observations
from turnspan._loop.actions import Step, read_message, step_for
from turnspan._loop.history import Delta
from turnspan._loop.prompts import Prompt, ToolDefinitions
from turnspan._loop.specs import wrapped_tools
from turnspan._loop.totals import Sum
from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.facts import TurnFacts
from turnspan._model.records import Message, text_of

if TYPE_CHECKING:
    from turnspan._loop.run import Run

_MOST_ASIDES = 4
_NO_SUCH_TOOL = re.compile(
    r"(?:unknown|invalid|no such|unrecognized|unsupported) (?:tool|action|function)|not a valid tool"
    r"|(?:tool|action|function) \S{1,80} (?:is )?(?:not found|does not exist)|未知(?:的)?工具|工具不存在",
    re.IGNORECASE,
)


class Turn:
    def __init__(self, run: "Run", index: int, start: int, state: str | None, *, explicit: bool) -> None:
        self.run = run
        self.explicit = explicit
        self.facts = TurnFacts(index)
        self.steps = cast("list[Step]", self.facts.actions)
        attributes: Attributes = {names.OPERATION: "react", names.TURN_INDEX: index}
        self.span: OpenSpan = run.recorder.start("turn", "turn", run.span, attributes, start)
        self.children: list[SpanData] = []
        self.sum = Sum()
        self.prompt: Prompt | None = None
        self.offer: ToolDefinitions | None = None
        self.model: str | None = None
        self.calls_in_flight: int = 0
        self.replied = False
        self.replied_at = start
        self.reply_text = ""
        self.tentative = False
        self.ends_itself = False  # its code gives the answer, whatever it calls first
        self.asides = 0
        self.was_unclear = False
        self.is_checked = False
        self.was_returned = False  # the agent returned its reply
        self.continued = False  # a second call has been taken as the rest of its reply
        self.doubted = False  # its reply is prose, in a loop that may not stop at prose
        self.concluded = False  # its last reply was an answer
        self.by_hand: set[str] = set()
        self.named: list[Step] = []  # the actions recorded by hand
        self.failure: tuple[str, str | None] | None = None
        self.interrupted: str | None = None  # the outcome, if an exception left the turn
        self.complaint: str | None = None  # what the loop sent back when there was no action
        self.refusal: Blocked | None = None
        self.permissions = permissions.UNKNOWN
        self.approval: dict[str, str] = {}
        self.state_before = state
        self.state_after: str | None = None
        self.sealed_at: int | None = None
        self.closed = False

    @property
    def is_prose(self) -> bool:
        """Its reply was taken for an answer only because nothing in it said otherwise."""
        if self.facts.answer is None or "answer" in self.by_hand:
            return False
        return self.facts.answer.strip() == grammar.split_reasoning(self.reply_text)[1].strip()

    @property
    def is_unsettled(self) -> bool:
        """Only a further request can say what this turn was; without one, it ends its run."""
        unread = not self.replied or self.facts.outcome in ("cancelled", "unparsed")
        return self.tentative or self.ends_itself or unread

    @property
    def may_show_answer(self) -> bool:
        """An unclear reply that turned out to be the answer is that answer whole, thought and all."""
        return "thought" in self.run.kinds or not (self.was_unclear and grammar.has_labels(self.reply_text))

    def pending(self) -> list[Step]:
        return [step for step in self.steps if step.execution is None and step.observation is None]

    def takes_an_aside(self) -> bool:
        """A call made between an action and its observation, such as to summarise the result."""
        self.asides += 1
        return bool(self.steps) and not self.explicit and self.asides <= _MOST_ASIDES

    def take_reply(self, message: Message, cue: str | None, at: int, *, partial: bool) -> None:
        offered = self.offer.schemas if self.offer is not None else {}
        reading, steps = read_message(message, cue, offered, self.run.settings.parser)
        facts = self.facts
        if self.replied and not (steps or self.explicit or self.continued):
            return  # of calls that overlap, the first to answer speaks for the turn
        goes_on = steps or (self.doubted and self.offer is not None)
        if self.replied and not self.steps and goes_on and not (reading.thought or facts.thought):
            reading.thought = facts.answer if self.is_prose else None  # the thought had a call of its own
        self.replied, self.replied_at, self.reply_text = True, at, text_of(message)
        self.failure, self.tentative, self.concluded = None, reading.tentative, reading.outcome == "final"
        facts.thought = facts.thought or reading.thought or None
        facts.expects_thought |= reading.expects_thought
        facts.invented_observation |= reading.invented_observation
        if "answer" not in self.by_hand:
            facts.answer = reading.answer
        self.ends_itself = reading.tentative and observations.ends_itself(steps)
        if "action" not in self.by_hand:
            self._take_steps(steps)
        facts.outcome = self._outcome(reading, partial)
        self.doubted = self.concluded and self.is_prose and self._may_go_on()
        if self.doubted:
            facts.outcome, self.tentative, self.concluded = "unparsed", True, False

    def _may_go_on(self) -> bool:
        """Whether the loop wants its answers marked, or asked for a thought alone."""
        run, prompt, offer = self.run, self.prompt, self.offer
        # An answer's check cannot wait to see whether the loop accepts it.
        if self.explicit or prompt is None or any(guard.check_answer for guard, _ in run.guards):
            return False
        if prompt.source != "first_message" and (
            "final_answer" in offer.schemas if offer else "final_answer(" in prompt.raw
        ):
            return True
        is_hinted = run.bars_tools if offer else grammar.teaches_an_ending(prompt.raw)
        # Most such loops do stop, and a run left open would be lost with its process.
        return is_hinted and not (run.inferred and run.runtime.destinations.is_ephemeral_process())

    def _take_steps(self, steps: list[Step]) -> None:
        # A loop may run a tool as soon as the stream has named it.
        for ran in [step for step in self.steps if step.asked_name is None and step.execution is not None]:
            if (asked := step_for(steps, ran.name, ran.input)) is not None:
                steps.remove(asked)
                ran.call_id, ran.native, ran.asked_name = asked.call_id, asked.native, asked.name
        for step in steps:
            step.known = True if step.name == "code" and self.offer is None else self.knows(step.name)
        self.steps += steps

    def _outcome(self, reading: Reading, partial: bool) -> str:
        if any(step.asked_name is not None for step in self.steps):
            return "action"
        if partial and (reading.outcome != "final" or self.is_prose):
            self.concluded = False
            return "cancelled"
        return reading.outcome

    def knows(self, name: str) -> bool | None:
        if self.offer is not None:
            return name in self.offer.schemas
        return True if name in wrapped_tools or self.run.prompt_mentions(name) else None

    def _is_invented(self, step: Step) -> bool:
        """With no tools on offer, only the loop's answer or the wrapped tools can tell."""
        if step.observation is not None and _NO_SUCH_TOOL.search(step.observation, 0, 200):
            return True
        if step.execution is not None or "action" in self.by_hand:
            return False
        return self.run.has_run_tools or any(map(self.run.prompt_mentions, wrapped_tools.names()[:64]))

    def argument_problem(self, step: Step) -> str | None:
        if step.native and type(step.input) is str and step.written is None:
            schema = self.offer and self.offer.schemas.get(step.name)
            return "the arguments are not valid JSON" if schema else None
        schema = self.offer.schemas.get(step.asked_name or "") if self.offer is not None else None
        if type(schema) is not dict or not (step.native or type(step.input) is dict):
            return None
        return schema_problem({} if step.input is None else step.input, schema)

    def record_approval(self, approval: dict[str, str]) -> None:
        if self.approval.get(names.APPROVAL_DECISION) != "denied":
            self.approval = approval

    def observe(self, delta: Delta, *, is_fresh: bool = False) -> bool:
        """Reads what the next request says of this turn. True if the request only finishes the reply."""
        facts, steps = self.facts, self.steps
        self.ends_itself = False
        if any(step.native for step in steps) and observations.match_results(steps, delta):
            self.tentative = False
            return False
        if is_fresh and not steps and (self.concluded or self.doubted):
            return False  # a critic may quote the answer, but is not sending it back
        found, marked = observations.text_observations(delta, self.reply_text, acted=bool(steps))
        if self.tentative:
            self.tentative = False
            if not steps:
                if self.doubted and observations.moves_on(delta, found, marked=marked):
                    self._take_as_answer()
                elif self.run.cue == "action" or not (found or (self.doubted and self.offer is None)):
                    is_first, self.continued = not self.continued, True
                    return is_first
                else:
                    self.complaint = "\n".join(found) or None
                    self.run.rejects_prose |= self.doubted
                return False
            if not (marked or self.run.runs_code) and (
                not found or observations.is_person_speaking(found[0])
            ):
                self._take_as_answer()
                return False
            self.run.runs_code, facts.answer = True, None
        elif not steps:
            is_rejected = (
                self.concluded and self.is_prose and (marked or any(map(observations.is_complaint, found)))
            )
            if found and (facts.outcome == "unparsed" or is_rejected):
                # The loop could not read the reply, and said so.
                facts.outcome, facts.answer, self.concluded = "unparsed", None, False
                self.complaint = "\n".join(found)
            return False
        observations.share([step for step in steps if step.shown is None], found)
        return False

    def _take_as_answer(self) -> None:
        self.was_unclear = True
        self.steps.clear()
        self.facts.outcome, self.concluded = "final", True
        if not self.doubted:
            self.facts.thought = None  # it was a part of what is now the answer

    def conclude(self, *, is_last: bool) -> None:
        """Settles the outcome and the actions, now that nothing more will be learnt."""
        facts, steps = self.facts, self.steps
        if self.doubted and self.run.rejects_prose:
            self.tentative = False  # the loop did not accept it, but ran out of turns
        if self.tentative and facts.answer is not None and not any(step.early for step in steps):
            thought = facts.thought if self.doubted or facts.answer != self.reply_text.strip() else None
            self._take_as_answer()
            facts.thought = thought
        elif self.doubted and self.was_returned:
            facts.outcome, self.concluded = "final", True
        ran = [step for step in steps if step.execution is not None]
        if ran and facts.outcome == "final" and is_last and (self.was_returned or not self.is_prose):
            steps.clear()  # it stored or sent the answer
        elif ran:
            self.run.has_run_tools = True
            if len(ran) < len(steps):
                steps[:] = [
                    s for s in steps if s.execution or s.native or s.early or s.observation is not None
                ]
            if facts.outcome != "action":
                facts.thought = facts.thought or (facts.answer if self.is_prose else None)
                facts.outcome, self.concluded = "action" if self.failure is None else facts.outcome, False
        if self.ends_itself and is_last and steps and self.interrupted is None:
            self.concluded = not any(step.error for step in steps)
        if "action" in self.by_hand and facts.outcome not in ("error", "cancelled"):
            facts.outcome, self.concluded = "action", False
        if "answer" in self.by_hand:
            self.concluded = True
            if not ran and "action" not in self.by_hand:
                steps.clear()
                facts.outcome = "final"
        if not self.concluded:
            facts.answer = None
        for step in steps:
            if step.known is None and self._is_invented(step):
                step.known = False
            if step.bad_arguments is None and step.asked_name is not None and step.known is not False:
                overridden = step.execution is not None and step.written is None and step.native
                step.bad_arguments = None if overridden else self.argument_problem(step)

    def interrupt(self, outcome: str, error: BaseException, message: str | None) -> None:
        """An exception left the turn."""
        if isinstance(error, Blocked):
            self.refusal = self.refusal or error
        self.interrupted = outcome
        if outcome == "error":
            self.failure = (type(error).__name__, message)
