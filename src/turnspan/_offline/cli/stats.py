"""`turnspan stats`"""

import argparse
import dataclasses

from turnspan._offline.cli import options
from turnspan._offline.journal.stats import BY_TAG, GROUPINGS, Group, Score, first_uses, stats, unit_of
from turnspan._offline.printing import tables
from turnspan._offline.printing.tables import SHORT_HASH, UNKNOWN
from turnspan._text.terminal import counted, dollars, duration, one_line

_OPENING = 200  # characters of a prompt
_Prompts = dict[str, tuple[int, str | None]]  # by hash: when each was first seen, and how it begins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        type=_grouping,
        default="action",
        metavar="WHAT",
        help="group actions by name, turns by prompt, calls by model, or runs by agent, user or tag:KEY "
        "(default: action)",
    )
    options.add_journal(parser)
    options.add_json(parser)
    options.add_filters(parser)


def _grouping(word: str) -> str:
    if word in GROUPINGS or (word.startswith(BY_TAG) and word != BY_TAG):
        return options.text(word)
    raise argparse.ArgumentTypeError(
        f"invalid choice: {word!r} (choose from {', '.join(GROUPINGS)}, tag:KEY)"
    )


def main(arguments: argparse.Namespace) -> int:
    selection, by = options.selection(arguments), arguments.by
    with options.open_journal(arguments) as journal:
        groups = stats(journal, by, selection)
        uses = first_uses(journal, {group.name for group in groups}) if by == "prompt" else ()
        prompts: _Prompts = {digest: (start, text and text[:_OPENING]) for digest, start, text in uses}
    unit = unit_of(by)
    if arguments.json:
        tables.print_json_array(_as_json(group, by, prompts) for group in groups)
    elif not groups:
        print(f"No {unit} matches.")
    else:
        rows = [_as_row(group, by) for group in groups]
        headings = [by.removeprefix(BY_TAG).upper(), f"{unit.upper()}S", "ERRORS", "P50", "P95"]
        headings += ["IN", "CACHED", "OUT", "COST", *_run_figures(groups[0], by)]
        scores = "SCORES" if any(group.scores for group in groups) else ""
        tables.print_table([*headings, scores], rows, numeric=range(1, len(headings)))
        unpriced = sum(group.unpriced for group in groups)
        if unpriced and any(group.cost_usd is not None for group in groups):
            print(f"The cost leaves out {counted(unpriced, unit)} with no usage or no price.")
        if prompts:
            _print_prompts(prompts)
    return 0


def _as_json(group: Group, by: str, prompts: _Prompts) -> dict[str, object]:
    start, text = prompts.get(group.name or "", (0, None))
    about_prompt = {"first_seen": tables.iso_time(start), "begins": text} if by == "prompt" else {}
    return dataclasses.asdict(group) | about_prompt


def _print_prompts(prompts: _Prompts) -> None:
    room = tables.terminal_columns() - 36  # beside the hash and the time
    rows = [
        (digest[:SHORT_HASH], tables.local_time(start), one_line(text or UNKNOWN, room))
        for digest, (start, text) in prompts.items()
    ]
    print()
    tables.print_table(("PROMPT", "FIRST SEEN", "BEGINS"), rows, numeric=range(0))


def _run_figures(group: Group, by: str) -> dict[str, str]:
    """Return the cells about whole runs, by their headings."""
    if group.runs is None:
        return {}
    each = {"COST/RUN": UNKNOWN if group.cost_per_run_usd is None else dollars(group.cost_per_run_usd)}
    return each if unit_of(by) == "run" else {"RUNS": f"{group.runs:,}"} | each


def _as_row(group: Group, by: str) -> tuple[str, ...]:
    tokens = (group.input_tokens, group.cached_tokens, group.output_tokens)
    return (
        (group.name or UNKNOWN)[: SHORT_HASH if by == "prompt" else None],
        f"{group.count:,}",
        f"{group.errors:,}",
        *(UNKNOWN if time is None else duration(time) for time in (group.p50_seconds, group.p95_seconds)),
        *(UNKNOWN if count is None else f"{count:,}" for count in tokens),
        UNKNOWN if group.cost_usd is None else dollars(group.cost_usd),
        *_run_figures(group, by).values(),
        "; ".join(f"{name} {_describe(score)}" for name, score in group.scores.items()),
    )


def _describe(score: Score) -> str:
    if score.kind == "mean":
        return f"mean {score.value:.4g} of {counted(score.runs, 'run')}"
    return f"{round(score.value * score.runs)}/{score.runs} passed ({score.value:.0%})"
