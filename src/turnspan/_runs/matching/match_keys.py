"""Forwards to the merged module, until its importers have moved."""

from turnspan._runs.matching.growing_prompts import holds as holds
from turnspan._runs.matching.inferred_runs import HistoryPosition as HistoryPosition
from turnspan._runs.matching.inferred_runs import position_of as position_of
