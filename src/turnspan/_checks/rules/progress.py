"""The rules about how a run goes from turn to turn."""

from turnspan._checks.rule import Rule, RunMemory, Threshold
from turnspan._model.facts import TurnFacts


def _repeated_action(turn: TurnFacts, times: float, memory: RunMemory) -> str | None:
    if not turn.actions:
        return None
    repeats = memory.repeats
    if repeats.count >= times:
        if repeats.cycle_length > 1:
            return f"a cycle of {repeats.cycle_length} turns, {repeats.count} times in a row"
        return f"{turn.actions[0].name} with the same arguments, {repeats.count} times in a row"
    for name, seen in reversed(repeats.same_results):
        if seen >= times:
            return f"{name} with the same arguments and result, {seen} times"
    return None


def _too_many_turns(turn: TurnFacts, most_turns: float, _: RunMemory) -> str | None:
    return f"the run went past turn {turn.index - 1}" if turn.index - 1 == most_turns else None


def _history_dropped(turn: TurnFacts, *_: object) -> str | None:
    if not (dropped := turn.dropped_messages):
        return None
    replies = "an earlier reply" if dropped == 1 else f"{dropped} earlier replies"
    return f"{replies} left the context"


REPEATED_ACTION = Rule(
    "repeated_action", _repeated_action, threshold=Threshold(2), needs=("action",), alike_by=("action",)
)
TOO_MANY_TURNS = Rule("too_many_turns", _too_many_turns, threshold=Threshold(25, least=1))
HISTORY_DROPPED = Rule("history_dropped", _history_dropped, weight=1)
