"""Links, reload and Back, in Chromium and in Firefox."""

import pytest
from browser import scenes, tabs

from turnspan._offline import cli


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with tabs.start_firefox(tmp_path_factory.mktemp("firefox")) as started:
        yield started


@pytest.fixture
def address(tmp_path):
    report, journal = tmp_path / "report.html", scenes.busy_day(tmp_path / "journal")
    assert cli.main(["report", "--journal", str(journal), "--limit", "0", "-o", str(report)]) == 0
    return report.as_uri()


@pytest.fixture(params=["chromium", "firefox"])
def tab(request):
    browser = request.getfixturevalue(request.param)
    if request.param == "firefox":
        yield tabs.FirefoxTab(browser)
    else:
        with browser.new_context(viewport={"width": 1200, "height": 800}) as context:
            yield tabs.ChromiumTab(context.new_page())


def turn(run, index):
    return f"#run-{f'{run:02}' * 16}-turn-{index}"


def expect_at(tab, anchor, query=""):
    """The address names it, and it stands just under the filter."""
    top = f"document.querySelector('{anchor}').getBoundingClientRect().top"
    tab.wait_until(f"location.hash === '{anchor}{query}' && Math.abs({top} - 80) < 2")


def test_a_picked_turn_is_the_same_after_a_reload(tab, address):
    tab.open(address)
    tab.click(f"#list-{'17' * 16} a")
    expect_at(tab, f"#run-{'17' * 16}")
    tab.click(f".row[href='{turn(17, 3)}']")
    expect_at(tab, turn(17, 3))
    tab.reload()
    expect_at(tab, turn(17, 3))


def test_the_address_follows_the_keys_and_leads_another_reader_there(tab, address):
    tab.open(address + turn(20, 4))
    expect_at(tab, turn(20, 4))
    for key, anchor in (("j", turn(21, 1)), ("j", turn(21, 2)), ("k", turn(21, 1))):
        tab.press(key)
        expect_at(tab, anchor)
    copied = tab.evaluate("location.href")
    assert tab.evaluate("document.querySelector(':focus h4 a').href") == copied
    tab.open("about:blank")
    tab.open(copied)
    expect_at(tab, turn(21, 1))
    assert "of run 21212121, user customer-21" in tab.evaluate("document.activeElement.textContent")


def test_a_turn_reached_by_scrolling_is_the_same_after_a_reload(tab, address):
    tab.open(address + turn(9, 1))
    expect_at(tab, turn(9, 1))
    tab.evaluate("dispatchEvent(new Event('wheel'))")
    tab.evaluate(f"document.querySelector('{turn(9, 3)}').scrollIntoView()")
    tab.wait_until(f"location.hash === '{turn(9, 3)}'")
    tab.reload()
    expect_at(tab, turn(9, 3))


def test_back_returns_to_the_row_and_a_reload_keeps_the_order(tab, address):
    tab.open(address)
    tab.click("[data-key=cost]")
    row = f"#list-{'21' * 16}"
    tab.click(f"{row} a")
    expect_at(tab, f"#run-{'21' * 16}", "?sort=-cost")
    tab.back()
    top = f"document.querySelector('{row}').getBoundingClientRect().top"
    in_view = f"{top} > 0 && {top} < innerHeight"
    tab.wait_until(f"location.hash === '{row}?sort=-cost' && {in_view}")
    tab.reload()
    tab.wait_until(f"document.querySelector('#runs tbody tr').id === 'list-{'07' * 16}' && {in_view}")


LISTED = "[...document.querySelectorAll('#runs tbody tr:not([hidden])')].map((row) => +row.id.slice(5, 7))"
MESSAGE = "document.querySelector('#absent:not([hidden])')?.textContent"


def test_a_link_holds_the_filters_and_the_order_and_the_steps_follow_them(tab, address):
    tab.open(address + "#runs?text=Result+2")
    tab.click("[data-key=cost]")
    tab.click("#choices summary")
    for choice in ("score.stars=1", "score.stars=2", "tag.plan=pro"):
        tab.click(f"[value='{choice}']")
    query = "?score.stars=1&score.stars=2&tag.plan=pro&text=Result+2&sort=-cost"
    copied = tab.evaluate("location.href")
    assert copied.endswith(query)
    tab.open("about:blank")
    tab.open(copied)
    assert tab.evaluate(LISTED) == [3, 13, 9, 23, 19]
    for key, run in (("j", 3), ("j", 13), ("j", 9), ("j", 23), ("k", 9)):
        tab.press(key)
        expect_at(tab, turn(run, 2), query)
    tab.reload()
    expect_at(tab, turn(9, 2), query)
    tab.open(address + turn(4, 1))
    expect_at(tab, turn(4, 1))
    assert tab.evaluate(LISTED) == list(range(25))
    tab.back()
    expect_at(tab, turn(9, 2), query)
    assert tab.evaluate(LISTED) == [3, 13, 9, 23, 19]


def test_a_link_to_what_is_absent_says_so_and_a_malformed_one_harms_nothing(tab, address):
    for link, said in {
        turn(4, 99): "This report has no turn 99 of run 04040404.",
        turn(77, 1): f"The link leads to run {'77' * 16}, which is not in this report.",
        "#runs?user=nobody": "user=nobody",
        "#runs?sort=constructor&flag=%&&=?": "sort=constructor",
        "#%E0%A4%A": "not in this report",
        "#runs?<b>=1": "<b>=1",
    }.items():
        tab.open(address + link)
        tab.wait_until(f"{MESSAGE}?.includes({said!r})")
        assert tab.evaluate(LISTED) == list(range(25))
    tab.press("j")
    expect_at(tab, turn(0, 1))
    assert tab.evaluate(MESSAGE) is None
