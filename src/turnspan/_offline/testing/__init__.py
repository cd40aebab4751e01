"""What is behind `turnspan.testing`."""
