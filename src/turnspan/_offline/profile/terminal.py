"""A profile as a person reads it: the findings first, then the tables behind them."""

import textwrap
import unicodedata

from turnspan._offline.printing import tables
from turnspan._offline.printing.tables import SHORT_ID, UNKNOWN
from turnspan._offline.profile.totals import Profile, Spend, Waste
from turnspan._offline.profile.words import CAUSES, SOURCES
from turnspan._text.terminal import counted, dollars, duration, harmless

_WIDEST = 100
_HEADLINES = 2  # of sources, and again of misses
_ROWS = 15


def print_profile(profile: Profile, seconds: dict[str, float]) -> None:
    """Print the headlines, then spend by source, misses by cause and place, and time."""
    spend, waste = profile.ranked_spend(), profile.ranked_waste()
    cost = "no known cost" if profile.cost_usd is None else dollars(profile.cost_usd)
    _say(f"{counted(profile.runs, 'run')}, {counted(profile.calls, 'model call')}, {cost}.")
    for each in spend[:_HEADLINES]:
        subject = _capital(SOURCES[each.source]) if each.tool is None else f"{each.tool}'s results"
        verb = "is" if each.source in ("system", "output") else "are"
        share = ("about " if each.is_estimate else "") + _percent(profile.share_of(each))
        _say(f"{subject} {verb} {share} of {'spend' if profile.cost_usd else 'tokens'}.")
    for group in waste[:_HEADLINES]:
        _say(_waste_headline(group))
    if spend:
        _print_spend(profile, spend)
    if profile.unpriced_calls:
        _say(f"The cost leaves out {counted(profile.unpriced_calls, 'call')} with no usage or no price.")
    print()
    if waste:
        _print_waste(waste)
    else:
        print("No cache miss was found.")
    print()
    total = sum(seconds.values()) or 1
    places = {"model": "in the model", "tools": "in tools", "other": "elsewhere"}
    rows = [[places[part], duration(time), _percent(time / total)] for part, time in seconds.items()]
    tables.print_table(["TIME", "SPENT", "SHARE"], rows, numeric=range(1, 3))


def _waste_headline(group: Waste) -> str:
    what = f"{group.place} changes" if group.place and group.cause != "expired" else CAUSES[group.cause]
    often = {1: "once", 2: "twice"}.get(group.count, f"{group.count:,} times")
    if group.count == group.later_turns > 1:
        often = "on every turn" + ("" if group.runs == 1 else f" of {group.runs:,} runs")
    lost = counted(group.tokens, "cached token") if group.cost_usd is None else dollars(group.cost_usd)
    return f"{_capital(what)} {often}, which cost {lost}."


def _print_spend(profile: Profile, spend: list[Spend]) -> None:
    rows = [
        [
            each.source,
            each.tool or "",
            ("~" if each.is_estimate else "") + f"{each.tokens:,}",
            _cost(each.cost_usd),
            UNKNOWN if profile.cost_usd and each.cost_usd is None else _percent(profile.share_of(each)),
        ]
        for each in spend
    ]
    rows.append(["total", "", f"{profile.tokens:,}", _cost(profile.cost_usd), ""])
    print()
    tables.print_table(["SOURCE", "TOOL", "TOKENS", "COST", "SHARE"], rows, numeric=range(2, 5))
    if any(each.is_estimate for each in spend):
        print("~ marks an estimate.")


def _print_waste(waste: list[Waste]) -> None:
    shown = waste[:_ROWS]
    rows = [
        [
            group.cause,
            f"{group.count:,}",
            f"{group.tokens:,}",
            _cost(group.cost_usd),
            group.run_id[:SHORT_ID] + ("" if group.turn is None else f" turn {group.turn}"),
        ]
        for group in shown
    ]
    heading, *lines = tables.table_lines(
        ["CACHE MISS", "CALLS", "TOKENS", "WASTED", "EXAMPLE"], rows, numeric=range(1, 4)
    )
    print(heading)
    for line, group in zip(lines, shown, strict=True):
        print(line)
        if group.detail:
            _say(group.detail, indent="  ")
    if len(waste) > len(shown):
        print(f"--json also lists the misses in {counted(len(waste) - len(shown), 'more place')}.")
    print("What a miss wasted is part of the cost above.")


def _say(text: str, indent: str = "") -> None:
    line = harmless(text).replace("\n", "\\n")
    width = min(tables.terminal_columns(), _WIDEST)
    if any(unicodedata.east_asian_width(letter) in "WF" for letter in line):
        width //= 2  # textwrap counts letters, and these take two columns each
    print(textwrap.fill(line, width, initial_indent=indent, subsequent_indent=f"{indent}  "))


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _cost(usd: float | None) -> str:
    return UNKNOWN if usd is None else dollars(usd)


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
