"""The report's chart of context by source."""

import re

from journal.handmade import Story, record
from review.reporting import JOURNAL, REPORT, report

from turnspan._model import evidence, names
from turnspan._model.charges import Charge, Miss, Share


def share(source, tokens, tool=None, *, is_estimate=False):
    return Share(source, tool, tokens, tokens / 1000, is_estimate)


def reported(*charges):
    """Report on a run with a turn for each charge."""
    story = Story()
    for charge in charges:
        chat = story.turn().entries[-1].spans[1]
        chat.attributes[names.INPUT_TOKENS] = sum(s.tokens for s in charge.shares if s.source != "output")
        evidence.CHARGE.write(chat, charge.encoded())
    record(JOURNAL, story.end())
    return report()


def bands():
    return dict(re.findall(r'<svg class="band from-([\w-]+)".*? d="([^"]+)"', REPORT.read_text("utf-8")))


def test_sources_are_stacked_to_scale_and_the_legend_sums_them():
    system, output = share("system", 1000, is_estimate=True), share("output", 50)
    said = reported(Charge([system, output]), Charge([share("observation", 3000, "fetch"), system, output]))
    assert bands() == {"system": "M21.5 100h7V75h-7M71.5 100h7V75h-7", "tool-1": "M71.5 75h7V0h-7"}
    assert "fetch results 3,000 $3.00 The system prompt ≈ 2,000 ≈ $2.00 Output (not drawn) 100 $0.10" in said
    assert "≈ marks an estimate" in said and "cache miss" not in said


def test_small_tools_and_those_after_the_fourth_are_folded_together():
    sizes = {"a": 900, "b": 800, "c": 700, "d": 600, "e": 500, "f": 1}
    said = reported(Charge([share("observation", tokens, tool) for tool, tokens in sizes.items()]))
    assert "Other tools' results 501 $0.5010 d results 600" in said and len(bands()) == 5


def test_misses_are_marked_and_explained_by_cause():
    shares = [share("user", 2000)]
    expired, unpriced = Charge(shares, Miss("expired", 2000, 0.5)), Charge(shares, Miss("tools", 1500, None))
    said = reported(Charge(shares), *[expired] * 10, unpriced)
    assert (
        "10 cache misses: the cache expires. 20,000 tokens were not read from the cache, which cost $5.00 "
        "more. Turns 2 , 3 , 4 , 5 , 6 , 7 , 8 , 9 and 2 more." in said
    )
    assert "1 cache miss: the tools change. 1,500 tokens were not read from the cache. Turn 12 ." in said
    assert REPORT.read_text("utf-8").count("▼</text>") == 11


def test_an_unknown_cost_is_said_to_be_unknown():
    said = reported(Charge([Share("user", None, 70, None, False)]), Charge([share("system", 30)]))
    assert "messages 70 unknown" in said and "Costs leave out calls with no price." in said


def test_a_tools_name_stays_text():
    said = reported(Charge([share("observation", 10, '"><img src=x>')]))
    assert '"><img src=x> results' in said and "<img" not in REPORT.read_text("utf-8")


def test_a_run_with_no_usage_has_no_chart():
    record(JOURNAL, Story().turn().end())
    assert "Context by source" not in report()


def test_usage_recorded_by_hand_is_drawn_whole():
    story = Story().turn(attributes={names.TURN_INPUT_TOKENS: 200, names.TURN_COST: 2.0})
    del story.entries[-1].spans[1]
    record(JOURNAL, story.end())
    assert "cannot be placed 200 $2.00" in report() and bands() == {"other": "M46.5 100h7V0h-7"}
