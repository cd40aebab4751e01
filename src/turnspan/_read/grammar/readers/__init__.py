"""The syntaxes in which a reply may call a tool, one module each."""

from turnspan._read.grammar.call_reader import CallReader
from turnspan._read.grammar.readers import (
    bare_calls,
    code_calls,
    json_calls,
    named_inputs,
    text_calls,
    xml_calls,
    yaml_calls,
)

# The first to read a text decides, so a stricter syntax goes before a looser one.
READERS: list[CallReader] = [
    xml_calls.READER,
    named_inputs.READER,
    yaml_calls.READER,
    json_calls.READER,
    bare_calls.READER,
    code_calls.READER,
    text_calls.READER,
]
