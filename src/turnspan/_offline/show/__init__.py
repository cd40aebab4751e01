"""A run or a conversation as `turnspan show` prints it."""
