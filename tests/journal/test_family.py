"""Reading a run with those nested in it."""

from pathlib import Path

import pytest
from journal.handmade import Story, record
from review import families

from turnspan._model import names
from turnspan._offline.journal.family import Family
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.spending import Amount

JOURNAL = Path("journal")


def family_of(run_id=None):
    with Journal(JOURNAL) as journal:
        return Family(journal, journal.outermost(run_id or next(journal.summaries()).id))


def costs(family, *roles):
    nodes = (node for _, node in family.root.walk() if node.span.role in roles)
    return {node.span.name.split()[-1]: node.total.cost for node in nodes}


def nested(story, caller):
    story.root.attributes[names.RUN_PARENT_ID] = story.common[names.RUN_PARENT_ID] = caller.id
    return story


def test_cost_is_summed_upwards_through_calls_and_runs():
    families.planner(JOURNAL)
    family = family_of()
    assert {name: cost.value for name, cost in costs(family, "run", "tool").items()} == pytest.approx(
        {"planner": 0.995, "find_flights": 0.61, "flights": 0.61, "check_fare": 0.12, "checker": 0.12}
        | {"find_hotels": 0.26, "hotels": 0.26}
    )
    assert family.root.total.tokens == Amount(995_000)
    assert [turn.total.cost.value for turn in family.root.children] == pytest.approx([0.9325, 0.0625])


def test_an_unknown_cost_is_never_zero_and_marks_every_sum_above_it():
    families.planner(JOURNAL, checker_model="house-model")
    found = costs(family_of(), "run")
    assert found["checker"] == Amount(None, is_partial=True)
    assert (found["planner"].value, found["planner"].is_partial) == (pytest.approx(0.875), True)
    assert not found["hotels"].is_partial


def test_a_run_under_another_librarys_span_goes_to_the_call_that_was_running():
    caller = Story("caller").turn(seconds=1).turn(tool="delegate", seconds=1).end()
    called = nested(Story("called", start=caller.now - 500_000_000), caller).turn().end()
    record(JOURNAL, caller, called)
    assert family_of(called.id).runs[called.id].parent.span.name == "execute_tool delegate"


def test_runs_that_name_each_other_as_caller_count_once():
    first, second = Story("first"), Story("second")
    pairs = ((first, second), (second, first))
    record(JOURNAL, *(nested(story, caller).turn().end({names.RUN_COST: 1.0}) for story, caller in pairs))
    assert family_of(first.id).root.run_id == family_of(second.id).root.run_id
    assert family_of(first.id).root.total.cost == Amount(2.0)


def test_a_nested_run_that_never_ended_leaves_the_sum_open():
    caller = Story("caller").turn().end({names.RUN_COST: 1.0})
    record(JOURNAL, caller, nested(Story("called"), caller).turn(attributes={names.TURN_COST: 0.5}))
    assert family_of().root.total.cost == Amount(1.5, is_partial=True)
