"""Which runs or turns a command is about."""

from dataclasses import dataclass, replace
from typing import Any

Condition = tuple[str, list[Any]]  # SQL and its parameters


@dataclass(frozen=True, slots=True)
class Selection:
    """The filters that a command was given. One that is None keeps all but the runs that retests made."""

    conversation: str | None = None
    agent: str | None = None
    tool: str | None = None
    flag: str | None = None
    since: int | None = None  # nanoseconds since the epoch, like `until`
    until: int | None = None
    user: str | None = None
    prompt: str | None = None  # the start of a hash, in hex digits
    tags: tuple[tuple[str, str], ...] = ()  # keys and values, all of which the run must have
    scores: tuple[tuple[str, bool | float], ...] = ()  # names and values, likewise

    def in_words(self) -> list[str]:
        """Name each filter but the times, such as `agent support` or `tag plan=pro`."""
        named = ("conversation", "agent", "user", "prompt", "tool", "flag")
        single = {name: getattr(self, name) for name in named}
        return [
            *(f"{name} {value}" for name, value in single.items() if value is not None),
            *(f"tag {key}={value}" for key, value in self.tags),
            *(f"score {name}={str(value).lower()}" for name, value in self.scores),
        ]

    def of_runs(self) -> Condition:
        """Return the condition on the table `runs`. A prompt, tool or flag may be on any turn."""
        return self._condition("runs", "runs.id", "run")

    def of_turns(self) -> Condition:
        """Return the condition on `turns` joined to `runs`. A prompt, tool or flag must be on the turn."""
        return self._condition("turns", "turns.id", "turn")

    def of_calls(self) -> Condition:
        """Return the condition on `calls` joined to `runs`. It tests the call's turn as `of_turns` does."""
        return self._condition("calls", "nullif(calls.turn, 0)", "turn")

    def of_pending(self) -> Condition:
        """Return the condition on `pending` joined to `runs`. Such a call has no flags."""
        where, parameters = replace(self, tool=None, flag=None)._condition("pending", "runs.id", "run")
        if self.tool is not None:
            where, parameters = f"{where} AND pending.tool = ?", [*parameters, self.tool]
        return (where, parameters) if self.flag is None else ("0", [])

    def _condition(self, table: str, owner: str, label_column: str) -> Condition:
        labelled = f"+{owner} IN (SELECT {label_column} FROM labels WHERE kind = '%s' AND value = ?)"
        turn_column = "run" if label_column == "run" else "id"
        tests = {
            "runs.conversation = ?": self.conversation,
            "? IN (runs.agent, runs.program)": self.agent,
            "runs.user = ?": self.user,
            f"+{owner} IN (SELECT {turn_column} FROM turns WHERE prompt GLOB ? || '*')": self.prompt,
            labelled % "tool": self.tool,
            labelled % "flag": self.flag,
            f"{table}.start >= ?": self.since,
            f"{table}.start < ?": self.until,
        }
        given = {sql: value for sql, value in tests.items() if value is not None}
        conditions = [
            "runs.start IS NOT NULL AND runs.replay_of IS NULL",
            *given,
            *["+runs.id IN (SELECT run FROM tags WHERE key = ? AND value = ?)"] * len(self.tags),
            *["+runs.id IN (SELECT run FROM scores WHERE scores.name = ? AND value = ?)"] * len(self.scores),
        ]
        pairs = [part for pair in (*self.tags, *self.scores) for part in pair]
        return " AND ".join(conditions), [*given.values(), *pairs]


EVERYTHING = Selection()
