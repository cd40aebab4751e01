"""Reading traces from a file or a backend, and adding their runs to a journal."""
