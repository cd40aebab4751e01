"""The report's table of journal checks: which passed, failed or were not run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from turnspan._offline.journal.findings import Verification
from turnspan._text.terminal import counted

_ANCHORED_KINDS = ("signature", "head", "trace")


class Check(NamedTuple):
    """One row of the report's table of checks."""

    name: str
    result: Literal["passed", "partly", "failed", "inconclusive", "not checked"]
    meaning: str
    against: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class JournalChecks:
    """The result of verifying the journal, and the keys, heads and traces it was checked against."""

    verification: Verification
    keys: Sequence[str] = ()  # in hex
    heads: Sequence[str] = ()
    traces: Sequence[str] = ()  # file names

    @property
    def headline(self) -> str:
        if self.verification.problems:
            return f"Verification failed: {counted(len(self.verification.problems), 'problem')}"
        if losses := self.verification.losses:
            return f"The journal is incomplete: records were lost in {counted(len(losses), 'place')}"
        if self.keys or self.heads or self.traces:
            return "No problem found by the checks that were run"
        return "The journal is consistent with itself; nothing else was checked"

    @property
    def tone(self) -> str:
        if not self.verification.intact:
            return "bad"
        return "good" if len(self.passed) > 1 else "plain"

    @property
    def unchained(self) -> int:
        """The number of format 1 segments whose blanks interrupt the hash chain."""
        return sum(note.kind == "unchained" for note in self.verification.notes)

    @property
    def passed(self) -> list[str]:
        return [check.name.lower() for check in self.checks() if check.result == "passed"]

    def checks(self) -> Iterator[Check]:
        result = self.verification
        size = f"{counted(result.records, 'record')} in {counted(result.segments, 'segment')}"
        if any(problem.kind not in _ANCHORED_KINDS for problem in result.problems):
            yield Check("Hash chain", "failed", f"Something is wrong among the {size}.")
        else:
            limit = "This shows damage and careless edits, but not a chain that was rewritten or cut short."
            yield Check("Hash chain", "passed", f"The hashes of {size} hold. {limit}")
        yield self._signatures()
        yield self._against(
            "Head kept elsewhere",
            "head",
            self.heads,
            unchecked="No head hash was given, so the newest records could have been removed unnoticed.",
            passed="What the head vouches for is unchanged. It says nothing of records made after it.",
        )
        yield self._against(
            "Saved trace",
            "trace",
            self.traces,
            unchecked="No copy from a trace backend was given to compare with.",
            passed=f"The journal matches it in {counted(result.traced_turns, 'turn')}, which may not be "
            "those of this report. Model calls, tool calls and times are not compared.",
        )

    def _signatures(self) -> Check:
        result = self.verification
        unchecked = "No segment is signed."
        if result.signed:
            unchecked = (
                f"Seals carry a signature in {counted(result.signed, 'segment')}, but no key was given."
            )
        signed = f"The key signed {result.signed:,} of {counted(result.segments, 'segment')}."
        limit = "Whoever holds the private key could still rewrite the journal."
        check = self._against("Signatures", "signature", self.keys, unchecked, f"{signed} {limit}")
        if check.result != "passed" or result.signed == result.segments:
            return check
        meaning = f"{signed} An open segment has no signature, and anyone could have written it."
        return check._replace(result="partly" if result.signed else "not checked", meaning=meaning)

    def _against(self, name: str, kind: str, given: Sequence[str], unchecked: str, passed: str) -> Check:
        kinds = [problem.kind for problem in self.verification.problems]
        if kind in kinds:
            return Check(name, "failed", f"{counted(kinds.count(kind), 'problem')}, listed below.", given)
        if not given:
            return Check(name, "not checked", unchecked)
        if kinds:
            # A broken segment's seal is never looked at, and a head vouches only through a sound chain.
            return Check(name, "inconclusive", "It vouches for nothing while another check fails.", given)
        if kind == "head" and self.unchained:
            return Check(name, "partly", f"{passed} It does not reach past a blank in format 1.", given)
        return Check(name, "passed", passed, given)
