"""Calls that are billed and are no step of a loop, such as embeddings."""

from turnspan._formats.wire_format import WireFormat

FORMATS: list[WireFormat] = []
