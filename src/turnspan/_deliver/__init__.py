"""Taking finished spans and metrics to a backend, the journal and the terminal."""
