"""Forwards to the merged module, until its importers have moved."""

from turnspan._turns.guesses.side_calls import looks_like_agent_request as looks_like_agent_request
from turnspan._turns.history import has_history as has_history
from turnspan._turns.history import prompt_text as prompt_text
from turnspan._turns.history import task_of as task_of
