"""The runs and calls that are under way, and whose they are."""
