"""`turnspan stats`"""

import argparse
import dataclasses
from typing import get_args

from turnspan._cli import options
from turnspan._journal.stats import Group, Grouping, Score, stats
from turnspan._render import printing
from turnspan._render.printing import SHORT_HASH, UNKNOWN
from turnspan._text.terminal import counted, dollars, duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        choices=get_args(Grouping),
        default="action",
        help="group turns by action or by prompt hash (with scores), or calls by model (default: action)",
    )
    options.add_journal(parser)
    options.add_json(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection, by = options.selection(arguments), arguments.by
    with options.open_journal(arguments) as journal:
        groups = stats(journal, by, selection)
    unit = "call" if by == "model" else "turn"
    if arguments.json:
        printing.print_json_array(map(dataclasses.asdict, groups))
    elif not groups:
        print(f"No {unit} matches.")
    else:
        scores = "SCORES" if any(group.scores for group in groups) else ""
        headings = (by.upper(), f"{unit.upper()}S", "ERRORS", "P50", "P95", "IN", "OUT", "COST", scores)
        printing.print_table(headings, [_as_row(group, by) for group in groups], numeric=range(1, 8))
        unpriced = sum(group.unpriced for group in groups)
        if unpriced and any(group.cost_usd is not None for group in groups):
            print(f"The cost leaves out {counted(unpriced, unit)} with no usage or no price.")
    return 0


def _as_row(group: Group, by: Grouping) -> tuple[str, ...]:
    return (
        (group.name or UNKNOWN)[: SHORT_HASH if by == "prompt" else None],
        f"{group.count:,}",
        f"{group.errors:,}",
        *(UNKNOWN if time is None else duration(time) for time in (group.p50_seconds, group.p95_seconds)),
        *(UNKNOWN if count is None else f"{count:,}" for count in (group.input_tokens, group.output_tokens)),
        UNKNOWN if group.cost_usd is None else dollars(group.cost_usd),
        "; ".join(f"{name} {_describe(score)}" for name, score in group.scores.items()),
    )


def _describe(score: Score) -> str:
    if score.kind == "mean":
        return f"mean {score.value:.4g} of {counted(score.runs, 'run')}"
    return f"{round(score.value * score.runs)}/{score.runs} passed ({score.value:.0%})"
