"""The patches that take a run, its user and its guards along to other threads and processes."""
