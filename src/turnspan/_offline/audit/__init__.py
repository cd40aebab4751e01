"""Applying rules to recorded runs, and ranking the runs for review."""
