"""The rules about the form of a model's reply."""

from turnspan._checks.rule import Rule
from turnspan._model.facts import TurnFacts


def _unparsed_output(turn: TurnFacts, *_: object) -> str | None:
    return "the reply is neither an action nor an answer" if turn.outcome == "unparsed" else None


def _empty_thought(turn: TurnFacts, *_: object) -> str | None:
    is_empty = turn.expects_thought and turn.outcome == "action" and not turn.thought
    return "the grammar has a place for a thought, and the reply left it empty" if is_empty else None


def _invented_observation(turn: TurnFacts, *_: object) -> str | None:
    return "the reply holds an observation that no tool gave" if turn.invented_observation else None


UNPARSED_OUTPUT = Rule("unparsed_output", _unparsed_output)
EMPTY_THOUGHT = Rule("empty_thought", _empty_thought, weight=1, needs=("thought",))
INVENTED_OBSERVATION = Rule("invented_observation", _invented_observation, weight=3)
