"""A `score` record counts wherever a run's scores are read."""

from journal.handmade import Story, record

from turnspan._deliver.journal import late_scores
from turnspan._deliver.journal.appender import append_segment
from turnspan._model.scores import LateScore
from turnspan._offline.journal.reader import Journal


def give(folder, run_id, name, value, time):
    append_segment(folder, "score", [late_scores.encode(LateScore(run_id, name, value, time))], None)


def last_id(folder):
    with Journal(folder) as journal:
        return journal.find("last")


def test_the_latest_value_wins_in_whatever_order_they_were_stored(folder, command):
    record(folder, Story().turn().end({"react.score.resolved": True, "react.score.own": 2.0}))
    for value, time in [(True, 1), (False, 3), (True, 2)]:
        give(folder, last_id(folder), "resolved", value, time)

    assert "resolved=false, own=2.0" in command("show").out
    with Journal(folder) as journal:
        stored = journal.index.query("SELECT name, value FROM scores")
    assert dict(map(tuple, stored)) == {"resolved": 0, "own": 2}
    assert "resolved 0/1 passed" in command("stats", "--by", "prompt").out
    assert command("verify").status == 0


def test_a_score_alone_makes_no_run(folder, command):
    record(folder, Story().turn().end())
    before = [command(name, "--json").out for name in ("runs", "stats", "audit")]
    give(folder, "f" * 32, "resolved", True, 1)

    assert [command(name, "--json").out for name in ("runs", "stats", "audit")] == before
    assert command("verify").status == 0
