"""Trying a changed agent on recorded runs, with a live model and recorded tools."""
