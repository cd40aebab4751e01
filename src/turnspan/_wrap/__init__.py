"""What a program calls or is wrapped in: decorators, targets, `turn` and `context`."""
