"""Finding a run among many, and reading it without losing the place."""

import pytest
from browser import scenes
from journal import forgery
from journal.handmade import Story, record
from playwright.sync_api import expect

from turnspan._model import names

PHONE = {"width": 390, "height": 760}


def listed(page):
    return [int(text[:2]) for text in page.locator("#runs tbody tr:visible code").all_text_contents()]


def turn(page, run, index):
    return page.locator(f"#run-{f'{run:02}' * 16}-turn-{index}")


def button(page, name):
    return page.get_by_role("button", name=name)


def test_every_message_of_the_user_is_found(open_report):
    page = open_report(scenes.interrupted)
    for said in ("Cancel order 7.", "It is the blue kettle.", "STOP do not cancel"):
        page.get_by_role("searchbox").fill(said)
        expect(page.locator(".turn:visible").get_by_text(said)).to_have_count(1)


def test_an_edit_leads_to_its_turn_and_marks_no_other_run(open_report):
    def scene(folder):
        (path,) = forgery.segments(scenes.busy_day(folder))
        path.write_bytes(path.read_bytes().replace(b"Result 2 for customer 14.", b"Result 2 for nobody.", 1))
        return folder

    page = open_report(scene, status=1)
    expect(page.locator("#runs tr:has(.badge:text('edited'))")).to_contain_text(["14141414"])
    expect(page.locator("#runs .badge:text('verification')")).to_have_count(0)
    expect(page.get_by_text("What to do next.", exact=True)).to_be_visible()
    page.get_by_role("searchbox").fill("ticket-3")
    page.locator("#verification").get_by_role("link", name="Run 14141414, turn 2").first.click()
    expect(turn(page, 14, 2).locator("header")).to_be_in_viewport()
    expect(turn(page, 14, 2)).to_contain_text("this text was edited")


def test_the_list_filters_by_score_outcome_user_tag_and_conversation(open_report):
    page = open_report(scenes.busy_day)
    page.get_by_text("Filter runs").click()
    for label, expected in {
        "any failed (3)": [3, 11, 19],
        "stars 1 (5)": [3, 8, 13, 18, 23],
        "paused (1)": [5],
        "customer-1 (1)": [1],
        "plan=pro (12)": list(range(1, 25, 2)),
        "ticket-2 (1)": [2],
    }.items():
        page.get_by_label(label, exact=True).check()
        assert listed(page) == expected
        page.get_by_label(label, exact=True).uncheck()
    page.get_by_label("ticket-2 (1)").check()
    page.reload()
    expect(page.locator("output")).to_have_text(
        "Filtered by conversation ticket-2: 4 of 100 turns, in 1 run."
    )
    expect(page.locator(".meanings")).to_contain_text("waits for a person. This is not a failure.")


@pytest.mark.parametrize("width", [1200, 900, 390])
def test_the_list_sorts_and_shows_cost_and_time_at_any_width(open_report, width):
    page = open_report(scenes.busy_day, viewport={"width": width, "height": 800})
    button(page, "Cost").click()
    assert (listed(page)[:2], listed(page)[-1]) == ([7, 14], 0)  # the cost of run 0 is unknown
    for shown in ("$0.2500", "4 ms", "ticket-7", "customer-7", "plan=pro", "passed"):
        cell = page.locator("#runs tbody tr").first.get_by_text(shown)
        cell.scroll_into_view_if_needed()
        expect(cell).to_be_in_viewport(ratio=0.99)
    button(page, "Cost").click()
    assert (listed(page)[0], listed(page)[-1]) == (18, 0)
    button(page, "Score: resolved").click()
    assert listed(page)[:4] == [3, 11, 19, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_long_answer_says_that_there_is_more_and_opens_for_a_match(open_report):
    answer = "A line of the answer.\n" * 80 + "The very end."
    page = open_report(lambda folder: record(folder, Story().turn(content={names.ANSWER: answer}).end()))
    box = page.locator(".turn .answer")
    is_clipped = "(box) => box.scrollHeight > box.clientHeight"
    assert box.evaluate(is_clipped)
    button(page, "Show all 1,773 characters").click()
    assert not box.evaluate(is_clipped)
    button(page, "Show less").click()
    assert box.evaluate(is_clipped)
    page.keyboard.press("l")
    page.get_by_role("searchbox").fill("the very end")
    page.keyboard.press("Enter")
    assert not box.evaluate(is_clipped)
    assert 0 < box.evaluate("(box) => box.getBoundingClientRect().bottom") < 750


@pytest.mark.parametrize("viewport", [{"width": 1200, "height": 800}, PHONE], ids=["desktop", "phone"])
def test_buttons_step_through_matches_and_keep_the_place(open_report, viewport):
    page = open_report(scenes.busy_day, viewport=viewport)
    page.get_by_role("searchbox").fill("parcel is lost")
    for name, run in (("Next", 2), ("Next", 12), ("Next", 22), ("Previous", 12)):
        button(page, name).click()
        expect(turn(page, run, 3).locator("header")).to_be_in_viewport()
    expect(page.locator("#where")).to_have_text("Run 12121212, turn 3, match 2 of 3")
    button(page, "Clear filter").click()
    expect(page.locator(".turn:visible")).to_have_count(100)
    expect(turn(page, 12, 3).locator("header")).to_be_in_viewport()
    button(page, "Run list").click()
    expect(page.locator(f"#list-{'12' * 16}")).to_be_in_viewport(ratio=0.99)


def test_clearing_a_filter_returns_to_the_turn_that_it_hid(open_report):
    page = open_report(scenes.busy_day)
    page.goto(f"{page.url}#run-{'18' * 16}-turn-2")
    expect(turn(page, 18, 2)).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("parcel", delay=60)
    assert listed(page) == [2, 12, 22]
    page.keyboard.press("Escape")
    expect(turn(page, 18, 2).locator("header")).to_be_in_viewport()
