import pytest
from support import coding_session, corpora


def test_a_real_session_adds_up_and_its_misses_are_found(tmp_path):
    rows = corpora.load(coding_session.FILE)

    profile = coding_session.play_back(rows, tmp_path / "journal")

    sources, cost = profile["sources"], pytest.approx(coding_session.cost_usd(rows), abs=1e-4)
    assert profile["cost_usd"] == cost
    assert sum(row["cost_usd"] for row in sources) == cost
    assert sum(row["tokens"] for row in sources) == sum(
        row[kind] for row in rows for kind in coding_session.RATES
    )
    assert {miss["turn"]: miss["tokens"] for miss in profile["misses"]} == coding_session.missed_tokens(rows)
    idle = {at + 1 for at in range(1, len(rows)) if rows[at]["second"] - rows[at - 1]["second"] > 300}
    assert {miss["turn"] for miss in profile["misses"] if miss["cause"] == "expired"} == idle
