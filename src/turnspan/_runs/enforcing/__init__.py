"""Asking the guards before a call or an action goes ahead."""
