"""Forwards to the merged module, until its importers have moved."""

from turnspan._runs.matching.inferred_runs import Origin as Origin
from turnspan._runs.matching.inferred_runs import RunMatchState as RunMatchState
from turnspan._runs.matching.inferred_runs import Sender as Sender
