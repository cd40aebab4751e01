"""The call tree in a browser."""

import pytest
from playwright.sync_api import expect
from review import families


def run_of(page, agent):
    return page.locator(".run", has=page.locator("h2", has_text=agent))


@pytest.mark.parametrize("has_scripts", [True, False])
def test_a_nested_run_is_reached_from_its_call_and_leads_back(open_report, has_scripts):
    page = open_report(families.planner, java_script_enabled=has_scripts)
    run_of(page, "planner").locator(".branch.of-run", has_text="checker").click()
    expect(run_of(page, "checker").locator("h2")).to_be_in_viewport()
    run_of(page, "checker").get_by_role("link", name="in check_fare").click()
    expect(run_of(page, "flights").locator(".turn").first).to_be_in_viewport()


def test_a_match_in_a_nested_run_leads_to_its_outermost_caller(open_report):
    page = open_report(families.planner)
    page.locator("#filter [name=text]").fill("checker is done")
    expect(run_of(page, "loner")).to_be_hidden()
    expect(page.locator("#runs tbody tr:visible")).to_contain_text(["$0.9950"])
    run_of(page, "checker").get_by_role("link", name="in check_fare").click()
    run_of(page, "flights").get_by_role("link", name="in find_flights").click()
    expect(run_of(page, "planner").locator(".turn").first).to_be_in_viewport()


def test_a_request_sorts_by_what_its_whole_family_cost(open_report):
    page = open_report(families.planner)
    page.locator("#runs button[data-key=cost]").click()
    expect(page.locator("#runs tbody tr")).to_contain_text(["$0.9950", "$0.7050"])


@pytest.mark.parametrize("width", [1200, 360])
def test_a_failure_that_took_no_time_is_plain_to_see(open_report, width):
    page = open_report(families.parallel, viewport={"width": width, "height": 800})
    row = page.locator(".branch", has=page.locator(".label", has_text="visa"))
    row.scroll_into_view_if_needed()
    expect(row.locator(".badge")).to_be_in_viewport(ratio=1)
    assert row.locator(".failure circle").bounding_box()["width"] >= 12
    assert page.evaluate("document.documentElement.scrollWidth") <= width
