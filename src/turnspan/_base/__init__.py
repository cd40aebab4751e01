"""What every package may use: errors, locks, threads and patching."""
