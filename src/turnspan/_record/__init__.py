"""Writing what the state machine decided as spans and metrics. No run's lock is held in here."""
