"""How a retest went, in words and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from turnspan._offline.printing.tables import SHORT_ID
from turnspan._offline.retest.tries import Try
from turnspan._text.terminal import counted, dollars, harmless, one_line


def as_json(tried: Try) -> dict[str, Any]:
    return {
        "run_id": tried.old.id,
        "verdict": tried.verdict,
        "turn": tried.turn,
        "recorded": tried.recorded,
        "now": tried.now,
        "cost_usd": tried.new and tried.new.cost,
        "recorded_cost_usd": tried.old.cost,
    }


def lines(tries: Sequence[Try]) -> Iterator[str]:
    """Yield the runs in other words and the refusals, and last the count and the runs that differ."""
    by_run: dict[str, list[Try]] = {}
    refused: dict[str | None, dict[str, None]] = {}
    for tried in tries:
        if tried.verdict == "refused":
            refused.setdefault(tried.now, {})[tried.old.id[:SHORT_ID]] = None
        else:
            by_run.setdefault(tried.old.id, []).append(tried)
    for own in by_run.values():
        reworded = next((each for each in own if each.is_reworded), None)
        if all(each.verdict == "same" for each in own) and (reworded or len(own) > 1):
            rate = f" in {len(own)} of {len(own)} tries" if len(own) > 1 else ""
            words = ", and answers in other words" if reworded else ""
            yield f"Run {own[0].old.id[:SHORT_ID]} acts the same{rate}{words}"
            if reworded and reworded.new:
                yield from _change(reworded, reworded.old.answer, reworded.new.answer)
            yield ""
    for reason, run_ids in refused.items():
        yield f"Refused {', '.join(run_ids)}: {harmless(' '.join(str(reason).split()))}.\n"
    differing = [own for own in by_run.values() if any(each.verdict == "differs" for each in own)]
    unjudged = len({tried.old.id for tried in tries}) - len(by_run)
    more = f" {counted(unjudged, 'other run')} could not be judged." if unjudged else ""
    yield f"{len(differing)} of {len(by_run)} act differently.{more}" if by_run else "No run could be judged."
    for own in differing:
        found = [each for each in own if each.verdict == "differs"]
        rate = f" in {len(found)} of {len(own)} tries" if len(own) > 1 else ""
        yield f"\nRun {own[0].old.id[:SHORT_ID]} differs{rate}"
        for tried in {(each.turn, each.now): each for each in found}.values():
            yield "  outside its turns" if tried.turn is None else f"  at turn {tried.turn}"
            yield from _change(tried, tried.recorded, tried.now)


def _change(tried: Try, before: str | None, after: str | None) -> Iterator[str]:
    yield f"    recorded: {one_line(before or 'nothing more', 400)}"
    yield f"    now:      {one_line(after or 'nothing more', 400)}"
    if (new := tried.new) is not None:
        old = tried.old
        cost = "" if None in (old.cost, new.cost) else f", cost {dollars(old.cost)} -> {dollars(new.cost)}"
        diff = f"turnspan diff {old.id[:SHORT_ID]} {new.id[:SHORT_ID]}"
        yield f"    turns {old.turns} -> {new.turns}{cost}; see `{diff}`"
