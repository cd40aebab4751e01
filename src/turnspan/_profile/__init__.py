"""Where a run's money went, and why its cache missed. It has no spans, locks or clocks."""
