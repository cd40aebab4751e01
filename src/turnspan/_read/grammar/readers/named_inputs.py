"""Reads a call whose name and input have a label each: `Action: search`, then `Action Input: x`."""

from turnspan._read.grammar.call_reader import CallReader, LabelledText
from turnspan._read.grammar.readers.text_calls import read_named_call
from turnspan._read.grammar.reading import Reading, from_actions


def _read_labelled(call: LabelledText) -> Reading | None:
    action = None if call.argument is None else read_named_call(call.body, call.argument, call.offered)
    return None if action is None else from_actions([action], call.offered)


READER = CallReader(labelled=_read_labelled)
