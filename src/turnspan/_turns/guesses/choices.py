"""Telling which of a reply's several choices the loop took, from what it does next."""

from collections.abc import Callable

from turnspan._model.records import Request, parts_of, text_of
from turnspan._turns.actions import input_key
from turnspan._turns.guesses.endings import Departure
from turnspan._turns.history import last_reply, prompt_text
from turnspan._turns.inputs import ReadReply, ToolStart
from turnspan._turns.turn import Turn


def run_by(turn: Turn, tool: ToolStart) -> ReadReply | None:
    """The choice that asked for this call of a wrapped tool."""
    name, given = tool.name.casefold(), input_key(tool.arguments)

    def fit(choice: ReadReply) -> int:
        fits = [2 * (a.name.casefold() == name) + (input_key(a.input) == given) for a in choice.actions]
        return max(fits, default=0)

    return _best(turn, fit) if tool.is_action else None


def sent_back_in(turn: Turn, request: Request) -> ReadReply | None:
    """The choice that the loop's next request repeats, or gives a result for."""
    start, end = last_reply(request)
    latest = [request.message(at) for at in range(start, len(request.items))]
    calls = [call for message in latest for call in parts_of(message, "tool_call")]
    asked = {(call["name"], input_key(call.get("arguments"))) for call in calls}
    ids = {part["id"] for message in latest for part in message["parts"] if part.get("id")}
    said = "\n".join(map(text_of, latest[: end - start])) if end else prompt_text(request)

    def fit(choice: ReadReply) -> int:
        if any(action.native for action in choice.actions):
            return sum((a.call_id in ids) + ((a.name, input_key(a.input)) in asked) for a in choice.actions)
        # A growing prompt holds earlier replies too, so the one that ends last is the latest.
        ends = [at + len(line) for line in _lines(choice) if (at := said.rfind(line)) >= 0]
        return 0 if calls else sum(ends)

    return _best(turn, fit)


def left_with(turn: Turn, departure: Departure) -> ReadReply | None:
    """The choice that the agent returned. Where no wrapper saw the run end, it is taken to be the first."""
    if departure.is_unseen:
        return turn.choices[0]
    return _best(turn, lambda choice: bool(departure.text) and departure.text in _answers(choice))


def _lines(choice: ReadReply) -> list[str]:
    return [line.strip() for line in choice.text.splitlines() if line.strip()]


def _answers(choice: ReadReply) -> tuple[str, str]:
    return choice.text.strip(), (choice.reading.answer or "").strip()


def _best(turn: Turn, fit: Callable[[ReadReply], int]) -> ReadReply | None:
    """The choice that fits best, if any fits. Of equals, the one that the turn has already."""
    best = max(turn.choices, key=lambda choice: (fit(choice), choice is turn.choice))
    return best if fit(best) else None
