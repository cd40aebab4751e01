"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.turn import Totals as Totals
