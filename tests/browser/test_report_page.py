import functools
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from browser import scenes
from journal.handmade import Story, record
from playwright.sync_api import expect
from pypdf import PdfReader

# For each piece of text, the ratio of WCAG 2 between its colour and the background behind it.
CONTRASTS = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
    .reduce((sum, part, channel) => sum + part * [0.2126, 0.7152, 0.0722][channel], 0);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  return [...document.querySelectorAll("body :not(script, title, option)")]
    .filter((element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim()))
    .map((element) => {
      const style = getComputedStyle(element);
      const pair = [element instanceof SVGElement ? style.fill : style.color, behind(element)].map(luminance);
      return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
    });
}"""


@pytest.fixture
def marked_up(monkeypatch):
    return functools.partial(scenes.full_of_markup, monkeypatch=monkeypatch)


def shown_turns(page):
    return [" ".join(text.split()) for text in page.locator(".turn:visible h4").all_text_contents()]


def focused(page):
    return page.locator(":focus")


def printed(page):
    pages = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    return [re.sub(r"\s", "", sheet.extract_text()) for sheet in pages]


def test_markup_in_every_field_stays_text(open_report, marked_up):
    # With the policy off, so that the escaping alone is tested.
    page = open_report(marked_up, bypass_csp=True)
    said = page.locator("main").text_content().replace('\\"', '"')
    assert [field for field in scenes.MARKED_FIELDS if scenes.markup(field) not in said] == []
    assert scenes.markup("agent") in page.title()
    page.get_by_role("searchbox").fill(scenes.markup("result"))
    assert len(shown_turns(page)) == 1
    assert scenes.markup("result") in page.locator("output").text_content()
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_policy_stops_the_network_and_other_scripts(open_report):
    asked = []

    class Listener(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        def log_message(self, *_):
            pass

    load_an_image = """(url) => new Promise((done) => {
      document.body.insertAdjacentHTML("beforeend", `<img src="${url}" onerror="window.ran = 1">`);
      document.querySelector("img").addEventListener("error", () => done(window.ran));
    })"""
    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        guarded = open_report(expect_errors=True).evaluate(load_an_image, f"{url}/guarded")
        unguarded = open_report(expect_errors=True, bypass_csp=True).evaluate(
            load_an_image, f"{url}/unguarded"
        )
        server.shutdown()
    assert (guarded, unguarded) == (None, 1)
    assert asked == ["/unguarded"]


def test_filters_by_text_and_flag_combine(open_report):
    page = open_report()
    text, flag = page.get_by_role("searchbox"), page.get_by_label("Filter by flag")
    text.fill("  CARRIER ")
    assert shown_turns(page) == ["Turn 2 track_parcel", "Turn 3 track_parcel"]
    expect(page.locator("output")).to_have_text("Filtered by text “CARRIER”: 2 of 9 turns, in 1 run.")
    expect(page.locator("#runs tbody tr:visible")).to_have_count(1)
    expect(page.locator(".row:visible")).to_have_count(2)
    assert page.evaluate("CSS.highlights.get('found').size") == 4
    flag.select_option("tool_timeout")
    assert shown_turns(page) == ["Turn 2 track_parcel"]
    text.fill("")
    flag.select_option("*")
    assert len(shown_turns(page)) == 3
    page.get_by_role("button", name="Clear").click()
    assert len(shown_turns(page)) == 9


@pytest.mark.parametrize(
    ("phrase", "count"),
    [("ticket-8820", 2), ("$189.00", 1), (".*", 0), ("[", 0), ("thought", 0), ("blocked", 1)],
)
def test_filter_text_is_literal_and_matches_records_not_labels(open_report, phrase, count):
    page = open_report()
    page.get_by_role("searchbox").fill(phrase)
    assert len(shown_turns(page)) == count


def test_the_keyboard_reaches_everything(open_report):
    page = open_report()
    press = page.keyboard.press
    press("/")
    page.keyboard.type("ticket-8815")
    assert len(shown_turns(page)) == 5
    stops = []
    for _ in range(18):
        press("Tab")
        stops.append(focused(page).evaluate("(element) => element.localName"))
        assert focused(page).evaluate("(element) => getComputedStyle(element).outlineStyle") == "solid"
        if stops[-1] == "summary" and len(stops) > 1:
            press("Enter")
            expect(page.get_by_text(scenes.PROMPT).nth(1)).to_be_visible()
    assert stops == ["summary", "select"] + ["button"] * 11 + ["a", "a", "a", "summary", "a"]
    for key in ("End", "ArrowUp", "Enter"):
        press(key)
    expect(focused(page).locator("h4")).to_have_text("Turn 4 refund")
    expect(focused(page)).to_be_in_viewport(ratio=0.99)
    press("k")
    expect(focused(page).locator("h4")).to_have_text("Turn 3 track_parcel")
    press("Escape")
    for _ in range(3):
        press("j")
    expect(focused(page).locator("h4")).to_have_text("Turn 1 close_account")
    assert focused(page).bounding_box()["y"] >= page.locator("#filter").bounding_box()["height"]


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 24, 31)")])
def test_each_scheme_has_enough_contrast(open_report, scheme, paper):
    page = open_report(color_scheme=scheme)
    expect(page.locator("body")).to_have_css("background-color", paper)
    ratios = page.evaluate(CONTRASTS)
    assert len(ratios) > 300
    assert min(ratios) >= 4.5


@pytest.mark.parametrize("width", [320, 740, 930])
def test_a_narrow_window_never_scrolls_sideways(open_report, marked_up, width):
    def scene(folder):
        record(folder, Story("a" * 200).turn("x" * 5000, tool="t" * 200).end())
        return marked_up(scenes.support_desk(folder))

    page = open_report(scene, viewport={"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for turn in page.locator(".turn").all():
        turn.scroll_into_view_if_needed()
        assert turn.evaluate("(element) => element.scrollWidth <= element.clientWidth")


def test_print_is_light_and_leaves_nothing_folded_or_scrolled_away(open_report):
    def scene(folder):
        story = Story().turn("\n".join(f"line {number}." for number in range(200)))
        for _ in range(59):
            story.turn()
        return record(scenes.support_desk(folder), story.end())

    page = open_report(scene, color_scheme="dark")
    sheets = printed(page)
    assert "Verification" in sheets[0] and "Timeline" not in sheets[0]
    assert f"1of{len(sheets)}" in sheets[0]
    everything = "".join(sheets)
    for expected in ("Refundsover$50needapproval", "line199.", "60lookup", "Turn60"):
        assert expected in everything
    assert "Clear" not in everything
    expect(page.locator("details[open]")).to_have_count(0)
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_filtered_print_says_that_it_is_filtered(open_report):
    page = open_report()
    page.get_by_label("Filter by flag").select_option("missing_permission")
    everything = "".join(printed(page))
    assert "missing_permission:1of9turns,in1run" in everything
    assert "grinder" not in everything


def test_without_scripts_it_is_whole_and_offers_no_dead_filter(open_report):
    page = open_report(java_script_enabled=False)
    assert len(shown_turns(page)) == 9
    expect(page.locator("#filter")).to_be_hidden()


def test_the_list_leads_to_a_run_far_down(open_report):
    def scene(folder):
        return record(folder, *(Story(f"agent{n}").turn("word " * 40 * n).turn().end() for n in range(20)))

    page = open_report(scene)
    page.locator("#runs .name a").nth(16).click()
    expect(page.get_by_role("heading", name="agent16")).to_be_in_viewport(ratio=0.99)
    page.keyboard.press("j")
    expect(page.locator(".run").nth(16).locator(".turn").first).to_be_focused()


def test_a_thousand_turns_are_all_there_and_few_are_laid_out(open_report):
    page = open_report(scenes.long_run)
    laid_out = """() => [...document.querySelectorAll(".turn > header")]
      .filter((element) => element.checkVisibility({ contentVisibilityAuto: true })).length"""
    assert page.locator(".turn").count() == page.locator(".row").count() == 1000
    assert page.evaluate(laid_out) < 30
    page.locator(".row").first.focus()
    for key in ("End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("Page 999 of the ledger.")).to_be_in_viewport()
    page.dispatch_event("body", "wheel")  # as a reader's scrolling begins
    page.locator(".turn").nth(499).evaluate("(turn) => turn.scrollIntoView()")
    expect(page.get_by_text("Page 500 of the ledger.")).to_be_in_viewport()
    expect(page.locator("#where")).to_contain_text("turn 500")
    page.keyboard.press("j")
    expect(focused(page).locator("h4")).to_have_text("Turn 501 read_page")
    page.get_by_role("searchbox").fill("page 777 of")
    assert shown_turns(page) == ["Turn 777 read_page"]
    expect(page.locator(".axis:visible")).to_have_count(1)
