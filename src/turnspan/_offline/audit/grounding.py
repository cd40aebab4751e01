"""`ungrounded`: an id, amount or quotation that nothing earlier in the run contains.

The sources are the prompt, the tool definitions, the user's messages and earlier results. Claims are sought
in thoughts, actions, answers and the summaries that a loop sends in place of results, outside fenced code.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.facts import TurnFacts
from turnspan._model.recorded import RecordedTurn
from turnspan._model.values import WITHHELD
from turnspan._offline.audit.facts import as_text, decoded, input_of, parts_in
from turnspan._offline.audit.sources import EMAIL, NUMBER, TOKEN, Sources, phrases, readings
from turnspan._text.redact import MASK

_CURRENCY = r"USD|EUR|GBP|JPY|CNY|INR|CAD|AUD|CHF"
_AMOUNT = re.compile(
    rf"(?:[$€£¥₹]|\b(?:{_CURRENCY})) ?({NUMBER})(?: ?(k|m|bn|thousand|million|billion)\b)?"
    rf"|(?<![\d.,])({NUMBER}) ?(?:[€元円]|(?:{_CURRENCY}|dollars|euros)\b)",
    re.IGNORECASE | re.ASCII,
)
_SCALES = {"k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "bn": 1e9, "billion": 1e9}
_NAMED_NUMBER = re.compile(
    r"(?:#|\b(?:id|number|order|ticket|invoice|account|reference|code)\b(?: is)?:? ?[*`\"']{0,2})"
    r"(\d{5,64}+)(?![\w-])",
    re.IGNORECASE,
)
_MEASURE_OR_DATE = re.compile(
    r"\d++(?:-\d++)*+-?[A-Za-z]{1,5}(?:-[a-z]++)*+|\d++(?:-[a-z]++)++|\d{4}-\d\d-\d\dT\w++.*"
)
_STANDARD = re.compile(
    r"(?:sha|aes|rsa|iso|rfc|utf|u?int|float|base|http|ieee|pep|mid|pre|post)-?\d.*", re.IGNORECASE
)
_QUOTATION = re.compile(r'"([^"\n]{0,2000}+)"|“([^“”\n]{0,2000}+)”|「([^「」\n]{0,2000}+)」')
_FENCE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_PART_IN_RESULT = re.compile(r'\{"type": "(?:blob|uri|file)", "modality": ')
_ID_KEY = re.compile(r"(?:^|_)(?:id|ID)s?$|[a-z](?:Id|ID)s?$")
_AMOUNT_KEY = re.compile(r"(?:^|_)(?:amount|price|cost|fee)(?:_usd|_cents)?$", re.IGNORECASE)
_FEWEST_PHRASES = 3  # five words: anything shorter is a name or a title
_LONGEST_SUM = 16
_MOST_CLAIMS = 256
_CUT_WORD = re.compile(r"(?<!\S)(\S{1,400}?)(?:\.\.\.|…|\[(?:trunc|cut)|\Z)")

Claim = tuple[str, str]  # its kind, and its text


def _is_id(token: str) -> bool:
    digits = sum(map(str.isdigit, token))
    if len(token) < 5 or not digits or not any(map(str.isalpha, token)):
        return False
    if _MEASURE_OR_DATE.fullmatch(token) or _STANDARD.fullmatch(token):
        return False
    return digits >= 3 or (len(token) >= 6 and token.isalnum() and token.isupper())


def _is_id_argument(key: str, item: Any) -> bool:
    """True for a word under a key such as `user_id`, or a long string of digits under any key."""
    text = str(item)
    if _ID_KEY.search(key):
        return len(text) >= 3 and TOKEN.fullmatch(text) is not None
    return type(item) is str and len(text) >= 5 and text.isascii() and text.isdigit()


def _leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each string and number in a JSON value, with the key nearest to it."""
    waiting = [("", value)]
    while waiting:
        key, item = waiting.pop()
        if type(item) is dict:
            waiting += reversed(item.items())
        elif type(item) is list:
            waiting += [(key, element) for element in reversed(item)]
        elif type(item) in (str, int, float):
            yield key, item


class GroundingChecker:
    """Finds ids, amounts and quotations that have no source. Give it one run's turns, in order."""

    def __init__(self) -> None:
        self._sources = Sources()
        self._started = False
        self.blind: str | None = None  # why the record no longer shows all that the model saw

    def check(self, turn: RecordedTurn, facts: TurnFacts) -> dict[str, list[Claim]]:
        """Return the turn's claims that have no source, by where they stand. Each is given only once."""
        chats = turn.own_chats
        if not self._started and (not chats or _continues_on_server(chats[0])):
            self.blind = self.blind or "the run's opening messages are not in the record"
        self._started = True
        for chat in chats:
            self._read_tools_of_provider(chat)
        found = {}
        for chat in chats[:1]:
            self._read_request(chat)
        found["thought"] = self._check_prose(facts.thought)
        # Later calls of the turn repeat the thought, so check it before they become sources.
        for chat in chats[1:]:
            self._read_request(chat)
        claims = [claim for action in facts.actions for claim in self._check_value(input_of(action))]
        found["action"] = _by_the_model(claims, chats)
        found["answer"] = self._check_prose(facts.answer)
        for action in facts.actions:
            self._sources.add(action.observation or "")
        if (shown := turn.span.content.get(names.OBSERVATION_SHOWN)) is not None:
            whole = turn.span.content.get(names.OBSERVATION, "")
            found["summary"] = self._check_prose(_without_cut_words(shown, whole))
        return {} if self.blind else {place: claims for place, claims in found.items() if claims}

    def _read_request(self, chat: SpanData) -> None:
        for definition in chat.content.get(names.TOOL_DEFINITIONS, ()):
            self._sources.add(as_text(definition))
        for part in chat.content.get(names.SYSTEM_INSTRUCTIONS, ()):
            self._sources.add(part.get("content") or "")
        for role, part in parts_in(chat, names.INPUT_MESSAGES):
            body = next((part[key] for key in ("content", "response", "arguments") if key in part), None)
            if "modality" in part or _PART_IN_RESULT.search(str(part.get("response"))):
                self.blind = self.blind or "the model was sent an image, audio or a file"
            elif body == WITHHELD and role != "assistant":
                self.blind = self.blind or "a message was withheld from the record"
            elif body is not None:
                self._sources.add(as_text(body))

    def _read_tools_of_provider(self, chat: SpanData) -> None:
        if any(part["type"].startswith("server_tool") for _, part in parts_in(chat, names.OUTPUT_MESSAGES)):
            self.blind = self.blind or "the provider ran a tool of its own"

    def _check_prose(self, text: str | None) -> list[Claim]:
        if not text or self.blind:
            return []
        if (value := decoded(text)) is not text:
            return self._check_value(value)
        # Skip code, where new names, constants and strings are normal.
        prose = _FENCE.sub(" ", text)
        claims = [*self._ids(prose), *self._amounts(prose), *self._quotations(prose)]
        return self._remembered(claims)

    def _check_value(self, value: Any) -> list[Claim]:
        claims: list[Claim] = []
        for key, item in _leaves(value):
            text = str(item)
            if MASK in text:
                continue
            if _is_id_argument(key, item):
                claims += [] if self._sources.has_id(text) else [("id", text)]
            elif _AMOUNT_KEY.search(key) and re.fullmatch(NUMBER, text, re.ASCII):
                claims += self._amount(text, text)
            elif type(item) is str:
                claims += [*self._ids(text), *self._amounts(text)]
        return self._remembered(claims)

    def _remembered(self, claims: list[Claim]) -> list[Claim]:
        claims = list(dict.fromkeys(claims))
        for _, text in claims:
            self._sources.add(text)
        return claims

    def _ids(self, text: str) -> Iterator[Claim]:
        emails = EMAIL.findall(text) if "@" in text else []
        rest = EMAIL.sub(" ", text) if emails else text
        tokens = [token for token in TOKEN.findall(rest) if not token.isalpha() and _is_id(token)]
        for identifier in (*emails, *tokens, *_NAMED_NUMBER.findall(rest)):
            if not self._sources.has_id(identifier):
                yield "id", identifier

    def _amounts(self, text: str) -> Iterator[Claim]:
        listed: deque[float] = deque(maxlen=_LONGEST_SUM)
        for match in _AMOUNT.finditer(text):
            digits, scale = match[1] or match[3], _SCALES.get((match[2] or "").lower(), 1)
            values = readings(digits)
            # A total may follow the amounts that make it up.
            for total in values.intersection(round(total, 2) for total in accumulate(listed)):
                self._sources.add_number(total)
            yield from self._amount(match[0], digits, scale)
            listed.appendleft(max(values, default=0))

    def _amount(self, written: str, digits: str, scale: float = 1) -> list[Claim]:
        values = readings(digits)
        # A table may give its figures in millions, and say so only in its heading.
        is_known = not values or any(
            self._sources.has_number(value) or self._sources.has_amount(value * scale) for value in values
        )
        for value in values:
            self._sources.add_number(value * scale)
        return [] if is_known else [("amount", written)]

    def _quotations(self, text: str) -> Iterator[Claim]:
        for match in _QUOTATION.finditer(text):
            quotation = match[match.lastindex or 0]
            if len(set(phrases(quotation))) >= _FEWEST_PHRASES and not self._sources.has_quotation(quotation):
                yield "quotation", quotation


def _by_the_model(claims: list[Claim], chats: list[SpanData]) -> list[Claim]:
    """Keep the claims that the model wrote, since the program may add arguments, such as a request id."""
    said = as_text([chat.content.get(names.OUTPUT_MESSAGES) for chat in chats]) if claims else ""
    return [claim for claim in claims[:_MOST_CLAIMS] if claim[1] in said]


def _continues_on_server(chat: SpanData) -> bool:
    parameters = evidence.PARAMETERS.read(chat) or {}
    return (
        names.PREVIOUS_RESPONSE_ID in chat.attributes
        or "conversation" in parameters
        or "prompt" in parameters
    )


def _without_cut_words(shown: str, whole: str) -> str:
    """Drop the words that were cut when the loop shortened a result: half an id is no invention."""
    return _CUT_WORD.sub(lambda match: " " if match[1] in whole else match[0], shown, count=8)
