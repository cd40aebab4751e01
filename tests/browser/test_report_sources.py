from browser import scenes
from playwright.sync_api import expect


def test_a_column_of_the_chart_leads_to_its_turn_on_a_phone(open_report):
    page = open_report(scenes.research, viewport={"width": 360, "height": 740})
    expect(page.locator(".misses")).to_contain_text("4 cache misses: the system prompt changes.")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".layers a").nth(6).click()
    expect(page.locator(".turn[data-turn='7']")).to_be_focused()
    expect(page.locator(".turn[data-turn='7']")).to_be_in_viewport()
