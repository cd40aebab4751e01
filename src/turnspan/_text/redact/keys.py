"""Values under keys that name a secret, in JSON, YAML, headers and code."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from .masking import Span, compiled

_STRONG = "password|passwd|passphrase|secret|apikey|privatekey"
_WORDS = f"{_STRONG}|passwords|passcode|pass|pwd|secrets|token|jwt|authorization|auth|credentials?|cookies?"
_VARIANTS = "hash|value|string|confirmation|base|header|pem"
_SECRET_NAME = (
    rf"(?:{_STRONG}|(?:access|auth|api)token|(?:secret|access)key|(?:^|_)(?:{_WORDS})|(?:api|secret|access"
    r"|private|signing|encryption|master|account|subscription|license|auth|app|admin|client|ssh|hmac|shared"
    rf"|openai|anthropic|stripe|role)_keys?)(?:_(?:{_VARIANTS}))?$|(?:^|_)(?:password|api_key|secret_key)_"
)
_HARMLESS_NAME = (
    r"^(?:is|has|use|needs?|requires?|show|forgot)_|(?:boarding|first|second|day|bus|season|test)_pass$"
    r"|(?:^|_)(?:page|next|continuation|cursor|sync|eos|bos|pad|unk|stop|first|last|per|max)_token$|prior_auth"
    r"|_(?:id|name|url|file|path|type|count|length|policy|strength|reset|at|date|status|error|env|set|\w+ed)$"
)
_KEY_AND_SEPARATOR = (
    r"""(?a)(?P<key>[\w.-]{1,80}+)(?P<quote>\\{0,15}+["'])?(?:\]|\*\*|`)?[ \t]{0,40}+"""
    r"(?P<separator>: ?(?:str|SecretStr) = |:=|=>|=(?!=)|:(?!:)(?:\*\*)?|>(?=[^<\n]{1,512}+</))[ \t]*+"
)
# The key `value` goes by the name before it, as in Kubernetes.
_NAME_OF_VALUE = r"""(?:name|Name|key|Key)[\\"']*+: ?[\\"']*+([\w.-]++)(?:[\s,"']|\\++[n"])++$"""
_OPENING_QUOTE = r"""(?:SecretStr\(|[bru]|\s{1,80}+(?="))?(\\{0,15}+)("{3}|'{3}|["'`])"""
_BARE = r"""(?:[^\s"'`\\&;,<]++|["'`](?=\w)|[&;,](?![\s"'\\]|$|[\w.-]{1,40}+=)|\\++(?![nrt"'])|<(?!/))*+"""
_REST_OF_LINE = r"""(?:[^\r\n"'\\]++|(?<==)\\*+"[^"\s,]++"|'(?=\w)|\\++(?![nr"']))*+"""
_CONTAINER = r"""[\[{(](?:[^\[\]{}()"'\\]++|\\.|"(?:[^"\\]++|\\.)*+"?|'[^'\n]*+'?|""" * 8 + r")*+[\]})]?" * 8
_NOT_A_VALUE = (
    r"(?:(?i:none|null|nil|true|false|undefined|required|optional|str|string|int|bool|await)|\.{3}|\*+)$"
    r"|\$[{(]|\$[A-Z_]+$|\{|<[\w -]*>?$|(?:self|os|settings|config|args|process)\.\w"
    r"|(?:[a-z_.]+|Optional)[(\[](?:[A-Za-z_.]*$)"
)
_YAML_BLOCK = r"[|>][+-]?(\r?\n|\\++n)( ++)((?:(?!\1).)*+(?:\1\2(?:(?!\1).)*+)*+)"
_AUTH_SCHEME = r"(?i)(?:bearer|basic|digest|token|negotiate|ntlm|apikey|api-key|oauth|bot|aws4-\S+)$"
SCHEMA = r"""\{\s*+\\*+["'](?:type|description|title|anyOf|\$ref)\\*+["']"""
_LONGEST_WORD = 256
RUN_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
# Separators and `_` all become `:`, and whatever may close a key becomes `"`.
FOLD = bytes(range(256)).lower().translate(bytes.maketrans(b"=>_'\\]*`\t", b':::""""" '))


def is_secret_key(key: str) -> bool:
    """Whether a value under this key is a secret. The last words decide: `token_count` is a count."""
    return _is_secret_name(key[-80:])


@lru_cache(maxsize=4096)
def _is_secret_name(key: str) -> bool:
    name = "_".join(compiled("[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall(key)).lower()
    # A directory, and the verdict of a test.
    harmless = key in ("PWD", "PASS", "Pass", "pass") or compiled(_HARMLESS_NAME).search(name)
    return not harmless and compiled(_SECRET_NAME).search(name) is not None


@cache
def backwards_key() -> re.Pattern[bytes]:
    """The pattern of a secret key in reversed text, where it starts with a literal that `re` finds fast."""
    words = f"{_WORDS}|key|keys|credential|cookie|str|{_VARIANTS}".replace("?", "").split("|")
    tails = {word[-1]: [other[-2::-1] for other in words if other[-1] == word[-1]] for word in words}
    branches = "|".join(f"{last}(?:{'|'.join(rest)})" for last, rest in tails.items())
    return re.compile(f':[" 0-9]*+(?:{branches})'.encode())


def is_word(text: str, longest: int = 19) -> bool:
    """Whether this could be a word of prose."""
    text = text.strip(".,!?:;()*").replace("-", "").replace("'", "")
    if not text.isascii() or not text:
        return not compiled(r"[0-9A-Za-z]{6}").match(text)
    return text.isalpha() and len(text) <= longest and (text[1:].islower() or len(text) == 1)


def values_under_keys(text: str, backwards: bytes) -> Iterator[Span]:
    """Find the positions of values that follow a secret key."""
    done = 0
    for end in reversed([len(text) - hit.end() for hit in backwards_key().finditer(backwards)]):
        if end < done:
            continue
        before = text[max(end - 48, done) : end]
        start = end - len(before) + len(before.rstrip(RUN_CHARACTERS))
        if start and text[start - 1] == "\\":
            start += {"n": 1, "r": 1, "t": 1, "u": 5}.get(text[start], 0)
        if found := compiled(_KEY_AND_SEPARATOR).match(text, start):
            done = found.end("key")
            if names_a_secret(text, found["key"], start) and (span := _value_span(text, found)):
                done = span[1]
                yield span


def names_a_secret(text: str, key: str, start: int) -> bool:
    if key.lower() not in ("key", "value"):
        return is_secret_key(key)
    if text[start - 1 : start] in ("?", "&"):
        return bool(compiled(r"key=[\w-]{12}").match(text, start))
    before = text[max(start - 120, 0) : start]
    if key.lower() == "key":  # as in "API key: x"
        return before.endswith(" ") and is_secret_key(before[:-1].rpartition(" ")[2][-16:] + "_key")
    name = compiled(_NAME_OF_VALUE).search(before)
    return name is not None and is_secret_key(name[1])


def _value_span(text: str, found: re.Match[str]) -> Span | None:
    start, separator = found.end(), found["separator"]
    if separator == ">":
        opens = text[found.start() - 1 : found.start()] == "<"
        return (start, text.index("<", start)) if opens else None
    if quote := compiled(_OPENING_QUOTE).match(text, start):
        return _quoted_span(text, quote, bool(found["quote"]))
    if compiled(r"""[\[{(][\[{(\s]{0,80}+\\*+["']""").match(text, start):
        return None if compiled(SCHEMA).match(text, start) else (start, _end_of(_CONTAINER, text, start))
    if separator == ":" and (block := compiled(_YAML_BLOCK).match(text, start)):
        return block.span(3)
    ahead = text[start : start + _LONGEST_WORD]
    word = ahead[: _end_of(_BARE, ahead, 0)]
    if len(word) == _LONGEST_WORD:
        return start, _end_of(_BARE, text, start)
    word = compiled(r"(?<!\[REDACTED)[)\]}]{1,8}$").sub("", word)
    if not word or compiled(_NOT_A_VALUE).match(word):
        return None
    if found["quote"] or "=" in separator:
        return start, start + len(word)
    return _span_after_colon(text, found, word)


def _span_after_colon(text: str, found: re.Match[str], word: str) -> Span | None:
    """Find the value in `key: value`, which is YAML or a header, but also a way to write a sentence."""
    key, start = found["key"], found.end()
    end = start + len(word)
    lead = text[max(found.start() - 40, 0) : found.start()]
    opens_line = compiled(r"(?:^|\n|\\n)[ \t*-]*+$").search(lead) is not None
    alone = compiled(r"""[ \t]*+(?:$|[\r\n#"'}]|\\[nr"])""").match(text, end) is not None
    if compiled(_AUTH_SCHEME).match(word) and not alone and "auth" in key.lower():
        return start, _line_end(text, start)
    if "cookie" in key.lower():
        return (start, _line_end(text, start)) if "=" in word else None
    is_password = "pass" in key.lower()
    if opens_line and is_password and not key.istitle():
        return start, max(end, _line_end(text, start))
    if not is_word(word):
        is_count = word.rstrip(".").isdigit() and len(word) < 6 and not is_password and is_word(key)
        return None if is_count else (start, end)
    if not is_word(key) or "-" in key or (alone and word[-1].isalpha() and (opens_line or is_password)):
        return start, end
    return None


def _end_of(pattern: str, text: str, start: int) -> int:
    found = compiled(pattern, re.DOTALL).match(text, start)
    return found.end() if found else start


def _line_end(text: str, start: int) -> int:
    return start + len(text[start : _end_of(_REST_OF_LINE, text, start)].rstrip())


def _quoted_span(text: str, quote: re.Match[str], key_is_quoted: bool) -> Span | None:
    start, (escapes, mark) = quote.end(), quote.groups()
    if not key_is_quoted and compiled(r"""[,:]\s*+\\*+["']|[)\]}]++(?:[\s,]|$)|\s|$""").match(text, start):
        return None  # the quote closes a string that ends in the key, as in input("Password: ")
    # Each level of escaping doubles the backslashes in the value and adds one before its quotes.
    backslash = r"\\" * (len(escapes) + 1)
    stop = r"\\" * len(escapes) + mark + ("" if len(mark) == 3 else r"|\n")
    end = _end_of(rf"(?:[^\\\n{mark[0]}]++|{backslash}(?:{backslash}|\\*+.)|(?!{stop}).)*+", text, start)
    return (start, end) if end > start else None
