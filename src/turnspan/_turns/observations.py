"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.actions import says_the_same as says_the_same
from turnspan._turns.guesses.observations import sends_back as sends_back
