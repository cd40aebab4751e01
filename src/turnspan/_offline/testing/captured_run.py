"""`CapturedRun`: a test's assertions about a run, and their failure messages."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from turnspan._model import names
from turnspan._model.recorded import RecordedRun, flags_of
from turnspan._model.scores import checked_score
from turnspan._offline.testing.calls import UNRECORDED, PlacedCall, every_call, own_calls
from turnspan._text.terminal import counted, one_line

# pytest then shows a failure at the test's own line.
__tracebackhide__ = True

_ANY: Any = object()
_COLUMNS = 160
_MOST_LINES = 40


class CapturedRun:
    """One finished run. Each `assert_` method raises `AssertionError`, with the run's turns."""

    def __init__(self, run: RecordedRun, is_open: Callable[[], bool]) -> None:
        self._run, self._is_open = run, is_open
        self._calls = own_calls(run)
        self._nested: list[CapturedRun] = []
        attributes = run.span.attributes
        self._parent_id = str(attributes.get(names.RUN_PARENT_ID))
        self.id: str = run.id
        self.agent: str = str(attributes[names.AGENT_NAME])
        self.outcome: str = str(attributes.get(names.RUN_OUTCOME))
        self.answer: str | None = run.span.content.get(names.ANSWER)
        self.turns: int = len(run.turns)
        self.tools: list[str] = [call.action.name for call in self._calls]
        self.flags: list[str] = sorted(flags_of(attributes))

    def __repr__(self) -> str:
        return f"<run {self.id[:8]} of {self.agent}: {self.outcome} after {counted(self.turns, 'turn')}>"

    @property
    def tokens(self) -> int | None:
        """Input and output, nested runs included. None if any model call had no usage."""
        total = self._total(names.RUN_CALLS_WITHOUT_USAGE, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS)
        return None if total is None else int(total)

    @property
    def cost_usd(self) -> float | None:
        """Nested runs included. None if any model call had no price."""
        return self._total(names.RUN_CALLS_WITHOUT_PRICE, names.RUN_COST)

    def assert_tools(self, *tools: str) -> None:
        """Assert that exactly these tools were called, in this order."""
        expected = _names(tools)
        if expected == self.tools:
            return
        pairs = enumerate(zip([*expected, None], [*self.tools, None], strict=False), 1)
        number, (wanted, got) = next((number, pair) for number, pair in pairs if pair[0] != pair[1])
        if got is None:
            headline = f"call {number} should be {wanted}, but there was none"
        elif wanted is None:
            headline = f"call {number}, {got}, was not expected"
        else:
            headline = f"call {number} should be {wanted}, but was {got}"
        self._fail(headline, f"expected: {_listed(expected)}", f"called:   {_listed(self.tools)}")

    def assert_tools_in_order(self, *tools: str) -> None:
        """Assert that these tools were called in this order, with any others among them."""
        expected, remaining = _names(tools), iter(self.tools)
        if not expected:
            raise TypeError("assert_tools_in_order needs at least one tool")
        for position, name in enumerate(expected):
            if name not in remaining:
                when = f" after {expected[position - 1]}" if position and name in self.tools else ""
                self._fail(
                    f"{name} was not called{when}",
                    f"expected in order: {_listed(expected)}",
                    f"called:            {_listed(self.tools)}",
                )

    def assert_called(self, tool: str, input: Any = _ANY, /, **arguments: Any) -> None:
        """Assert that some call of the tool had these arguments. `input` must equal the whole input."""
        calls = [call for call in self._calls if call.action.name == _names((tool,))[0]]
        if not calls:
            self._fail(f"{tool} was not called", f"called: {_listed(self.tools)}")
        misfits = [list(_misfits(call, input, arguments)) for call in calls]
        if all(misfits):
            details = (f"{call.place}: {'; '.join(its)}" for call, its in zip(calls, misfits, strict=True))
            self._fail(f"no call of {tool} had the expected arguments", *details)

    def assert_not_called(self, *tools: str) -> None:
        """Assert that none of these was called or asked for, even by a tool or in a nested run."""
        if not (unwanted := _names(tools)):
            raise TypeError("assert_not_called needs at least one tool")
        for run in self._family():
            for call in every_call(run._run):
                if call.action.name in unwanted:
                    run._fail(f"{call.action.name} was called ({call.place})")

    def assert_flags(self, *flags: str) -> None:
        """Assert that exactly these rules fired, in any order. With no argument, that none did."""
        expected = {name.removeprefix(names.FLAG_PREFIX) for name in _names(flags)}
        problems = [f"{flag} fired" for flag in self.flags if flag not in expected]
        problems += [f"{flag} did not fire" for flag in sorted(expected.difference(self.flags))]
        if problems:
            self._fail("; ".join(problems))

    def assert_within(
        self, *, turns: int | None = None, tokens: int | None = None, cost_usd: float | None = None
    ) -> None:
        """Assert that the run used no more than these. A figure that is unknown fails."""
        if turns is None and tokens is None and cost_usd is None:
            raise TypeError("assert_within needs turns, tokens or cost_usd")
        problems = []
        if turns is not None and not self.turns <= turns:
            problems.append(f"{counted(self.turns, 'turn')}, over the budget of {turns:,}")
        if tokens is not None and self.tokens is None:
            advice = "For a stream, set TURNSPAN_STREAM_USAGE=true"
            problems.append(self._unknown("token count", names.RUN_CALLS_WITHOUT_USAGE, "usage", advice))
        elif tokens is not None and self.tokens is not None and not self.tokens <= tokens:
            problems.append(f"{counted(self.tokens, 'token')}, over the budget of {tokens:,}")
        if cost_usd is not None and self.cost_usd is None:
            advice = "A price needs usage, and for an unlisted model TURNSPAN_PRICES"
            problems.append(self._unknown("cost", names.RUN_CALLS_WITHOUT_PRICE, "price", advice))
        elif cost_usd is not None and self.cost_usd is not None and not self.cost_usd <= cost_usd:
            problems.append(f"${self.cost_usd:.6g}, over the budget of ${cost_usd:.6g}")
        if problems:
            self._fail(*problems)

    def score(self, name: str, value: float) -> None:
        """Record a score on the run, as `turnspan.score` does, for a measure known only after it ended."""
        stored = checked_score(name, value)
        if not self._is_open():
            raise RuntimeError("score a run before its Capture closes, which is when it is journalled")
        self._run.span.attributes[names.SCORE_PREFIX + name] = stored

    def _family(self) -> Iterator["CapturedRun"]:
        yield self
        for nested in self._nested:
            yield from nested._family()

    def _figures(self, *keys: str) -> list[Any]:
        everyone = (run._run.span.attributes for run in self._family())
        return [attributes[key] for attributes in everyone for key in keys if key in attributes]

    def _total(self, gaps: str, *keys: str) -> float | None:
        figures = self._figures(*keys)
        return round(sum(figures), 12) if figures and not any(self._figures(gaps)) else None

    def _unknown(self, figure: str, gaps: str, lacking: str, advice: str) -> str:
        if count := sum(self._figures(gaps)):
            return f"the {figure} is unknown: {counted(count, 'model call')} had no {lacking}. {advice}"
        return f"the {figure} is unknown: no model call was seen"

    def _fail(self, headline: str, *details: str) -> NoReturn:
        story = list(self._story())
        if len(story) > _MOST_LINES:
            half = _MOST_LINES // 2
            story[half:-half] = [f"… {len(story) - _MOST_LINES:,} more lines"]
        lines = [headline, *(f"  {detail}" for detail in details), "", repr(self)[1:-1]]
        raise AssertionError("\n".join([*lines, *(f"  {line}" for line in story)]))

    def _story(self) -> Iterator[str]:
        """Yield the run's turns as short lines, for the message of a failed assertion."""
        by_turn: dict[int | None, list[str]] = {}
        for call in self._calls:
            trouble = f" [{one_line(call.trouble, 60)}]" if call.trouble else ""
            said = one_line(f"{call.action.name} {call.action.input or ''}", _COLUMNS)
            by_turn.setdefault(call.turn, []).append(said + trouble)
        for turn in self._run.turns:
            span = turn.span
            ending = (span.attributes.get(names.TURN_OUTCOME), span.content.get(names.ANSWER) or span.error)
            lines = by_turn.get(turn.index) or [one_line(": ".join(map(str, filter(None, ending))), _COLUMNS)]
            lines += [one_line(f"flag {flag}: {reason}", _COLUMNS) for flag, reason in turn.flags.items()]
            yield from (f"turn {turn.index}  {line}" for line in lines)
        yield from (f"outside any turn  {line}" for line in by_turn.get(None, ()))


def _names(given: tuple[Any, ...]) -> list[str]:
    for name in given:
        # A list or a function would equal no name, and a check for its absence could never fail.
        if not isinstance(name, str):
            raise TypeError(f"give each name as a string of its own, not {name!r:.100}")
    return list(given)


def _listed(tools: list[str]) -> str:
    return one_line(", ".join(tools), _COLUMNS * 4) or "(none)"


def _misfits(call: PlacedCall, whole: Any, arguments: dict[str, Any]) -> Iterator[str]:
    """Yield each way in which a call's input is not the expected one."""
    given = call.value
    if given is UNRECORDED:
        if whole is not _ANY or arguments:
            yield "its arguments were not recorded"
        return
    if whole is not _ANY and not (whole == given or whole == call.action.input):
        yield f"the input was {given!r:.300}, not {whole!r:.300}"
    if arguments and not isinstance(given, dict):
        yield f"the input was {given!r:.300}, which has no named arguments"
        return
    for name, expected in arguments.items():
        if name not in given:
            yield f"{name} was not given"
        elif expected != given[name]:
            yield f"{name} was {given[name]!r:.300}, not {expected!r:.300}"
