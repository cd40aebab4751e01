"""What the state machine guesses from the look of a text, where nothing states the fact."""
