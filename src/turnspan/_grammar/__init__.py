"""Reads the text of a ReAct loop: the model's replies, and the observations sent back to it."""

from turnspan._grammar.observations import read_cue, read_growth, read_observations
from turnspan._grammar.readers.code_calls import always_answers, called_names, string_literals
from turnspan._grammar.reading import ParsedAction, Reading, finish_answer, is_finish, submitted_answer
from turnspan._grammar.reply import bare_thought, read_reply
from turnspan._grammar.sections import has_labels, split_reasoning, teaches_a_loop, teaches_an_ending

__all__ = [
    "ParsedAction",
    "Reading",
    "always_answers",
    "bare_thought",
    "called_names",
    "finish_answer",
    "has_labels",
    "is_finish",
    "read_cue",
    "read_growth",
    "read_observations",
    "read_reply",
    "split_reasoning",
    "string_literals",
    "submitted_answer",
    "teaches_a_loop",
    "teaches_an_ending",
]
