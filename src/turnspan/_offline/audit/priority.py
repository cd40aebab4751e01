"""Which runs to read first, and which turn to suspect. These are guesses, and never findings."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from turnspan._checks.rules import all_rules
from turnspan._offline.audit.tries import Try
from turnspan._text.terminal import counted

_LENGTH_WEIGHT = 0.5  # beside a difference from siblings, which weighs up to 1
_RUNS_FOR_PERCENTILE = 20  # among fewer, a percentile would mislead
_BROKEN_RULE_WEIGHT = 2  # more than the other two together
Length = tuple[float, str]  # the share of runs that are shorter, and the length in words


class Lead(NamedTuple):
    """How soon to read a run and which turn to suspect, and why. These become keys of its report."""

    priority: float
    priority_reason: str
    read_from_turn: int | None
    read_from_reason: str


class Siblings:
    """Counts over the tries at one task, so that one can be compared with the rest in constant time."""

    def __init__(self, tries: Sequence[Try], *, are_writes_known: bool) -> None:
        self.are_writes_known = are_writes_known
        passing = [each for each in tries if each.passed]
        self._by_passing = bool(passing)
        baseline = passing or tries
        self._count = len(baseline)
        self._effects = Counter(each.effect for each in baseline)
        self._writes = Counter(digest for each in baseline for digest in each.effect)
        self._any_wrote = any(each.effect for each in tries)
        answers = [each.answer for each in baseline if each.answer is not None]
        self._answers, self._words = len(answers), Counter(word for answer in answers for word in answer)
        self._word_total = self._words.total()
        # If the agent has writing tools and no try used one, only an unusually worded answer counts.
        distances = (self._answer_distance(each) for each in baseline if are_writes_known)
        self._usual_distance = min((each for each in distances if each is not None), default=0)

    def _own(self, run: Try) -> int:
        """1 if the run is itself among those that it is compared with."""
        return int(bool(run.passed) or not self._by_passing)

    def _others(self, run: Try) -> tuple[int, str]:
        others = self._count - self._own(run)
        return others, counted(others, "passing sibling" if self._by_passing else "sibling")

    def _answer_distance(self, run: Try) -> float | None:
        """The share of words that are in only one of two answers, pooled over the siblings."""
        own = self._own(run)
        if run.answer is None or not (others := self._answers - own):
            return None
        shared = sum(self._words[word] - own for word in run.answer)
        in_either = (others - own) * len(run.answer) + self._word_total - shared
        return 1 - shared / in_either if in_either else 0

    def difference(self, run: Try) -> tuple[float, str | None]:
        """How far the run is from its siblings, from 0 to 1, and that in words."""
        others, named = self._others(run)
        if run.passed is not None:
            return (0, "it passed its scores") if run.passed else (1, "it failed a score")
        if not others:
            return 0, None
        if self._any_wrote:
            unlike = others - self._effects[run.effect] + self._own(run)
            what = "its writes" if run.has_arguments else "its writes, whose arguments were not recorded,"
            if not unlike:
                return 0, f"{what} match those of {named}"
            verb = f"{what} differ from those of" if run.effect else "it wrote nothing, unlike"
            return unlike / others, f"{verb} {unlike:,} of {named}"
        if (distance := self._answer_distance(run)) is None:
            return 0, "nothing was written, and answers were not recorded"
        said = f"its answer shares {1 - distance:.0%} of its words with {named}"
        return max(distance - self._usual_distance, 0), said

    def place(self, run: Try) -> tuple[int | None, str]:
        """The turn of the write that fewest siblings share, or else the last turn, and why."""
        others, named = self._others(run)
        if worked := [write for write in run.writes if write.worked]:
            write = min(worked, key=lambda write: self._writes[write.digest])
            sharing = self._writes[write.digest] - self._own(run)
            if not others:
                return write.turn, f"{write.tool} is its first write that worked"
            if sharing == others and self._by_passing:
                return run.last_turn, f"the last turn, since {named} made each of its writes"
            return write.turn, f"{write.tool} is its least shared write, made by {sharing:,} of {named}"
        if run.writes:
            return run.writes[0].turn, f"{run.writes[0].tool} is the first write that it tried; none worked"
        if run.last_turn is None:
            return None, "no turn was recorded"
        return run.last_turn, "the last turn, since it has no known write"


def lengths_of(runs_by_turns: Counter[int]) -> dict[int, Length]:
    """Rank each number of turns. A run that is as long counts as half a shorter one."""
    lengths, shorter, total = {}, 0, runs_by_turns.total()
    for turns, runs in sorted(runs_by_turns.items()):
        rank = (shorter + runs / 2) / total
        among = f", at percentile {rank * 100:.0f} for length" if total >= _RUNS_FOR_PERCENTILE else ""
        lengths[turns] = rank, counted(turns, "turn") + among
        shorter += runs
    return lengths


def lead_of(run: Try, findings: Sequence[dict[str, Any]], siblings: Siblings, length: Length) -> Lead:
    """Weigh one run. `findings` are those of its report, by turn."""
    built_in = all_rules()
    broken = next((f for f in findings if f["rule"] not in built_in or built_in[f["rule"]].is_serious), None)
    difference, in_words = siblings.difference(run)
    length_rank, how_long = length
    reasons = [broken and f"{broken['rule']} fired", in_words, how_long]
    priority = _BROKEN_RULE_WEIGHT * bool(broken) + difference + _LENGTH_WEIGHT * length_rank
    if broken and broken["turn"] is not None:
        turn, why = broken["turn"], f"{broken['rule']} fired there"
    elif findings and findings[0]["turn"] is not None and not siblings.are_writes_known:
        turn, why = findings[0]["turn"], "its first finding, since no call is known to write"
    else:
        turn, why = siblings.place(run)
    return Lead(round(priority, 3), "; ".join(str(each) for each in reasons if each), turn, why)
