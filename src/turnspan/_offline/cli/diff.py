"""`turnspan diff`"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from turnspan._model import names
from turnspan._model.recorded import RecordedRun, RunSource, cached_tokens_of
from turnspan._offline.cli import options
from turnspan._offline.diff.comparison import Comparison, Parting
from turnspan._offline.diff.text import Difference, Ignoring, show
from turnspan._offline.printing import tables
from turnspan._offline.printing.tables import SHORT_ID, UNKNOWN
from turnspan._offline.profile.charges import charges_of
from turnspan._text.terminal import dollars, duration, harmless, one_line

_SHORT_VALUE = 40
_TOTALS: dict[str, tuple[str, Callable[[float], str]]] = {
    "turns": ("turns", "{:,}".format),
    "input_tokens": ("input tokens", "{:,}".format),
    "cached_tokens": ("of which cached", "{:,}".format),
    "output_tokens": ("output tokens", "{:,}".format),
    "cost_usd": ("cost", dollars),
    "cache_wasted_usd": ("of which cache misses", dollars),
    "seconds": ("time", duration),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=options.RUN_HELP)
    parser.add_argument("b", metavar="B", help="the run to compare it with, named in the same way")
    options.add_journal(parser)
    add_ignore(parser)
    options.add_json(parser)


def add_ignore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="append",
        metavar="REGEX",
        help="text that may differ, such as a date; can be repeated",
    )


def main(arguments: argparse.Namespace) -> int:
    ignoring = Ignoring(arguments.ignore or ())
    with options.open_journal(arguments) as journal:
        first, second = journal.run(arguments.a), journal.run(arguments.b)
        found = _compare(journal, first, second, ignoring)
    for run in (first, second):
        if not run.whole:
            options.warn(f"some records of run {run.id[:SHORT_ID]} are lost, pruned or damaged.")
    if arguments.json:
        tables.print_json(found)
    else:
        _print(found)
    return 0 if found["same"] else 1


def _compare(
    source: RunSource, first: RecordedRun, second: RecordedRun, ignoring: Ignoring
) -> dict[str, Any]:
    """Return what `--json` prints.

    `parting` and `first_other_action` are None or {"turn", "differences"}, where `turn` is None if the runs
    differ only outside their turns. `not_compared` lists the kinds of content that either run left out.
    """
    comparison = Comparison(first, second, ignoring)
    parting, setup = comparison.parting(), comparison.setup()
    ours, theirs = source.nested_in(first), source.nested_in(second)
    if parting is None and len(ours) != len(theirs):
        parting = Parting(None, [Difference("nested runs", str(len(ours)), str(len(theirs)))])
    nested = [_compare(source, *pair, ignoring) for pair in zip(ours, theirs, strict=False)]
    return {
        "same": parting is None and not setup and all(pair["same"] for pair in nested),
        "a": _totals(first),
        "b": _totals(second),
        "parting": _parting_as_json(parting),
        "first_other_action": _parting_as_json(comparison.first_other_action()),
        "setup": list(map(_as_json, setup)),
        "not_compared": comparison.not_compared,
        "nested": nested,
    }


def _as_json(difference: Difference) -> dict[str, str | None]:
    return {"what": difference.what, "a": difference.before, "b": difference.after}


def _parting_as_json(parting: Parting | None) -> dict[str, Any] | None:
    return parting and {"turn": parting.turn, "differences": list(map(_as_json, parting.differences))}


def _totals(run: RecordedRun) -> dict[str, Any]:
    attributes = run.span.attributes

    def total(of_run: str, of_turn: str) -> Any:
        known: list[Any] = [t.span.attributes[of_turn] for t in run.turns if of_turn in t.span.attributes]
        return attributes.get(of_run, sum(known) if known else None)

    cost = total(names.RUN_COST, names.TURN_COST)
    wasted = [call.charge.miss.wasted_usd for call in charges_of(run) if call.charge.miss]
    return {
        "run_id": run.id,
        "replay_of": run.replay_of,
        "agent": attributes.get(names.AGENT_NAME),
        "start": tables.iso_time(run.span.start),
        "outcome": attributes.get(names.RUN_OUTCOME),
        "turns": len(run.turns),
        "input_tokens": total(names.RUN_INPUT_TOKENS, names.TURN_INPUT_TOKENS),
        "cached_tokens": cached_tokens_of(run.spans()),
        "output_tokens": total(names.RUN_OUTPUT_TOKENS, names.TURN_OUTPUT_TOKENS),
        "cost_usd": cost,
        "cache_wasted_usd": None if cost is None or None in wasted else sum(filter(None, wasted)),
        "seconds": (run.span.end - run.span.start) / 1e9 if run.finished else None,
    }


def _print(found: dict[str, Any]) -> None:
    for sign, label in (("-", "a"), ("+", "b")):
        run = found[label]
        agent = one_line(run["agent"] or UNKNOWN, _SHORT_VALUE)
        outcome = run["outcome"] or "unfinished"
        retest = f"  a retest of {harmless(run['replay_of'][:SHORT_ID])}" if run["replay_of"] else ""
        print(f"{sign} {label.upper()}  {run['run_id'][:SHORT_ID]}  {agent}  {outcome}{retest}")
    print("", *_parting_lines(found), "", *_setup_lines(found["setup"]), "", sep="\n")
    if found["not_compared"]:
        print(f"Not recorded in both, so not compared: {', '.join(found['not_compared'])}.\n")
    for pair in found["nested"]:
        if not pair["same"]:
            ids = " ".join(pair[label]["run_id"][:SHORT_ID] for label in "ab")
            agent = one_line(pair["a"]["agent"] or UNKNOWN, _SHORT_VALUE)
            print(f"Nested runs of {agent} differ: turnspan diff {ids}\n")
    keys = [key for key in _TOTALS if not key.startswith("cache") or found["a"][key] or found["b"][key]]
    rows = (_row(*_TOTALS[key], found["a"][key], found["b"][key]) for key in keys)
    tables.print_table(("TOTAL", "A", "B", "CHANGE"), rows, numeric=range(1, 4))


def _parting_lines(found: dict[str, Any]) -> Iterator[str]:
    if (parting := found["parting"]) is None:
        yield "The runs do not part: every turn is the same."
        return
    turn, acting = parting["turn"], found["first_other_action"]
    yield "Every turn is the same, but the runs differ." if turn is None else f"The runs part at turn {turn}."
    yield from _shown(parting["differences"])
    if acting is None and turn is not None:
        yield from ("", "They take the same actions throughout.")
    elif acting is not None and acting["turn"] != turn:
        yield from ("", f"Their actions first differ at turn {acting['turn']}.")
        yield from _shown(acting["differences"])


def _shown(differences: list[dict[str, Any]]) -> Iterator[str]:
    for difference in differences:
        yield from ("", *show(Difference(*difference.values())))


def _setup_lines(setup: list[dict[str, Any]]) -> Iterator[str]:
    if not setup:
        yield "The setup is the same: prompt, model, parameters, tools and dependencies."
        return
    yield "The setup differs."
    short = list(filter(_fits_on_a_line, setup))
    yield from _shown([difference for difference in setup if difference not in short])
    if short:
        yield ""
    for difference in short:
        name = difference["what"].removeprefix("parameter ")
        before, after = ((difference[k] or "(none)").removeprefix(f"{name}=") for k in "ab")
        yield harmless(f"{difference['what']}: {before} -> {after}").replace("\n", "\\n")


def _fits_on_a_line(difference: dict[str, Any]) -> bool:
    is_prose = difference["what"].startswith(("prompt", "system"))
    return not is_prose and all(len(difference[side] or "") <= _SHORT_VALUE for side in "ab")


def _row(title: str, shown: Callable[[float], str], a: float | None, b: float | None) -> tuple[str, ...]:
    change = UNKNOWN if a is None or b is None else "" if a == b else "+-"[b < a] + shown(abs(b - a))
    return (title, *(UNKNOWN if value is None else shown(value) for value in (a, b)), change)
