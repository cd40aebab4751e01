"""Finds the secret after a label, as in `password = x`. The separator says how to read the value."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from . import looks
from .assignments import assigned_spans
from .commands import ARGUMENT_MARKS, argument_spans
from .labels import Strength, names_at, strength_of, words_of
from .masking import Span, compiled
from .site import Site
from .tables import column_spans
from .values import (
    CHARACTER_DATA,
    ELEMENT_TEXT,
    HEAD,
    LINE,
    SHELL_WORD,
    Value,
    closes_a_string,
    quoted_values,
    read,
    read_quoted,
    read_word,
    with_line_breaks,
)
from .work import spend

_QUOTE = r"""\\{0,15}+["']"""
_TYPE = r"""[&\w.\[\]<>|?', ]{1,60}?"""
_ASSIGNMENT = (
    rf"(?:{_QUOTE}\]?|\[\d*\]|%5[Dd]| \{{ get;[\w; ]*\}}|\]|\*\*|`|\s?\([\w -]{{1,24}}\)(?=:))?[ \t]{{0,40}}+"
    rf"(?:(?::[ ]?(?![^=]*,\s\w+:)[&A-Za-z]{_TYPE} "
    r"|(?<= )(?:As String|string|\[\]byte|(?i:n?varchar\(\d+\)|text)) )"
    r"(?==[ ]))?(?P<separator>={2,3}|!==?|=>|(?:\|\||[:?+])?=|<-|->(?= )"
    r"|:(?!:)(?:\*\*(?= ))?|：|%3[Dd])[ \t]{0,40}+"
)
_NAMES_A_PAIR = (
    r"""(?:name|key|id|variable|header|field|param|type)[\\"']*+\s*+[:=>]?\s*+[\\"']*+(?:[\w.-]*[:/])*$"""
)
_VALUE_KEY = r"(?i:(?:parameter|string|default)?_?value|default|content|val|body|(?:clear|plain)-?text)"
_OTHER_FIELDS = r"""(?:(?!(?i:\b(?:name|key))[\\"']*+\s?[:=])[^<>}]){0,160}?"""
_VALUE_OF_PAIR = (
    rf"{_OTHER_FIELDS}(?<![\w.]){_VALUE_KEY}(?:{_QUOTE})?"
    r"(?:[ \t]*+[:=]>?|(?<=--value)|(?<=--body))[ \t]*+"
)
_VALUE_ELEMENT = r"""(?:</[\w:-]++>|[^<>]{0,120}+(?<!/)>)\s*+(?:<(?i:(?:[\w-]+[:-])?value|string)>)?"""
_VALUE_BEFORE_NAME = rf"""(?i)\bvalue(?:{_QUOTE})?\s?[:=]\s?(?=\\*+["'][^\n{{}}<>]*$)"""
_FALLBACK = (
    rf"(?:{_QUOTE}[)\]])?\s{{0,8}}+(?:\|\||\?\?|\?:|or\b|\{{(?= {_QUOTE})"
    r"|\.(?:unwrap_or(?:_else)?|orElse|getOrElse)\((?:\|_\|)?)\s{0,8}+"
)
_CALLEE = r"([\w.]{0,40}+)\(\s*+[\\\"':@#]*+$"
_SETS = r"(?i)set|put|add|def|env|get|fetch|header|property|config|with|append|type|fill"
# Calls that take a user's name and then a password.
_SIGNS_IN = (
    r"(?i)(?:auth|authentication(?:token)?|credentials?|login|connect|connection|authenticate"
    r"|\bpdo|jwt\.(?:sign|verify|encode|decode))$"
)
_TOLD = (
    r"(?:(?:(?: is \w+ed)? (?:for|of|to|on) [\w@.' -]{1,40}?)?(?: (?:is|was)(?: now| set to)?:?|:)"
    r"| (?:has been )?(?:set |reset |changed )?to)\s+"
)
_ARGUMENTS = r"""(?:[^()"'\n]++|"[^"\n]*+"|'[^'\n]*+'|\([^()\n]*+\))*+"""
_ADDRESS = r"://|::|@[\w-]+\.[a-z]+$|^[\w-]+\.\w"
# Minified code is full of `key:e,` and `token=t.id}`, which the readers take long to pass over.
_SHORT_VARIABLE = r"[:=](?:(?:[A-Za-z_$]{1,2}|this)(?:\??\.[A-Za-z_]++)*+|![01]|null)(?:[,;)}]|&&|\|\|)"
_DIRECTIVE = (
    r"(?i)(?:^\s*(?:ENV|ARG|#define|setx?|setenv)|\b(?:config|configure|secrets?) set|\bset -\w+"
    r"|\b(?:login|machine|user) \S+) +$"
)


def labelled_spans(text: str, positions: list[int], *, only_keys: bool = False) -> Iterator[Span]:
    """Find the secrets that the labels at these positions announce.

    With `only_keys`, a label counts only if it is a whole quoted string, as the keys of JSON are.
    """
    lines = with_line_breaks(text)
    done = 0
    for start, end in names_at(lines, positions):
        if start < done or (only_keys and not text.startswith('"', end)):
            continue
        if compiled(_SHORT_VARIABLE).match(lines, end) and _is_code(lines, start, end):
            continue
        readers = _readers_for(lines[start - 1 : start], lines[end : end + 1])
        if not readers or not _may_announce(lines, start, end):
            continue
        site = Site.at(text, lines, start, end)
        if only_keys and not site.is_whole_string:
            continue
        spend(3 * len(readers))
        for reader in readers if site.strength else _UNLABELLED_READERS:
            if spans := reader(site):
                yield from spans
                if reader is not column_spans:  # the rows may hold labels of their own
                    done = spans[-1][1]
                break


def _may_announce(lines: str, start: int, end: int) -> bool:
    """Whether the name is a label, follows an escape, or may be one that `_UNLABELLED_READERS` know."""
    name = lines[start:end]
    if strength_of(name) or lines[start - 1 : start] == "\\" or name.lower() in ARGUMENT_MARKS:
        return True
    return lines[end : end + 5].lower().startswith(("(", "{", " by ", "' by "))


def _is_code(lines: str, start: int, end: int) -> bool:
    """Whether a short name after this label is surely a variable, and not the start of a password."""
    if lines[start:end] == "key":
        return True
    line = lines[max(start - HEAD, 0) : start].rpartition("\n")[2]
    return line.endswith(tuple("{},(|&")) and ("){" in line or ")=>" in line)


def _assignment(site: Site) -> list[Span]:
    """`label = value` and `label: value`, with or without a type between."""
    found = site.follows(_ASSIGNMENT)
    return assigned_spans(site, found["separator"], found.end()) if found else []


def _element(site: Site) -> list[Span]:
    """`<label>value</label>`"""
    if "<" not in site.lead or not site.precedes(r"<(?:[\w-]+:)?$"):
        return []
    if not (tag := site.follows(r"(?: [^<>]{0,200}+(?<!/))?>")):
        return []
    return _element_text(site, tag.end())


def _element_text(site: Site, start: int) -> list[Span]:
    opening = compiled(r"\s{0,80}+(<!\[CDATA\[)?").match(site.lines, start)
    assert opening is not None
    value = read(CHARACTER_DATA if opening[1] else ELEMENT_TEXT, site.lines, opening.end())
    is_closed = compiled(r"\s{0,80}+(?:</|\]\]>)").match(site.lines, value.head_end) or (
        len(value.head) == HEAD and " " not in value.head[:64]
    )
    return site.literal(value) if is_closed else []


def _pair(site: Site) -> list[Span]:
    """The label is itself the value of `name` or `key`, and the secret is in a `value` beside it."""
    spend(4 + len(site.lead) / 8)
    is_declared = site.lead.endswith(("<", "secret set ")) or (site.is_quoted and site.name.startswith("--"))
    if not is_declared and not compiled(_NAMES_A_PAIR).search(site.lead.lower()):
        return []
    spend(140)
    if found := site.follows(_VALUE_OF_PAIR):
        return assigned_spans(site._replace(lead="", is_quoted=False), ":", found.end())
    if (
        "<" in site.lead
        and (found := site.follows(_VALUE_ELEMENT))
        and (spans := _element_text(site, found.end()))
    ):
        return spans
    if found := site.precedes(_VALUE_BEFORE_NAME):
        return site.literal(read_quoted(site.text, site.start - len(site.lead) + found.end()))
    above = compiled(r"- value: (?=[^\n]*+\n +name: \W*$)").search(
        site.lines, max(site.start - HEAD, 0), site.start
    )
    if above:
        return assigned_spans(site._replace(lead="", is_quoted=False), ":", above.end())
    return []


def _next_argument(site: Site) -> list[Span]:
    """`define("LABEL", "value")`, `("label", "value")` and `["--label", "value"]`"""
    found = site.follows(rf"{_QUOTE}\s?[,:]\s*+(?:default(?:Value|_value)?\s?[=:]\s?)?")
    if not found or not site.is_quoted or "," not in found[0]:
        return []
    value = read_quoted(site.text, found.end())
    if value is None or (value.head.startswith("-") and looks.is_wordy(value.head)):
        return []
    call = site.precedes(_CALLEE)
    is_set = call is not None and compiled(_SETS).search(call[1]) and not looks.mentions_label(value.head)
    if site.strength is Strength.STRONG and (is_set or site.name.startswith("--")):
        return site.literal(value)
    opens = call or site.precedes(r"""[\[{]\s*+[\\"']++$""") or site.name.startswith("--")
    is_likely = looks.is_password_like(value.head) or (
        " " in value.head and looks.is_scheme(value.head.split(" ")[0])
    )
    return site.literal(value) if opens and is_likely else []


def _fallback(site: Site) -> list[Span]:
    """`env.LABEL || "value"`"""
    found = site.follows(_FALLBACK)
    return site.literal(read_quoted(site.text, found.end())) if found else []


def _call(site: Site) -> list[Span]:
    """`setLabel("value")`, and `login("user", "value")`"""
    if not site.follows(r"""\((?!\w{0,40}+\))|\{\\*+["']"""):
        return []
    spend(20)
    arguments = read(_ARGUMENTS, site.text, site.end + 1)
    literals = list(quoted_values(site.text, arguments.start, arguments.head_end))
    if not literals:
        return []
    if compiled(_SIGNS_IN).search(site.name) and (password := _password_among(site, literals)):
        return site._replace(strength=Strength.STRONG).literal(password)
    method = site.name.rpartition(".")[2]
    strength, verb = strength_of(method), "".join(words_of(method)[:1])
    if not strength or verb in ("get", "find", "read", "load", "fetch", "delete"):
        return []
    value = literals[-1]
    is_secret = looks.is_generated(value.head)
    if strength is Strength.STRONG and len(literals) == 1:
        is_likely = looks.is_password_like(value.head) and "\\" not in value.head
        is_secret = is_secret or is_likely or verb in ("set", "with", "password")
    return site._replace(strength=strength).literal(value) if is_secret else []


def _password_among(site: Site, literals: list[Value]) -> Value | None:
    """The password among a call's literals: one after the first that is not an address or a keyword's."""
    after_comma = compiled(r""",\s*\\*["']$""")
    later = [value for value in literals if after_comma.search(site.text, site.end, value.start)]
    spend(20 * len(literals))
    candidates = [value for value in later or literals[:1] if not compiled(_ADDRESS).search(value.head)]
    for fits in (looks.is_generated, looks.is_password_like) if later else (looks.is_generated,):
        if fitting := [value for value in candidates if fits(value.head)]:
            return fitting[-1]
    takes_only_those = compiled(r"(?i)basic_?auth|passwordauth|login$").search(site.name)
    return literals[1] if takes_only_those and len(literals) == 2 and later else None


def _account(site: Site) -> list[Span]:
    """SQL's `SET PASSWORD FOR account = 'value'`"""
    found = site.follows(r"(?i) FOR \S+ ?(?==)")
    return _assignment(site._replace(end=found.end())) if found else []


def _identified_by(site: Site) -> list[Span]:
    """SQL's `IDENTIFIED BY 'value'`"""
    found = site.follows(r"(?i)'? BY (?:PASSWORD )?")
    keyword = found and compiled(r"(?i)identified(?: with \S+)?$").search(site.lead + site.name)
    if not found or not keyword:
        return []
    site = site._replace(name=keyword[0].split()[0], strength=Strength.STRONG)
    if value := read_quoted(site.text, found.end()):
        return site.literal(value) if site.name.isupper() or looks.is_password_like(value.head) else []
    word = read_word(site.lines, found.end())
    return site.literal(word) if site.name.isupper() else []


def _next_word(site: Site) -> list[Span]:
    """`--label value`, `ENV LABEL value` and `the label is value`"""
    told = site.follows(_TOLD)
    found = told or site.follows(r"[ \t]++(?:\\\r?\n\s*+)?")
    if not found or (site.strength is Strength.WEAK and told and not site.name.lower().endswith("pin")):
        return []
    is_directive = (
        not told
        and site.strength > Strength.WEAK
        and site.lead.endswith(" ")
        and bool(site.precedes(_DIRECTIVE))
    )
    takes_value = is_directive or site.name.startswith("-")
    if value := read_quoted(site.text, found.end()):
        is_likely = takes_value or _is_quoted_for_label(site, value, is_told=bool(told))
        return site.literal(value) if is_likely and not closes_a_string(value) else []
    word = read_word(site.lines, found.end(), SHELL_WORD)
    if not takes_value:
        if level := compiled(r"[0-9] ").match(site.lines, word.start):  # the kind of hash, on a router
            word = read_word(site.lines, level.end(), SHELL_WORD)
        word = word._replace(head=word.head.rstrip(".:"))
    if word.head.startswith("-") or "`" in word.head:
        return []
    is_number = word.head.isdigit() and len(word.head) > 3
    is_secret = site.strength is Strength.STRONG and (
        (is_number and bool(told)) or _is_argument(site, word, is_directive=is_directive)
    )
    if takes_value and site.strength > Strength.WEAK and not looks.is_expression(word.head):
        is_secret = is_secret or looks.is_password_like(word.head) or (is_number and len(word.head) > 5)
    is_secret = is_secret or _is_surely_secret(site, word.head)
    return [word.span()] if is_secret and not looks.is_placeholder(word.head) else []


def _is_quoted_for_label(site: Site, value: Value, *, is_told: bool) -> bool:
    """Whether a quoted string after a label is its value, and not a name that a sentence quotes."""
    if site.strength is Strength.AMBIGUOUS and looks.is_scheme(value.head.partition(" ")[0]):
        return True
    is_keyword = site.name.lower() == "password" or (site.opens_line and site.name[0].islower())
    if site.strength is Strength.STRONG and site.text[value.start - 1] != "`" and (is_told or is_keyword):
        return True
    return _is_surely_secret(site, value.head)


def _is_argument(site: Site, word: Value, *, is_directive: bool) -> bool:
    """Whether even a plain word is the label's value, as in `--password swordfish`."""
    is_option = site.name.startswith("-")
    is_setting = site.opens_line and compiled(r"password|[a-z]+(?:pass|pw)|masterauth").fullmatch(site.name)
    if not (is_option or is_directive or is_setting) or looks.is_reference(word.head):
        return False
    ends_line = read(LINE, site.lines, word.start).head == word.head
    if is_option:
        is_usage = word.head.isupper() and word.head.isalpha()
        return len(word.head) > 6 and not is_usage and (ends_line or bool(site.follows(r" \S+ -")))
    return ends_line


def _is_surely_secret(site: Site, word: str) -> bool:
    """Whether a word near a label could be nothing but its secret."""
    if site.strength is Strength.STRONG:
        fits = compiled(r"\d|\w[!@#$%^&*]+\w").search(word) is not None and looks.is_password_like(word)
    elif site.strength is Strength.WEAK:
        is_setting = site.name.startswith("-") or "_" in site.name or site.name.lower() == "pin"
        fits = is_setting and looks.is_weakly_labelled_secret(word, site.name)
    else:
        fits = looks.is_generated(word)
    if not fits or "://" in word or looks.is_expression(word):
        return False
    return not compiled(r"[(\[{]\W|\w=|^[(\[<]").search(word) or looks.is_generated(word)


def _bearer(site: Site) -> list[Span]:
    """`Bearer value`, outside a header too."""
    found = (
        site.follows(r"(?a)(?: {1,4}+|%20)([\w.~+/-]{5,}[\w+/-]=*+)")
        if site.name.lower().endswith("bearer")
        else None
    )
    if not found or looks.is_placeholder(found[1]) or looks.is_wordy(found[1]):
        return []
    return [(found.start(1), read(r"(?a)[\w.~+/-]*[\w+/-]=*+", site.lines, found.start(1)).span()[1])]


_Reader = Callable[[Site], list[Span]]
_QUOTES = "\\\"'"
# Each reader, with the characters that may follow a label in its syntax. The first to find a secret wins.
_READERS: dict[_Reader, str] = {
    _bearer: " %", _element: " >", _assignment: _QUOTES + "[]%*`(=!|:?+<： \t\r\n", _pair: "",
    _next_argument: _QUOTES, _fallback: _QUOTES + "|?{ \t\r\n", _call: "({", _account: " ",
    _identified_by: "' ", argument_spans: _QUOTES + " =:\r\n;|&)", _next_word: ": \t",
    column_spans: '"),;| \t\r\n',
}  # fmt: skip
_UNLABELLED_READERS: tuple[_Reader, ...] = (_call, _identified_by, argument_spans)


@lru_cache(maxsize=4096)
def _readers_for(before: str, after: str) -> list[_Reader]:
    """The readers worth trying on a label that stands between two characters."""
    may_be_named = before in _QUOTES + "<>:=/ \t"
    return [
        reader for reader, signs in _READERS.items() if (may_be_named if reader is _pair else after in signs)
    ]
