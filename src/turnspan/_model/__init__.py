"""Plain records and names that every other package shares."""
