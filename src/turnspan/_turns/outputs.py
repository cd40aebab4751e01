"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.run_state import Ending as Ending
from turnspan._turns.run_state import Placement as Placement
