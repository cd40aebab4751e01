"""Which names announce a secret, and how to find them quickly in text."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, lru_cache

from .masking import Span, compiled, word_set
from .work import spend


class Strength(IntEnum):
    """How surely a name means a secret. Under a weaker name, the value must look more like one."""

    NONE = 0  # `max_tokens`, `password_file`
    WEAK = 1  # `key`, `storage_key`: mostly something else
    AMBIGUOUS = 2  # `token`, `auth`: a secret in settings, but often something else in code
    STRONG = 3  # `password`, `api_key`


_STRONG = (
    r"(?:pass(?:word|wd|phrase|code|wort)s?|secret|(?:api|secret|access|private|auth|app|master|license)keys?"
    r"|(?:access|auth|api|refresh|bot|session)token|masterauth"
    r"|[a-z]{2}(?<!by|om|ur|es|ow|gh|nd|ub|ti|et|re)(?:pass|pwd?)|(?:require|store|bind)(?:pass|pw))$"
)
_SHORT_FOR_PASSWORD = word_set("pass pwd pw psw pswd psk")
_AMBIGUOUS = word_set("token jwt authorization auth credential credentials creds cookie cookies secrets")
_WEAK = word_set(
    "key keys tokens pin salt pepper pat bearer sig signature session sessionid jsessionid phpsessid sid"
    " authentication"
)
_SECRET_KEYS = word_set(
    "api secret access private priv signing encryption master account subscription license licence auth app"
    " application admin client ssh hmac shared preshared openai anthropic stripe role jwt aes"
    " crypto functions"
)
_SECRET_TOKENS = word_set(
    "access auth api refresh bearer secret session security bot oauth personal private github gitlab gh slack"
    " npm vault deploy admin service app client hf"
)
_OTHER_KEYS = word_set(
    "public pub publishable foreign sort cache partition idempotency object row hash range group lookup"
    " dedup unique index host site map dict translation issue project s3"
)
_OTHER_TOKENS = word_set(
    "page next continuation cursor sync eos bos pad unk sep cls mask stop first last per max start end prev"
    " pagination cancellation resume input output prompt completion total num"
)
_OTHER_PASSES = word_set(
    "boarding first second day bus season test one single forward backward render by last next"
    " should must will"
)
_QUESTIONS = word_set("is has use need needs require requires show forgot allow enable skip no min max ask")
# Words after the noun. With a qualifier (`password_hash`) it is a secret; with an attribute (`key_id`), not.
_QUALIFIERS = word_set(
    "hash value string str confirmation confirm base header pem data b hex raw plain plaintext text prod"
    " production dev development staging stage test live local old new current previous primary secondary"
    " material backup v default encoded bytes"
)
_ATTRIBUTES = word_set(
    "id ids name names url uri file filename path dir type types kind count length len size policy strength"
    " reset at date time status error env var set ref arn field label prompt hint regex re pattern"
    " format mode"
    " method methods endpoint expiry expires expiration ttl timeout limit usage prefix suffix algorithm alg"
    " version class provider manager store location message msg description help command helper user username"
    " host port domain scope scopes scheme index rate days age fingerprint source region param attr template"
    " range fds variants"
)
_LONGEST_NAME = 80
NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

# Every reply has counts such as `"prompt_tokens": 900`. Reading them as labels is slow, and finds nothing.
_COUNTED = b"prompt completion total input output cached reasoning audio prediction max".split()
_IN_A_COUNT = rb'(?:%b)s(?:": ?(?:\d{1,7}|null)[,}]|_details": ?(?:\{|null))' % b"|".join(
    b"(?<=%b_token)" % kind for kind in _COUNTED
)
# Every label holds one of these stems. `re` is quick only at finding a literal, so each pattern starts at
# the stem's rarest characters and looks back for the rest. Each key below is that literal.
_STEMS = {
    b"k": rb"e(?:y(?!word|board)(?<!ockey)|n(?<=token)(?!%b))|ie(?<=cookie)" % _IN_A_COUNT,
    b"p": rb"(?=[awsiel=: ])(?:laintext|(?<=[/&]p)[=: ]|ass(?!e[dns]|ing|age|ion|port|ive)"
    rb"|w|s[wk]|(?:in|epper|at(?<=_pat))(?![a-z]))",
    b"cre": rb"t(?<=secret)(?!ar)|d(?:s|ential)",
    b"uth": rb"(?<=auth)(?!or(?!iz)|entic(?!ation))",
    b"jwt": rb"",
    b"b": rb"earer|y(?<=identified by)",
    b"=": rb"(?<=sig=)|(?<=signature=)|(?<=session=)|(?<=sessionid=)|(?<=sid=)|(?<=salt=)|(?<=salt =)",
    b"(": rb"(?<=[nto]\()(?:(?<=login\()|(?<=connect\()|(?<=connection\()|(?<=pdo\())",
}


def is_secret_key(key: str) -> bool:
    """Whether a value under this key is a secret. The last words decide: `token_count` is a count."""
    return strength_of(key[-_LONGEST_NAME:]) >= Strength.AMBIGUOUS


def words_of(name: str) -> list[str]:
    """Split a name in snake, kebab or camel case into lower-case words."""
    return [word.lower() for word in compiled("[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall(name)]


@lru_cache(maxsize=4096)
def strength_of(name: str) -> Strength:
    """Judge a name by its last secret noun, and the words on either side of that."""
    words = words_of(name)
    if name.rstrip("0123456789") in ("PWD", "PASS", "Pass", "pass"):  # may be a directory or a test result
        return Strength.WEAK
    if not words or (words[0] in _QUESTIONS and len(words) > 1):
        return Strength.NONE
    for index in reversed(range(len(words))):
        noun, after = words[index], words[index + 1 :]
        strength = _noun_strength(words[index - 1] if index else "", noun)
        if strength is None:
            continue
        if noun == "pass" and index == 0 and after:  # the verb, as in `pass_value`
            return Strength.NONE
        if _QUALIFIERS.issuperset(after):
            return strength
        if noun == "secret" and after == ["id"]:  # Vault's is a credential, and others' are names
            return Strength.WEAK
        if after[-1] in _ATTRIBUTES or after[-1].endswith("ed"):
            return Strength.NONE
        if strength is Strength.STRONG and noun in ("password", "key"):  # API_KEY_SERPER
            return Strength.AMBIGUOUS
        return min(strength, Strength.WEAK) if strength > Strength.WEAK or name.isupper() else Strength.NONE
    return Strength.NONE


def _noun_strength(before: str, noun: str) -> Strength | None:
    """The strength of a noun after another word, or None if the noun never names a secret."""
    if compiled(_STRONG).search(noun):
        return Strength.STRONG
    if noun in _SHORT_FOR_PASSWORD:
        return Strength.NONE if before in _OTHER_PASSES else Strength.STRONG
    if noun in ("key", "keys") and (before in _SECRET_KEYS or before in _OTHER_KEYS):
        return Strength.STRONG if before in _SECRET_KEYS else Strength.NONE
    if noun in ("token", "tokens") and (before in _SECRET_TOKENS or before in _OTHER_TOKENS):
        return Strength.STRONG if before in _SECRET_TOKENS else Strength.NONE
    if noun in _AMBIGUOUS:
        return Strength.NONE if before == "prior" else Strength.AMBIGUOUS
    return Strength.WEAK if noun in _WEAK or noun.endswith(("token", "key")) else None


@cache
def stem_patterns() -> list[tuple[int, re.Pattern[bytes]]]:
    """The pattern of each stem in lower case, with the byte that it starts with."""
    return [(start[0], re.compile(b"%s(?:%s)" % (re.escape(start), rest))) for start, rest in _STEMS.items()]


def stem_positions(raw: bytes) -> list[int]:
    """The positions of characters that may be in a label, or just after one."""
    lower = raw.lower()
    positions: list[int] = []
    spend(10 + len(raw) / 24 + (len(raw) - len(lower.translate(None, b"kpb=(@:\\-"))) * 0.6)
    for first, pattern in stem_patterns():
        if first in lower and (stem := pattern.search(lower)):
            positions += [found.start() for found in pattern.finditer(lower, stem.start())]
    spend(4 * len(positions))
    positions.sort()
    return positions


def names_at(text: str, positions: list[int]) -> Iterator[Span]:
    """The whole name at each position, once."""
    end = 0
    for position in positions:
        if position < end:
            continue
        spend(16, position)
        before = text[max(position - _LONGEST_NAME, 0) : position]
        if text[position] in "=bB" and before[-5:].lower().endswith(("salt ", "fied ")):  # a space away
            position, before = position - 1, before[:-1]
        start = position - len(before) + len(before.rstrip(NAME_CHARACTERS))
        after = text[position : position + _LONGEST_NAME]
        end = position + len(after) - len(after.lstrip(NAME_CHARACTERS))
        if end > start:
            yield start, end
