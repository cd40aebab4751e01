"""A judge's verdict on a turn: reading it from a reply, and its form in the journal."""

import re
import time
from dataclasses import dataclass

from turnspan._model import names
from turnspan._model.entries import Attributes, Event
from turnspan._model.recorded import Evaluation, RecordedRun, RecordedTurn
from turnspan._model.values import from_json

NAME = "turn_follows"
PASS, FAIL, NO_VERDICT = "pass", "fail", "no_verdict"

MODEL = "react.judge.model"
MODEL_LABELLED = "react.judge.model_labelled"
ACTION_FOLLOWS = "react.judge.action_follows"
THOUGHT_FOLLOWS = "react.judge.thought_follows"
INPUT_TOKENS = "react.judge.input_tokens"
OUTPUT_TOKENS = "react.judge.output_tokens"
COST = "react.judge.cost_usd"

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(slots=True)
class Verdict:
    """A judge's two answers on a turn, which are None if it gave none, and its reasoning."""

    explanation: str
    thought_follows: bool | None = None
    action_follows: bool | None = None

    @property
    def label(self) -> str:
        if self.thought_follows is None or self.action_follows is None:
            return NO_VERDICT
        return PASS if self.thought_follows and self.action_follows else FAIL


def read_verdict(reply: str) -> Verdict:
    """Read a verdict from a reply that is one JSON object.

    An object amid prose is not taken, since it may be the run's own text, quoted back.
    """
    text = reply.strip()
    if text.startswith("<think>"):
        text = text.rpartition("</think>")[2].strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    answer = from_json(text)
    if type(answer) is dict and type(answer.get("reasoning")) is str:
        thought, action = answer.get("thought_follows"), answer.get("action_follows")
        if type(thought) is bool and type(action) is bool:
            return Verdict(answer["reasoning"], thought, action)
    return Verdict(
        f"The judge's reply could not be read: {reply}" if reply else "The judge's reply was empty."
    )


def as_evaluation(run: RecordedRun, turn: RecordedTurn, verdict: Verdict, more: Attributes) -> Evaluation:
    """Put a verdict in the form that the journal stores."""
    attributes: Attributes = {
        names.EVALUATION_NAME: NAME,
        names.EVALUATION_LABEL: verdict.label,
        MODEL_LABELLED: True,
        **more,
    }
    if verdict.label != NO_VERDICT:
        attributes[names.EVALUATION_VALUE] = float(verdict.label == PASS)
        attributes[THOUGHT_FOLLOWS] = bool(verdict.thought_follows)
        attributes[ACTION_FOLLOWS] = bool(verdict.action_follows)
    event = Event(names.EVALUATION_EVENT, time.time_ns(), attributes)
    return Evaluation(run.id, turn.index, turn.span.trace_id, turn.span.span_id, event)


def stored(run: RecordedRun) -> dict[tuple[int, str], Attributes]:
    """Return the latest pass or fail for each turn and judge."""
    return {
        (evaluation.turn_index, str(attributes.get(MODEL))): attributes
        for evaluation in run.evaluations
        if (attributes := evaluation.event.attributes).get(names.EVALUATION_NAME) == NAME
        and attributes.get(names.EVALUATION_LABEL) in (PASS, FAIL)
    }


def failures(run: RecordedRun) -> dict[int, str]:
    """Return the reason for each turn that a judge has failed."""
    reasons = {}
    for (index, model), verdict in stored(run).items():
        if verdict[names.EVALUATION_LABEL] == FAIL:
            broken = "action" if verdict.get(THOUGHT_FOLLOWS) else "thought"
            explanation = verdict.get(names.EVALUATION_EXPLANATION)
            reasons[index] = f"{model} says that the {broken} does not follow" + (
                f": {explanation}" if explanation else ""
            )
    return reasons
