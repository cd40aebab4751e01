"""Where the money and the time of recorded runs went."""
