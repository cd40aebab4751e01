"""`turnspan audit`"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._checks.policy_file import read_policy
from turnspan._model.recorded import Evaluation, RecordedRun
from turnspan._offline.audit.findings import Rules, audit_run
from turnspan._offline.audit.ranking import Ranking
from turnspan._offline.cli import options
from turnspan._offline.journal.audit_store import Report
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import EVERYTHING
from turnspan._offline.printing import tables
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import SHORT_ID
from turnspan._offline.verdicts import FAIL, NO_VERDICT, PASS
from turnspan._text.terminal import counted, dollars, harmless, one_line

if TYPE_CHECKING:
    from turnspan._offline.judge.asking import Judge

_LATER_FINDINGS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{options.RUN_HELP} (default: every run)")
    parser.add_argument(
        "--judge",
        type=options.text,
        metavar="MODEL",
        help="also ask this model about each turn, at OPENAI_BASE_URL with OPENAI_API_KEY",
    )
    parser.add_argument(
        "--tune",
        default="",
        metavar="RULES",
        help="switch rules on or off, or set thresholds: ungrounded=off,too_many_turns=40",
    )
    parser.add_argument("--policy", metavar="FILE", help="also apply this policy, and list every run")
    parser.add_argument(
        "--siblings",
        type=_siblings,
        metavar="KEY",
        help="compare tries at the same task, and list every run: conversation, question or tag:KEY",
    )
    parser.add_argument(
        "--limit",
        type=options.whole_number,
        metavar="N",
        help="print the N highest-ranked runs; 0 for all (default: 20, or all that are named)",
    )
    options.add_journal(parser)
    options.add_json(parser)
    options.add_filters(parser)


def _siblings(word: str) -> str:
    if word not in ("conversation", "question") and not (word.startswith("tag:") and word[4:]):
        raise argparse.ArgumentTypeError(f"{word!r} is none of conversation, question and tag:KEY")
    return options.text(word)


@dataclass
class _Tally:
    """The counts for the audit's closing lines, gathered as the reports go by."""

    runs: int = 0
    suspect: int = 0
    listed: int = 0  # with those that the limit leaves out
    unreadable: int = 0
    unjudged: int = 0
    gaps: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and reason

    def shown(self, reports: Iterable[Report], limit: int, *, lists_all: bool) -> Iterator[Report]:
        """Count every report, and yield those to print."""
        for report in reports:
            self.runs += 1
            self.suspect += bool(report["findings"])
            self.unjudged += "judge" in report["not_checked"]
            for rule, reason in report["not_checked"].items():
                self.gaps[
                    rule, "no verdict on some turns" if reason.startswith("no verdict") else reason
                ] += 1
            if lists_all or report["findings"] or report["pending_calls"]:
                self.listed += 1
                if self.listed <= limit or not limit:
                    yield report


def main(arguments: argparse.Namespace) -> int:
    rules, tally = _rules(arguments), _Tally()
    options.selection_unless_named(arguments)
    limit = (0 if arguments.runs else 20) if arguments.limit is None else arguments.limit
    with ExitStack() as stack:
        judge = None if arguments.judge is None else stack.enter_context(closing(_judge(arguments.judge)))
        journal = stack.enter_context(options.open_journal(arguments))
        # By id from here on, since `last` may be another run once the judge is done.
        named = sorted({(run.span.start, run.id) for run in map(journal.run, arguments.runs)})
        arguments.runs = [run_id for _, run_id in named]
        if judge is not None:
            journal.add_evaluations(_verdicts(judge, journal, arguments), options.signing_key())
            journal = stack.enter_context(Journal(journal.folders, show_progress))
        ranking = stack.enter_context(closing(Ranking(rules, arguments.siblings)))
        total = _total(journal, arguments)
        with show_progress("Auditing", total) as advance:
            for run in _runs(journal, arguments):
                audit = audit_run(run, rules)
                if judge is not None and (gap := judge.gap(run)):
                    audit.not_checked["judge"] = gap
                ranking.add(run, audit)
                advance(1)
        if arguments.runs and arguments.siblings:
            _add_the_other_runs(ranking, journal, set(arguments.runs))
        lists_all = arguments.json or arguments.policy is not None or arguments.siblings is not None
        shown = tally.shown(ranking.reports(), limit, lists_all=lists_all)
        if arguments.json:
            tables.print_json_array(shown)
        else:
            for report in shown:
                print(*_lines(report), "", sep="\n")
        tally.unreadable = total - tally.runs
    for line in [*_summary(tally, judge, limit), *_on_priority(ranking, tally, arguments.siblings)]:
        print(harmless(line), file=sys.stderr if arguments.json else sys.stdout)
    return 1 if tally.suspect or tally.unjudged else 0


def _rules(arguments: argparse.Namespace) -> Rules:
    policy = None if arguments.policy is None else read_policy(arguments.policy)
    try:
        rules = Rules.tuned(_settings._pairs(arguments.tune.strip().strip("'\"")), policy)
    except ValueError as error:
        raise UsageError(f"--tune: {error}") from None
    if arguments.judge is not None and "judge" not in rules.in_force:
        raise UsageError("--judge asks for verdicts that --tune judge=off would hide")
    return rules


def _judge(model: str) -> "Judge":
    # Importing the client takes longer than most audits.
    from turnspan._offline.judge.asking import NEEDED_KINDS, Judge

    if not model.strip():
        raise UsageError("--judge needs the name of a model")
    sanitizer, content = options.sanitizer(), options.setting("content")
    explains = content is None or content >= NEEDED_KINDS
    return Judge(model.strip(), sanitizer, options.setting("prices") or {}, explains=explains)


def _total(journal: Journal, arguments: argparse.Namespace) -> int:
    return len(arguments.runs) or journal.count(options.selection(arguments))


def _runs(journal: Journal, arguments: argparse.Namespace) -> Iterator[RecordedRun]:
    return map(journal.run, arguments.runs) if arguments.runs else journal.runs(options.selection(arguments))


def _add_the_other_runs(ranking: Ranking, journal: Journal, named: set[str]) -> None:
    with show_progress("Finding siblings", journal.count()) as advance:
        for run in journal.runs(EVERYTHING):
            if run.id not in named:
                ranking.add_for_comparison(run)
            advance(1)


def _verdicts(judge: "Judge", journal: Journal, arguments: argparse.Namespace) -> Iterator[Evaluation]:
    if arguments.runs:
        turns = sum(len(run.turns) for run in _runs(journal, arguments))
    else:
        turns = sum(summary.turns for summary in journal.summaries(options.selection(arguments)))
    asking = f"Asking {judge.model} at {judge.host} about up to {counted(turns, 'turn')}."
    print(harmless(asking), file=sys.stderr)
    with show_progress("Judging", turns) as advance:
        for run in _runs(journal, arguments):
            left = len(run.turns)
            for evaluation in judge.evaluations(run):
                yield evaluation
                advance(1)
                left -= 1
            advance(left)


def _lines(report: Report) -> Iterator[str]:
    columns = tables.terminal_columns()
    first = report["findings"][0]["turn"] if report["findings"] else None
    facts = (
        one_line(report["agent"] or "", 40),
        counted(report["turns"], "turn"),
        report["outcome"] or "unfinished",
    )
    rank = f"priority {report['priority']:.2f}"
    yield f"{report['run_id'][:SHORT_ID]}  {rank}  {', '.join(filter(None, facts))}"
    yield "  " + one_line(f"why: {report['priority_reason']}", 3 * columns)
    for call in report["pending_calls"]:
        began = "" if call["ended"] else " began, with no result"
        yield f"  {call['place']}: {one_line(call['name'], 60)}{began}"
    if report["findings"]:
        yield "  at no recorded turn" if first is None else f"  first finding: turn {first}"
    evidence: dict[str, str] = {}
    later: dict[str, list[int | str]] = {}
    for finding in report["findings"]:
        rule = finding["rule"] + " (model-labelled)" * finding["model_labelled"]
        if finding["turn"] == first:
            yield "    " + one_line(f"{rule}: {finding['reason']}", 3 * columns)
            evidence |= finding["evidence"]
        else:
            later.setdefault(rule, []).append(finding["turn"] or "?")
    for label, text in evidence.items():
        yield f"      {label:<12} {one_line(text, columns - 20)}"
    for rule, turns in later.items():
        more = f" and {len(turns) - _LATER_FINDINGS:,} more" if len(turns) > _LATER_FINDINGS else ""
        listed = ", ".join(map(str, turns[:_LATER_FINDINGS]))
        yield f"  then {harmless(rule)} at turn{'s' * (len(turns) > 1)} {listed}{more}"
    if (turn := report["read_from_turn"]) is not None:
        yield "  " + one_line(f"most suspect is turn {turn}: {report['read_from_reason']}", 3 * columns)


def _on_priority(ranking: Ranking, tally: _Tally, siblings: str | None) -> Iterator[str]:
    if tally.listed:
        yield "Priority and the most suspect turn are guesses, not findings."
    if siblings and (alone := ranking.runs_without_siblings):
        yield f"{counted(alone, 'run')} had no sibling by {siblings}."
    if siblings and tally.runs > ranking.runs_without_siblings and not ranking.has_seen_writes:
        yield "No call is known to write, so answers were compared. A policy can say which tools write."


def _summary(tally: _Tally, judge: "Judge | None", limit: int) -> Iterator[str]:
    if not tally.runs:
        yield "No run matches."
    elif tally.suspect:
        yield f"Findings in {tally.suspect:,} of {counted(tally.runs, 'run')}."
    else:
        yield f"No findings in {counted(tally.runs, 'run')}."
    if 0 < limit < tally.listed:
        yield f"These are the first {limit:,}; --limit 0 lists all."
    if judge is not None:
        labels = judge.labels
        said = f"{labels[PASS]:,} passed, {labels[FAIL]:,} failed, {labels[NO_VERDICT]:,} without a verdict"
        cost = f"cost {dollars(judge.cost)}" if judge.cost or not judge.unpriced_calls else "cost unknown"
        if judge.cost and judge.unpriced_calls:
            cost += f" and {counted(judge.unpriced_calls, 'call')} with no price"
        if labels:
            yield f"{judge.model} judged {counted(labels.total(), 'turn')} (model-labelled): {said}; {cost}."
        elif tally.runs:
            yield f"{judge.model} was asked nothing new."
    by_cause: dict[tuple[str, int], list[str]] = {}
    for (rule, reason), runs in tally.gaps.items():
        by_cause.setdefault((reason, runs), []).append(rule)
    for (reason, runs), rules in by_cause.items():
        what = "" if "whole_run" in rules else f" for {', '.join(rules)}"
        yield f"Not fully checked{what} in {counted(runs, 'run')}: {reason}."
    if tally.unreadable > 0:
        yield f"{counted(tally.unreadable, 'run')} could not be read; `turnspan verify` says why."
