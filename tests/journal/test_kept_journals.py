"""The journals in `kept`, each alone and all in one folder: they open, verify and can be erased from."""

import shutil
from pathlib import Path

import pytest
from journal import independent
from journal.forgery import make_keys, segments
from journal.kept.shop import POLICY, SEATS

from turnspan._model import names
from turnspan._offline.journal.reader import Journal

SOLVED, HELPFUL = names.SCORE_PREFIX + "solved", names.SCORE_PREFIX + "helpful"
KEPT = Path(__file__).with_name("kept")
USERS = {"b012c97": list(SEATS), "6459781": list(SEATS), "format_2": ["ada-1815", "bo-1902"]}


@pytest.fixture(params=[*USERS, "b012c97+6459781+format_2"])
def sources(request, folder):
    folder.mkdir()
    chosen = [KEPT / name for name in request.param.split("+")]
    for source in chosen:
        for path in segments(source):
            shutil.copy(path, folder)
    return chosen


def assert_verifies(command, folder, sources, *more_keys):
    keys = [*(source / "journal.pub" for source in sources), *more_keys]
    heads = [(source / "head.txt").read_text().strip() for source in sources]
    words = [f"--public-key={key}" for key in keys] + [f"--head={head}" for head in heads]
    result = command("verify", *words, "--json").json
    assert result["problems"] == []
    assert independent.verify(folder, *keys, heads=heads) == result["records"]


def assert_holds(folder, users):
    with Journal(folder) as journal:
        runs = list(journal.runs())
    assert all(run.whole and run.finished for run in runs)
    outermost = [run for run in runs if names.RUN_PARENT_ID not in run.span.attributes]
    assert sorted(run.span.attributes[names.USER_ID] for run in outermost) == sorted(users)
    assert len(runs) - len(outermost) == users.count("ada-1815")
    for run in outermost:
        user = run.span.attributes[names.USER_ID]
        assert [turn.span.content[names.OBSERVATION] for turn in run.turns[:2]] == [SEATS[user], POLICY]
        assert (run.span.content[names.ANSWER], run.span.attributes[SOLVED]) == (f"Goodbye, {user}.", True)
    return runs


def users_of(sources):
    return [user for source in sources for user in USERS[source.name]]


def test_it_opens_whole_and_verifies(sources, folder, command):
    runs = assert_holds(folder, users_of(sources))
    late_scores = [run.span.attributes[HELPFUL] for run in runs if HELPFUL in run.span.attributes]
    assert late_scores == [0.5 for source in sources if source.name != "b012c97"]
    assert_verifies(command, folder, sources)


def test_one_user_after_another_can_be_erased(sources, folder, command, tmp_path, monkeypatch):
    private, public = make_keys(tmp_path)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    assert command("verify", "--checkpoint").status == 0  # brings in the key, since theirs are not kept
    users = users_of(sources)
    runs = assert_holds(folder, users)
    for user in ("ada-1815", "bo-1902"):
        assert command("erase", "--user", user).status == 0
        users = [other for other in users if other != user]
        earlier, runs = runs, assert_holds(folder, users)
        gone = {run.id for run in earlier} - {run.id for run in runs}
        stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        for text in (user, SEATS[user], *gone):
            assert text.encode() not in stored and independent.sha256(text).encode() not in stored
        assert_verifies(command, folder, sources, public)
