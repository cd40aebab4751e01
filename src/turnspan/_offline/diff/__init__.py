"""Comparing runs with each other. A replay uses the same means to compare a program with its run."""
