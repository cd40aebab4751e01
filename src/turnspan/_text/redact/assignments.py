"""The value after `=` or `:`. A bare word is data in a settings file, but a variable in a program."""

from itertools import pairwise

from . import looks
from .labels import Strength, strength_of, words_of
from .masking import Span, compiled
from .site import Site
from .values import (
    CONNECTION_FIELD,
    CONTAINER,
    HEAD,
    LINE,
    MAX_STRINGS,
    QUERY_FIELD,
    SHELL_WORD,
    Value,
    closes_a_string,
    end_of,
    quoted_values,
    read,
    read_quoted,
    read_word,
)
from .work import spend

_SCHEMA = r"""\{\s*+\\*+["'](?:type|description|title|anyOf|\$ref)\\*+["']"""
_OPENS_DATA = r"""[\[{(][\[{(\s]{0,80}+\\*+["']"""
# Code that only wraps a literal, such as `SecretStr("...")`.
_WRAPPER = (
    r"(?:(?:new )?(?:[\w.]*Secret(?:Str|Bytes|String)?(?:::new)?|String(?:::from)?|Some|\[\]byte|Buffer\.from"
    r"|(?i:password|md5|crypt)|aws\.String)\(|\w*Field\(default="
    r"|\(?ConvertTo-SecureString (?:-String )?|[&!]!?\w+ )"
    r"""|\s{1,80}+(?=\\*+["'`](?!["'`]))|\(\s++|\\*+"\w+ \\*+" ?[+.] ?|\{(?=["'])"""
)
_BLOCK = r"([|>][+\d-]{0,2})?[ \t]*+\r*+\n(?=([ \t]*+)(- )?\S)"
_ENDS_LINE = r"""[ \t]*+(?:$|[\r\n#]|\\*+["'`](?:[\s,\]})\\]|$))"""
_OF_A_TEXT_TOKEN = r"""(?:prob|score|offset|bytes|position|lemma|["'](?:pos|tag|start|line))\w*+\\*+["']"""
# Matches code that defines a variable, whose name is written § here: an assignment, parameter or loop.
_BINDS = r"(?<![\w.=-])§(?: ?=|: |, )|(?:[(,] ?|\b(?:for|as|import) |\n +)§(?![\w-])"
_CODE_REACH = 2048
_ENDS_STATEMENT = r"[,;]|[)\]}]| \}"
_COMMAND_AFTER = (
    r"\s(?:\S*[-=/&|\\.$]|(?:psql|pg_\w+|mysql\w*|npm|npx|yarn|node|python3?|make|docker|bash|sh|go|cargo|java"
    r"|rails|bundle|terraform|gh|aws|curl|sudo|pytest|uv|restic|sshpass)\b)"
)


def assigned_spans(site: Site, separator: str, start: int) -> list[Span]:
    """Find the secrets in what is assigned to a label, which begins at `start`."""
    if separator in ("==", "===", "!=", "!=="):
        value = read_quoted(site.text, start)
        is_likely = value and (site.strength is Strength.STRONG or looks.is_generated(value.head))
        return site.literal(value) if is_likely else []
    spend(40)
    if site.lead.endswith("${"):  # ${LABEL:-default}
        start += site.text.startswith("-", start)
        is_error = site.text.startswith("?", start)
        return (
            []
            if is_error
            else site.literal(read_quoted(site.text, start) or read(r"[^}\n]*+", site.lines, start))
        )
    wrapper = compiled(_WRAPPER).match(site.lines, start, start + HEAD)
    if value := (wrapper and read_quoted(site.text, wrapper.end())) or read_quoted(site.text, start):
        if closes_a_string(value) and not site.is_quoted:
            return []
        is_key = compiled(r"""\\*+["']\s?:""").match(site.text, value.head_end)
        if not (wrapper and is_key):
            return site.literal(value) or ([value.span()] if _is_quoted_field(site, value) else [])
    if compiled(_OPENS_DATA).match(site.lines, start):
        return _container_spans(site, start)
    if anchor := compiled(r"&\w+ (?=\w)").match(site.lines, start, start + HEAD):  # YAML's name for the value
        start = anchor.end()
    if separator == ":" and site.opens_line and (spans := _block_spans(site, start)):
        return spans
    return _bare_spans(site, separator, start) or _literals_in_expression(site, start)


def _is_quoted_field(site: Site, value: Value) -> bool:
    """Whether this is `"token": "swordfish"`, and not one of a model's or a parser's tokens."""
    if not site.is_quoted or site.strength is not Strength.AMBIGUOUS:
        return False
    if not compiled(r"[^\W\d][\w -]+\w").fullmatch(value.head) or looks.is_sentence(value.head, quoted=False):
        return False
    spend(60)
    fields = site.lead.rpartition("{")[2] + site.lines[site.end : site.end + HEAD].partition("}")[0]
    return not (looks.is_placeholder(value.head) or compiled(_OF_A_TEXT_TOKEN).search(fields))


def _is_printed_field(site: Site, word: Value) -> bool:
    """Whether this is `User(password=swordfish)`, where the code around has no variable of that name."""
    value, own_words = word.head, words_of(word.head)
    if not compiled(r"[^\W\d][\w-]{2,}").fullmatch(value) or not site.lead.endswith(tuple("({[, ")):
        return False
    if value.isupper() and (site.strength is Strength.AMBIGUOUS or "_" in value):  # a constant
        return False
    if own_words[-1:] == words_of(site.name)[-1:] and looks.is_reference(value):
        return False
    if value.strip("_").lower() in (*words_of(site.name), site.name.lower()) or site.opens_line:
        return False
    before = site.lines[max(site.start - _CODE_REACH, 0) : site.start]
    spend(30 + 30 * before.count(value))
    return not any(
        compiled(_BINDS).search(f"{left[-40:]}§{right[:4]}") for left, right in pairwise(before.split(value))
    )


def _container_spans(site: Site, start: int) -> list[Span]:
    """The secrets in a list or mapping. Under a key such as `credentials`, all of it is masked."""
    if compiled(_SCHEMA).match(site.lines, start):
        return []
    head = read(CONTAINER, site.text, start)
    noun = words_of(site.name)[-1]
    holds_secrets = site.strength is Strength.STRONG or noun in ("credentials", "secrets", "cookies")
    if holds_secrets and site.is_quoted and site.text[start] != "(":
        return [head.span()]
    items = list(quoted_values(site.text, start, head.head_end))
    if noun == "auth" and len(items) == 2 and site.text[start] != "{":  # a user and a password
        is_likely = (site.text[start] == "(" and not site.is_quoted) or looks.is_password_like(items[1].head)
        return site._replace(strength=Strength.STRONG).literal(items[1]) if is_likely else []
    is_secret = looks.is_password_like if holds_secrets else looks.is_generated
    if site.strength is Strength.WEAK and site.text[start] == "{":
        return []
    items = [item for item in items if not compiled(r"""\\*+["']\s?:""").match(site.text, item.head_end)]
    spans = [span for item in items if is_secret(item.head) for span in site.literal(item)]
    is_partly_read = len(head.head) == HEAD or len(items) == MAX_STRINGS
    is_long_list = holds_secrets and site.text[start] == "[" and is_partly_read
    return [head.span()] if spans and is_long_list else spans


def _block_spans(site: Site, start: int) -> list[Span]:
    """YAML's block scalar, list, or plain value on the next line."""
    found = compiled(_BLOCK).match(site.lines, start, start + HEAD)
    if not found:
        return []
    style, indent, dash = found.groups()
    first = found.end() + len(indent)
    if style and indent:
        block = read(rf"[^\r\n]*+(?:[\r\n]++[ \t]{{{len(indent)}}}[^\r\n]*+)*+", site.lines, first)
        if (
            site.lines[found.start(2) - 1] != site.text[found.start(2) - 1]
        ):  # within a string, so its quote ends it
            block = read(rf"{LINE}(?:[\r\n]++[ \t]{{{len(indent)}}}{LINE})*+", site.lines, first)
        is_secret = site.strength is Strength.STRONG or looks.is_generated(
            block.head.split()[0] if block.head else ""
        )
        return [block.span()] if is_secret and not looks.is_placeholder(block.head) else []
    if not dash and compiled(r"[\w-]+:\s").match(site.lines, first, first + HEAD):
        return _mapping_spans(site, first, len(indent))
    spans: list[Span] = []
    while True:
        first += 2 if dash else 0
        value = read_quoted(site.text, first) or read(LINE, site.lines, first)
        is_bare = value.start == first
        is_one_word = looks.is_password_like(value.head) and not value.head.endswith((":", ","))
        if (is_bare and (not is_one_word or looks.is_expression(value.head))) or not (dash or indent):
            return spans
        if not (secret := site.literal(value)):
            return spans
        spans += secret
        following = compiled(r"""[\\"']*+[ \t]*+\r*+\n[ \t]*+(?=- )""").match(site.lines, secret[0][1])
        if not dash or not following:
            return spans
        first = following.end()


def _mapping_spans(site: Site, first: int, indent: int) -> list[Span]:
    """The secrets in a YAML mapping: its `value` or `default`, and under `secrets` any random text."""
    if site.strength is Strength.WEAK or indent <= len(site.lead):
        return []
    block = read(rf"[^\n]*+(?:\n[ \t]{{{indent}}}[^\n]*+)*+", site.lines, first)
    holds_secrets = words_of(site.name)[-1] in ("secrets", "credentials", "passwords", "keys", "tokens")
    spans: list[Span] = []
    for entry in compiled(r"(?m)^[ \t]*+(?:(?:- )?([\w.-]++): |- )").finditer(block.head):
        start = first + entry.end()
        value = read_quoted(site.text, start) or read(LINE, site.lines, start)
        if (entry[1] or "").lower() in ("value", "default"):
            spans += site.literal(value)
        elif strength_of(entry[1] or ""):
            break  # this key is a label too, and is read separately
        elif holds_secrets and looks.is_generated(value.head) and "/" not in value.head[:8]:
            spans += site.literal(value)
    return spans


def _bare_spans(site: Site, separator: str, start: int) -> list[Span]:
    word = read_word(site.lines, start)
    if not word.head:
        return []
    spend(40)
    if site.strength is Strength.AMBIGUOUS and (header := _header_value(site, word)):
        return [header.span()]
    is_tight = "=" in separator and start == site.end + len(separator)
    value = _field(site, start) if is_tight or separator.startswith("%") else None
    value = value or _line_of_settings(site, separator, word, is_tight)
    if looks.is_placeholder((value or word).head):
        return []
    if site.name == "PWD" and value and ";" in site.lead:  # in a connection string, not a directory
        return [value.span()]
    if site.strength is Strength.WEAK:
        is_secret = looks.is_weakly_labelled_secret((value or word).head, site.name)
        return [(value or word).span()] if is_secret and (value or not looks.is_expression(word.head)) else []
    if value:
        return [value.span()]
    if looks.is_hyphenated(word.head) and not site.name.istitle():
        return [word.span()]
    if is_tight and _is_printed_field(site, word):
        return [word.span()]
    if looks.is_expression(word.head) or looks.is_wordy(word.head.rstrip(".!?:*")):
        return []
    if word.head.rstrip(".").isdigit():
        is_count = len(word.head) < (4 if site.strength is Strength.STRONG else 6)
        return [] if is_count else [word.span()]
    if "`" in word.head and not looks.is_generated(word.head):
        return []
    if not is_tight and not looks.is_password_like(word.head):
        return []
    if (
        not is_tight
        and site.strength is Strength.AMBIGUOUS
        and not compiled(r"^[^A-Za-z]*+[A-Za-z].*\d|\d{3}|[A-Za-z]{12}").search(word.head)
    ):
        return []
    return [word.span()]


def _header_value(site: Site, word: Value) -> Value | None:
    """The rest of the line, after `Authorization: Scheme` or `Cookie: name=`."""
    line = read(LINE, site.lines, word.start)
    if "cookie" in site.name.lower():
        pair = compiled(r"[\w.-]+=([^\s;]+)").match(line.head)
        return line if pair and not looks.is_placeholder(pair[1]) else None
    scheme, _, rest = line.head.partition(" ")
    if not rest or "auth" not in site.name.lower() or looks.is_placeholder(rest.split()[0]):
        return None
    if looks.is_scheme(scheme):
        return None if looks.is_sentence(rest, quoted=False) or rest[0] in "=|" else line
    return line if scheme.isalpha() and looks.is_generated(rest) and not looks.is_expression(rest) else None


def _field(site: Site, start: int) -> Value | None:
    """The value of `label=value` where that can only be data: a URL, a connection string or a command."""
    before = site.lead[-1:]
    if site.text.startswith("%", site.end):
        return read(r"(?:(?!%26)[\w%.~+-])*+", site.lines, start)
    if before in ("?", "&") or site.precedes(r"\w#$", 2) or site.lead.endswith("&amp;"):
        return read_word(site.lines, start, QUERY_FIELD)
    follows_field = before in (";", " ") and site.precedes(r"\w=[^;=]*; ?(?:\w+ )?$|://\S*;$")
    if follows_field or site.follows(r"=[^;\s]++;[\w ]++="):
        value = read(CONNECTION_FIELD, site.lines, start)
        is_delimited = site.lines.startswith(";", value.head_end) or value.head.startswith("{")
        return (
            value
            if is_delimited or (not compiled(r"\s[-\W]|\s\w+=").search(value.head) and site.name.istitle())
            else read_word(site.lines, start, SHELL_WORD)
        )
    word = read_word(site.lines, start, SHELL_WORD)
    if "(" not in site.lead and site.precedes(r"\w=[^\s,(]+,$"):  # a list of options, as for `mount`
        return word
    if compiled(_ENDS_STATEMENT).match(site.lines, word.head_end) and looks.is_expression(word.head):
        return None
    if site.name.isupper() and not site.precedes(r"[(,] ?$", 2):  # an environment variable
        line = read(LINE, site.lines, start)
        if looks.is_reference(word.head) and compiled(r"[(\[]$|\(\)$|^\w+\.\w+").search(word.head):
            return None
        if site.opens_line and not compiled(_COMMAND_AFTER).search(line.head):
            return line
        return read(SHELL_WORD, site.lines, start) if site.opens_line else word
    if site.name.startswith("-"):
        return None if word.head.isupper() and looks.is_wordy(word.head) else word
    if (
        site.strength is Strength.STRONG
        and before == " "
        and site.precedes(r"\w=[^\s,]* $|[\w:] $")
        and not looks.is_reference(word.head)
    ):
        return read_word(site.lines, start) if word.head.lower() != site.name.lower() else None
    return None


def _line_of_settings(site: Site, separator: str, word: Value, is_tight: bool) -> Value | None:
    """The rest of the line, if the line reads as YAML, INI or properties and not as code or a sentence."""
    if not site.opens_line and separator != ":":
        return None
    line = read(LINE, site.lines, word.start)
    is_alone = line.head == word.head
    if (
        len(line.head) < HEAD
        and not compiled(_ENDS_LINE).match(site.lines, line.head_end)
        and not site.lines.startswith(" ;", line.head_end)
    ):
        return None
    if not site.opens_line:
        # As in "Log in as ada, password: swordfish".
        is_named = "-" in site.name.strip("-") or (
            site.strength is Strength.STRONG and word.start > site.end + 1
        )
        is_told = is_alone and is_named and word.head.replace("-", "").isalpha()
        return (
            line
            if is_told
            and not site.is_quoted
            and not looks.is_reference(word.head)
            and not site.precedes(r"\b(?:if|lambda|def|param|type|for|while)\b")
            else None
        )
    if looks.is_placeholder(word.head) or site.is_quoted or separator not in (":", "=", ":**", "："):
        return None
    if looks.is_password_like(word.head) and not looks.is_expression(word.head):
        if line.head.endswith("}") and "{" not in line.head:
            return None
        is_code = line.head.endswith((",", ";")) and (is_alone or line.head[:-1] == word.head)
        has_fields = compiled(r"\s[\w-]+[=:]|\s[(\[-]|, ").search(line.head)
        return (
            None
            if is_code or has_fields or looks.is_sentence(line.head[len(word.head) :], quoted=False)
            else line
        )
    is_compound = (
        "-" in site.name
        or "_" in site.name
        or (site.name == "token" and word.head.islower() and len(word.head) > 7)
    )
    if site.strength < (Strength.AMBIGUOUS if is_compound and separator == ":" else Strength.STRONG):
        return None
    if looks.is_reference(word.head) or compiled(
        r"[=(\[{|]|[,;:\\]$| (?:if|or|and|[+%*/-]) |^(?:not|lambda|yield) "
    ).search(line.head):
        return None
    if separator == "=":
        is_attribute = compiled(r"(?:self|this|cls)\.").match(site.name)
        in_section = compiled(r"(?m)^\[[\w .\"-]+\]\r*$").search(
            site.lines, max(site.start - HEAD, 0), site.start
        )
        is_setting = in_section or not site.lead.strip("\r") or compiled(r"-|\..*\.").search(site.name)
        if is_attribute or not is_setting:
            return None
        if not is_tight and (word.head.lower() == site.name.rpartition(".")[2].lower() or "." in word.head):
            return None
    elif is_alone and (
        word.head == site.name
        or (compiled(r"(?:[A-Z][a-z]+){2,}|\w+(?:\.\w+)+").fullmatch(word.head) and site.lead)
    ):
        return line if word.head == "password" else None
    if not is_alone and (site.name.istitle() or site.strength < Strength.STRONG):
        return None
    return None if looks.is_sentence(line.head, quoted=False) else line


def _literals_in_expression(site: Site, start: int) -> list[Span]:
    """In `label = f("name", "value")` or `label = a or "value"`, the literals that look like a secret."""
    if site.strength is Strength.WEAK:
        return []
    expression = read(
        r"""(?:[^\r\n,;(){}#"'`]++|\([^\r\n]*+|"[^"\r\n]*+"|'[^'\r\n]*+')*+""", site.lines, start
    )
    if not compiled(r"[\w$.:]+(?:[(\[]| (?:or|if|\|\||\?\??) )").match(expression.head):
        return []
    end = min(expression.head_end, end_of(r"[^)]{0,256}+", site.lines, start))
    is_secret = looks.is_password_like if site.strength is Strength.STRONG else looks.is_generated
    literals = quoted_values(site.text, start, end)
    return [
        span
        for value in literals
        if is_secret(value.head)
        and (
            looks.is_generated(value.head)
            or compiled(r"""(?:, ?|or |else |[|?:] )\\*["']$""").search(site.text, start, value.start)
        )
        for span in site.literal(value)
    ]
