"""Telling a failure from a success, in a tool's result or an exception."""
