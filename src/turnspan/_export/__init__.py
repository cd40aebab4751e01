"""Spans and metrics on their way out: choosing providers, recording, and OTLP delivery."""
