"""Reads the text of a ReAct loop: the model's replies, and the observations sent back to it."""

from turnspan._read.grammar.endings import (
    admits_failure,
    closing_answer,
    holds_sentinel,
    is_closing_command,
    is_closing_tool,
    words_of,
)
from turnspan._read.grammar.observations import labelled_result, read_cue, read_growth, read_observations
from turnspan._read.grammar.readers.code_calls import always_answers, called_names
from turnspan._read.grammar.reading import ParsedAction, Reading, finish_answer, is_finish, submitted_answer
from turnspan._read.grammar.reply import bare_thought, read_reply
from turnspan._read.grammar.roles import SideRole, side_role
from turnspan._read.grammar.sections import has_labels, split_reasoning, teaches_a_loop, teaches_an_ending
from turnspan._read.grammar.taught import read_named_fence, read_taught, teaches_acting

__all__ = [
    "ParsedAction",
    "Reading",
    "SideRole",
    "admits_failure",
    "always_answers",
    "bare_thought",
    "called_names",
    "closing_answer",
    "finish_answer",
    "has_labels",
    "holds_sentinel",
    "is_closing_command",
    "is_closing_tool",
    "is_finish",
    "labelled_result",
    "read_cue",
    "read_growth",
    "read_named_fence",
    "read_observations",
    "read_reply",
    "read_taught",
    "side_role",
    "split_reasoning",
    "submitted_answer",
    "teaches_a_loop",
    "teaches_acting",
    "teaches_an_ending",
    "words_of",
]
