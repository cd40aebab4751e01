"""Redacting, mending and cutting text before it leaves the process."""
