"""Tracing a request to a model, whichever library sends it."""
