"""What a request sent again, for a span that does not say, such as an imported one."""

from itertools import takewhile

from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.evidence import Carried
from turnspan._turns.prompts import SYSTEM_ROLES


def changed_system_messages(chat: SpanData) -> int:
    """Count the system messages with which a span's own messages begin."""
    new = chat.content.get(names.INPUT_MESSAGES, [])
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, new[:-1])))


def guess_carried(chat: SpanData) -> Carried | None:
    """Guess what a request sent again: its earliest messages, but for system messages that have changed."""
    offset = chat.attributes.get(names.INPUT_OFFSET)
    if not (isinstance(offset, int) and (offset > 0 or names.INPUT_TEXT_OFFSET in chat.attributes)):
        return None
    changed = changed_system_messages(chat)
    return Carried(
        messages=[] if names.PREVIOUS_RESPONSE_ID in chat.attributes else [[changed, changed, offset]],
        instructions=names.SYSTEM_INSTRUCTIONS not in chat.content,
        tools=names.TOOL_DEFINITIONS not in chat.content,
    )
