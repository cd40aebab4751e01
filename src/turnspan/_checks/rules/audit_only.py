"""The rules that need a recorded run, or many. `_offline/audit` has their checks."""

from turnspan._checks.rule import Rule, Threshold

UNGROUNDED = Rule(
    "ungrounded",
    needs=("messages", "observation", "thought", "action", "answer"),
    needs_whole_run=True,
    alike_by=("reason",),
)
FALSE_SUCCESS = Rule("false_success", weight=3, needs=("thought", "answer"), needs_whole_run=True)
REPEATED_ACROSS_RUNS = Rule("repeated_across_runs", threshold=Threshold(5), weight=1)  # a number of runs
BLOCKED = Rule("blocked", weight=3, alike_by=("tool",))
RUN_FAILED = Rule("run_failed", weight=3)
JUDGE = Rule("judge", weight=3)
