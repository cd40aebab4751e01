"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.inputs import RunOptions as RunOptions
