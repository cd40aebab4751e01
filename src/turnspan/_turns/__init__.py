"""The state machine that decides where turns begin and end, and what each one was.

It takes plain records and times. It starts no span, takes no lock and calls no code of the user's.
Only the `on_*` methods of `RunState` change it; everything outside this package only reads.
"""
