"""A row of the list stands for a request with its nested runs, or for a conversation."""

from journal.handmade import Story, record
from playwright.sync_api import expect

from turnspan._model import names


def story(number, cost, *, caller=None, conversation=None, user="ann", outcome="final"):
    told = Story(run_id=str(number) * 32, conversation=conversation)
    facts = {names.USER_ID: user} if caller is None else {names.RUN_PARENT_ID: str(caller) * 32}
    told.common |= facts
    told.root.attributes |= facts
    told.turn("Nothing of note.").turn(f"Found by run {number}.")
    return told.end({names.RUN_COST: cost, names.RUN_OUTCOME: outcome})


def teams_and_talks(folder):
    return record(
        folder,
        story(1, 0.5, conversation="ticket"),
        story(2, 0.1, user="bob"),
        story(3, 0.2, caller=2),
        story(4, 0.7, caller=3, outcome="error"),
        story(5, 0.25, conversation="ticket"),
        story(6, 0.05, conversation="ticket", user="eve"),
    )


def shown_runs(page):
    return page.locator(".run:visible").evaluate_all("(runs) => runs.map((run) => +run.id[4])")


def test_a_row_costs_what_its_runs_do_and_the_total_counts_each_once(open_report):
    page = open_report(teams_and_talks)
    page.get_by_role("button", name="Cost").click()
    rows = page.locator("#runs tbody tr")
    expect(rows).to_contain_text(["2 nested runs", "2 runs", "user eve"])
    expect(rows).to_contain_text(["$1.00", "$0.75", "$0.05"])
    expect(rows.first).to_contain_text("1 other run: error")
    expect(page.locator(".totals")).to_contain_text("$1.80")
    assert shown_runs(page) == [2, 3, 4, 1, 5, 6]


def test_a_match_in_any_run_keeps_its_row_and_the_row_leads_to_it(open_report):
    page = open_report(teams_and_talks)
    address = page.url
    for query, row, place in (
        ("text=by+run+4", 2, f"run-{'4' * 32}-turn-2"),
        ("text=by+run+5", 1, f"run-{'5' * 32}-turn-2"),
        ("user=bob&outcome=error", 2, f"run-{'4' * 32}"),
    ):
        page.goto(f"{address}#runs?{query}")
        expect(page.locator("#runs tbody tr:visible code")).to_have_text([str(row) * 8])
        page.get_by_role("link", name="First match").click()
        expect(page.locator(f"#{place}")).to_be_focused()
    page.goto(f"{address}#list-{'4' * 32}?user=bob")
    expect(page.locator(f"#list-{'2' * 32}")).to_be_focused()
    assert shown_runs(page) == [2, 3, 4]
