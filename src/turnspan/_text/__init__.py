"""Redacting text, fixing its encoding and cutting it to size before it leaves the process."""
