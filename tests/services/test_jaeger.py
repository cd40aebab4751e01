"""Every Jaeger recipe in the cookbook finds its spans, which came through the Collector."""

import shlex

import pytest
from services.importing import check_import
from services.queries import recipes

RECIPES = recipes("jaeger")
FINDS = {
    "One conversation's turns in order": ["follow-up/1", "follow-up/2", "status/1", "status/2"],
    "One user's or one tenant's turns": ["refund/1", "refund/2", "refund/3"],
    "One user's or one tenant's turns 2": ["admin/1", "admin/2", "refund/1", "refund/2", "refund/3"],
    "Runs with a bad score": ["loop/score"],
    "The first bad turn": ["refund/2"],
    "The first bad turn 2": ["outage/2"],
    "Which actions spiked in a window": ["refund/2/refund"],
    "Calls with missing or excess permissions": ["refund/2"],
    "Calls with missing or excess permissions 2": ["admin/1/lookup"],
    "Before and after a prompt change": ["loop", "refund"],
    "Runs that looped or cost too much": ["loop"],
    "Turns that missed the cache": [],
}
# test_cost_causes.py runs this one, and plants misses for the one above.
NEEDS_A_DURATION = "Runs that mostly waited for tools"


@pytest.fixture
def recording(delivered):
    return delivered.recording


@pytest.fixture
def search(delivered, recording):
    return lambda **tags: delivered.stack.traces(recording.service, **tags)


def test_every_recipe_has_expected_spans():
    assert {*FINDS, NEEDS_A_DURATION} == set(RECIPES)


@pytest.mark.parametrize("title", FINDS)
def test_recipe(recording, search, title):
    tags = dict(word.split("=", 1) for word in shlex.split(RECIPES[title]))

    def matches(span):
        held = {tag["key"]: str(tag["value"]).lower() for tag in span["tags"]}
        return tags.items() <= held.items()

    found = [[span["spanID"] for span in trace if matches(span)] for trace in search(**tags)]
    assert all(found)
    assert recording.labels(span for trace in found for span in trace) == FINDS[title]


def test_a_run_is_one_tree(recording, search):
    [trace] = search(**{"user.id": "u-42"})
    parents = {span["spanID"]: [parent["spanID"] for parent in span["references"]] for span in trace}
    tree = {recording.labels([span])[0]: recording.labels(above) for span, above in parents.items()}
    assert tree == {
        "refund": [],
        **{f"refund/{turn}": ["refund"] for turn in (1, 2, 3)},
        **{f"refund/{turn}/chat": [f"refund/{turn}"] for turn in (1, 2, 3)},
        "refund/1/lookup": ["refund/1"],
        "refund/2/refund": ["refund/2"],
    }


def test_a_run_is_imported_as_it_was_sent(delivered, recording, tmp_path):
    check_import(f"http://{delivered.stack.hosts['jaeger']}:16686", recording, tmp_path)
