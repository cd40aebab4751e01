"""A Markdown answer in a browser: laid out, with its exact text at hand and found once."""

from journal.handmade import Story, record
from playwright.sync_api import expect

from turnspan._model import names

ANSWER = "# Refund\n\nIt was **paid**. ![receipt](receipt.png) [More](more.html)\n\n|a|b|\n|-:|-|\n|1|2|"


def answered(folder):
    return record(folder, Story().turn(content={names.ANSWER: ANSWER}).end())


def test_the_exact_text_is_at_hand_without_scripts(open_report):
    page = open_report(answered, java_script_enabled=False)
    expect(page.locator(".markdown table")).to_be_visible()
    expect(page.locator(".markdown :is(a, img, h1)")).to_have_count(0)
    expect(page.locator(".exact")).to_be_hidden()
    page.get_by_label("Exact text").check()
    assert page.locator(".exact").inner_text() == ANSWER
    expect(page.locator(".markdown")).to_be_hidden()


def test_a_phrase_is_found_once_in_either_form(open_report):
    page = open_report(answered)
    for phrase in ("paid", "was **paid**"):
        page.get_by_role("searchbox").fill(phrase)
        expect(page.locator("#filter")).to_contain_text(f"“{phrase}”")
        assert page.evaluate("CSS.highlights.get('found').size") == 1
