"""Guessing which run a request continues, when no wrapper says so."""
