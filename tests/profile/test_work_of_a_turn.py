import sys
from pathlib import Path

from support.loops import native_loop
from support.model import Model
from support.wire import Say

import turnspan

PROFILER = str(Path(turnspan.__file__).parent / "_profile")
TURNS = 40


def test_a_late_turn_runs_no_more_of_the_profilers_lines_than_an_early_one(tmp_path):
    replies = [
        Say(None, [(None, "lookup", {"order": str(at)})], usage=(2000 + 50 * at, 10), cached=1900 + 50 * at)
        for at in range(TURNS)
    ]
    lines_by_turn = [0]

    def count(frame, event, _):
        if not frame.f_code.co_filename.startswith(PROFILER):
            return None
        lines_by_turn[-1] += event == "line"
        return count

    def lookup(order):
        lines_by_turn.append(0)
        return f"order {order} has shipped"

    # With a journal, a turn is written on the agent's thread. Given prices need no wait for the list.
    turnspan.instrument(journal=tmp_path, console=False, prices={"gpt-4o": {"input": 2, "output": 8}})
    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        turnspan.agent("support")(native_loop)(Model(*replies, "Done.").client(), {"lookup": lookup})
    finally:
        sys.settrace(tracer)

    assert 0 < lines_by_turn[TURNS - 1] <= lines_by_turn[5]
