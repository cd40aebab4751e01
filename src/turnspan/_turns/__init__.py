"""The state machine that decides where turns begin and end, and what each one was.

It takes plain records and times. It starts no span, takes no lock, reads no clock or call stack, and calls
no code of the user's. Only the `on_*` methods of `RunState` change it; code outside this package only reads.

Start at `run_state.py`, which has the run's transitions, then `transitions.py`, which has a turn's.
"""
