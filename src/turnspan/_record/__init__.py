"""Turning a run's records into spans, metrics and journal entries. Start at `recorder.py`."""
