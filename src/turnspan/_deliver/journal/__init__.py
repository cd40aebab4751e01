"""The journal's format, and its writer. `_offline/journal` reads it."""
