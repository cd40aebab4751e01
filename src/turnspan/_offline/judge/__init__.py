"""A second model's verdict on each turn."""
