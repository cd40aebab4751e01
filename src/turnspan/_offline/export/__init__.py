"""Sending stored spans to a backend."""
