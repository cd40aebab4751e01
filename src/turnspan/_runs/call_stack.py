"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.call_stack import CallMark as CallMark
from turnspan._turns.call_stack import call_path as call_path
from turnspan._turns.call_stack import running_functions as running_functions
