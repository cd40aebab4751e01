"""Hooks into the traced program: decorators, targets, and the patches on clients and threads."""
