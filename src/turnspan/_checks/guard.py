"""`Guard`: the limits that a user asks to have enforced."""

import json
import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from turnspan._base.errors import Blocked, UsageError
from turnspan._base.locks import Lock
from turnspan._checks.permissions import as_set
from turnspan._checks.tool_names import tool_key

_COUNTS = ("max_turns", "max_tokens", "max_repeats", "max_failures")
_AMOUNTS = ("max_seconds", "max_cost_usd", "tool_timeout", "cooldown")
_BUDGETS = ("max_turns", "max_seconds", "max_tokens", "max_cost_usd", "max_repeats")
# The rules that are checked before every tool call.
_FOR_ANY_TOOL = (
    "enforce_permissions",
    "validate_arguments",
    "tool_timeout",
    "rate_limit",
    "max_failures",
    "rules",
)
_RULES = (*_BUDGETS, "allow", *_FOR_ANY_TOOL, "approve", "check_answer")
_MOST_TOOLS_TRACKED = 4096


def _is_positive(value: Any, kinds: tuple[type, ...]) -> bool:
    return type(value) in kinds and 0 < value < math.inf


class Ledger:
    """Each tool's recent calls and failures, over all the runs that share a Guard."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._starts: dict[str, deque[float]] = defaultdict(deque)
        self._failures: dict[str, tuple[int, float]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()

    def admit(self, guard: "Guard", name: str) -> None:
        """Take a slot for one call, or raise `Blocked`."""
        now, key = time.monotonic(), tool_key(name)
        with self._lock:
            failures, last = self._failures.get(key, (0, 0.0))
            tripped = guard.max_failures is not None and failures >= guard.max_failures
            if tripped and now - last < guard.cooldown:
                raise Blocked(f"{name} failed {failures} times in a row, and is resting", "max_failures")
            if guard.rate_limit is not None:
                self._take_slot(name, now, *guard.rate_limit)
            if tripped:
                self._failures[key] = (failures, now)  # one trial for each cooldown

    def settle(self, name: str, *, failed: bool) -> None:
        """Note whether an admitted call failed."""
        with self._lock:
            failures = self._failures.pop(key := tool_key(name), (0, 0.0))[0]
            if failed:
                self._failures[key] = (failures + 1, time.monotonic())
            if len(self._failures) > _MOST_TOOLS_TRACKED:
                del self._failures[next(iter(self._failures))]

    def _take_slot(self, name: str, now: float, calls: int, seconds: float) -> None:
        if len(self._starts) > _MOST_TOOLS_TRACKED:
            for idle in [key for key, starts in self._starts.items() if now - starts[-1] >= seconds]:
                del self._starts[idle]
        starts = self._starts[tool_key(name)]
        while starts and now - starts[0] >= seconds:
            starts.popleft()
        if len(starts) >= calls:
            raise Blocked(f"{name} is limited to {calls} calls in {seconds:g} s", "rate_limit")
        starts.append(now)


@dataclass(frozen=True, kw_only=True, eq=False)
class Guard:
    """Limits to enforce on a run. Whatever is left unset is not limited.

    Budgets, checked before each model call:
        max_turns: the most turns in a run.
        max_seconds: how long a run may last.
        max_tokens, max_cost_usd: what a run may use, with the runs nested in it.
        max_repeats: how often the same action, or cycle of actions, may come in a row.

    Checked before a wrapped tool runs, and before the program gets a reply that asks for any other:
        allow: the names of the only tools that may run.
        enforce_permissions: refuse a tool that requires a permission which was not granted.
        validate_arguments: refuse arguments that do not fit the tool's schema or signature.
        tool_timeout: the seconds to wait for a wrapped tool's result.
        rate_limit: `(calls, seconds)`, the most calls of any one tool in that time.
        max_failures, cooldown: after that many failures in a row, a tool rests for `cooldown` seconds.
        risky, approve: a tool named in `risky` runs only if `approve(name, arguments)` returns True, or
            `(True, who)`. It may be async.
        rules: functions of a turn, as for the `rules` setting. One that fires refuses the call.

    check_answer: is given the run's answer, and returns True, or else False or a reason. It may be async.
    on_block: a refusal raises `Blocked`. With "return", a refused wrapped tool returns the reason
        instead, so that the model can recover.
    """

    max_turns: int | None = None
    max_seconds: float | None = None
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    max_repeats: int | None = None
    allow: Collection[str] | None = None
    enforce_permissions: bool = False
    validate_arguments: bool = False
    tool_timeout: float | None = None
    rate_limit: tuple[int, float] | None = None
    max_failures: int | None = None
    cooldown: float = 30.0
    risky: Collection[str] = ()
    approve: Callable[[str, dict[str, Any]], Any] | None = None
    check_answer: Callable[[Any], Any] | None = None
    rules: Collection[Callable[[Any], Any]] = ()
    on_block: Literal["raise", "return"] = "raise"
    _ledger: Ledger = field(default_factory=Ledger, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in _COUNTS:
            self._require(name, _is_positive(getattr(self, name), (int,)), "a whole number above 0")
        for name in _AMOUNTS:
            self._require(name, _is_positive(getattr(self, name), (int, float)), "a number above 0")
        for name in ("approve", "check_answer"):
            self._require(name, callable(getattr(self, name)), "a callable")
        for name in ("enforce_permissions", "validate_arguments"):
            self._require(name, type(getattr(self, name)) is bool, "True or False")
        limit = self.rate_limit if isinstance(self.rate_limit, tuple | list) else ()
        paired = len(limit) == 2 and _is_positive(limit[0], (int,)) and _is_positive(limit[1], (int, float))
        self._require("rate_limit", paired, "a pair of calls and seconds, such as (10, 60)")
        self._require("on_block", self.on_block in ("raise", "return"), "'raise' or 'return'")
        are_functions = isinstance(self.rules, list | tuple) and all(map(callable, self.rules))
        self._require("rules", are_functions, "a list of functions")
        object.__setattr__(self, "rules", tuple(self.rules or ()))
        if self.allow is not None:
            object.__setattr__(self, "allow", as_set(self.allow, "Guard's allow"))
        object.__setattr__(self, "risky", as_set(self.risky, "Guard's risky"))
        if bool(self.risky) != (self.approve is not None):
            raise UsageError("Guard needs both risky, the tools' names, and approve, the callable to ask.")

    def _rules_in_use(self) -> list[str]:
        """The arguments that are set to limit something."""
        return [name for name in _RULES if getattr(self, name) not in (None, False, ())]

    def _guards_tools(self) -> bool:
        """Whether it may refuse a tool's call before that runs."""
        return not set(self._rules_in_use()) <= {*_BUDGETS, "tool_timeout", "check_answer"}

    def _allows(self, names: Collection[str], offered: Collection[str] = ()) -> bool:
        """Whether `allow` lists a tool by one of these names, in any spelling.

        Two spellings that are both `offered` to the model are two tools.
        """
        if self.allow is None:
            return True
        pairs = [
            (name, listed) for name in names for listed in self.allow if tool_key(name) == tool_key(listed)
        ]
        return any(name == listed or not (name in offered and listed in offered) for name, listed in pairs)

    def _is_risky(self, names: Iterable[str]) -> bool:
        """Whether `risky` lists a tool by one of these names."""
        return not set(map(tool_key, names)).isdisjoint(map(tool_key, self.risky))

    def _rules_for(self, name: str) -> list[str]:
        """The rules that, if set, are checked before a call of this tool."""
        named = {"allow": not self._allows([name]), "approve": self._is_risky([name])}
        return [*_FOR_ANY_TOOL, *[rule for rule, applies in named.items() if applies]]

    def _require(self, name: str, sound: bool, accepts: str) -> None:
        if not sound and getattr(self, name) is not None:
            raise UsageError(f"Guard's {name} must be {accepts}, not {getattr(self, name)!r:.100}.")


def read_guard(given: Mapping[str, Any], find: Callable[[str, Any], Any]) -> Guard:
    """Make a guard from arguments that were written as text, JSON or TOML.

    `find(argument, name)` imports a function. A list may be written `a+b`, and a rate `10/60`.
    """
    arguments = dict(given)
    for key, value in given.items():
        if key in ("allow", "risky", "rules") and isinstance(value, str):
            arguments[key] = value = value.split("+")
        if key in ("approve", "check_answer"):
            arguments[key] = find(key, value)
        elif key == "rules" and isinstance(value, list):
            arguments[key] = [find(key, rule) for rule in value]
        elif key == "rate_limit" and isinstance(value, str) and re.fullmatch(r"\d+/\d+(\.\d+)?", value):
            arguments[key] = tuple(map(json.loads, value.split("/")))
    return Guard(**arguments)
