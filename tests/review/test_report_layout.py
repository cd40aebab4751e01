"""JSON and Markdown in the report: laid out, and still only text."""

import html
import json
import re

import pytest
from journal.handmade import Story, record
from review.reporting import JOURNAL, REPORT, report

from turnspan._model import names
from turnspan._offline.report.layout import json_layout, markdown_layout

PADDING = json.dumps("x" * 60)


def text_in(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", str(markup)))


@pytest.mark.parametrize(
    "members",
    [
        "9" * 5000 + ", 1.10, 1e999, -0, NaN",
        '{"a": 1,"a" :2}, {}, [ ]',
        r'"<b>&amp;</b>", "\"], {\\", "\u00e9 é"',
        "[" * 200 + "1, 2" + "]" * 200,
    ],
    ids=["numbers", "duplicate keys", "strings", "deep"],
)
def test_json_is_indented_and_keeps_every_character(members):
    text = f" [{PADDING}, {members}]\n"
    laid_out = str(json_layout(text))
    assert text_in(laid_out) == text
    assert 2 <= laid_out.count("<div") == laid_out.count("</div>") < 30
    assert set(re.findall(r"<(\w+)", laid_out)) == {"div"}


@pytest.mark.parametrize(
    "text", [f"[{PADDING}, ", f"[{PADDING}] more", "[" * 50_000, PADDING, "[1, 2]"], ids=range(5)
)
def test_broken_or_short_json_is_left_as_it_is(text):
    assert json_layout(text) is None


def test_markdown_has_structure_and_nothing_live():
    hostile = '<span class="badge">ok</span> [a](//a.example) ![b](b.png) <https://c.example> &#x202e;'
    text = f"# Verification\n\n3. one\n7. two\n\n|a|b|\n|-:|-|\n|1|2|\n\n```badge\nx\n```\n\n{hostile}"
    laid_out = str(markdown_layout(text))
    tags = " ".join(dict.fromkeys(re.findall(r"<(\w+)", laid_out)))
    assert tags == "p ol li table thead tr th tbody td pre code"
    attributes = re.findall(r"<\w+ ([^>]*)>", laid_out)
    assert attributes == ['class="heading"', 'value="3"', 'value="7"', 'class="language-badge"']
    assert hostile in text_in(laid_out)


@pytest.mark.parametrize(
    "text",
    [
        "Plain words.\n\nMore.",
        "|a|\n|-|\n|kept|dropped|",
        ">" * 500 + " deep",
        "|a" * 300 + "\n" + "|-" * 300 + "\n" + "x\n" * 300,
        "*a* " * 20_000,
    ],
    ids=["plain", "a cell too many", "deep", "a sparse table", "huge"],
)
def test_markdown_that_would_lose_a_word_or_swell_is_left_as_it_is(text):
    assert markdown_layout(text) is None


def test_the_report_lays_out_results_and_answers_and_keeps_the_exact_answer():
    result = f'{{"note": {PADDING}, "to": "\u202e"}}'
    record(JOURNAL, Story().turn(result, content={names.ANSWER: "**Paid** \u202e"}).end())
    report()
    page = REPORT.read_text(encoding="utf-8")
    assert '{<div class="members"><div>&#34;note' in page
    assert "<strong>Paid</strong>" in page
    assert '<div class="exact">**Paid** \\u202e</div>' in page
    assert "\u202e" not in page
