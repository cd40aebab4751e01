"""What a value looks like: a placeholder, a name, a sentence, code, or something made to be a secret."""

from .labels import Strength, strength_of, words_of
from .masking import compiled, word_set
from .work import spend

_PLACEHOLDER = (
    r"(?s)(?i:none|null|nil|true|false|undefined|required|optional|yes|no|on|off|n/a|empty|unset|not set|todo"
    r"|tbd|redacted|hidden|masked|string|str|bearer|basic|include|same-origin|omit|await|new|placeholder"
    r"|(?:your|insert|enter|replace|paste)[a-z _-]*|[a-z _-]*[ _-]here|(?:[a-z]+[_-])*(?:x{3,}[_-]?)+)"
    r"|[\W_]{0,5}|[*•.#-]+|\w{0,8}[_-]?(?:\.{3}|…|\*{3,})\w{0,4}"
    r"|\[REDACTED\]|\[[A-Za-z _-]+\]|<[A-Za-z][A-Za-z _.:/-]*>?|__[A-Z_]+__|@[A-Z_]+@"
    # What a shell, template or format string fills in.
    r"|(?:[A-Za-z]+[ :_-])?(?:[$#]?\{\{.*|[$#%]\{(?:[\w.\[\]-]+(?:[}:(].*)?)?|\$\([A-Za-z_ -].*|<%.*|\{%.*"
    r"|\{(?:[A-Za-z_.]*\d?(?:[(\[!:].*)?)\}[\W_]*|%(?:\(\w+\))?[srdvq]|%\w+%|\$(?:env:)?[A-Z_][A-Z\d_]*|\$\d"
    r"|\$[a-z_]+(?:[A-Z][a-z]+)*(?:(?:->|\.|\[).*)?)"
    r"|(?:%[\d.]*[sdrf][\W_]{0,2}){2,}|(?:\{[A-Za-z_.]*\}[\W_]{0,2}){2,}|\{await .*"
    r"|.*\{[a-z_]+\.[a-z_]+\}.*|(?:<[a-z_ ]+>\W?)+"
    # A regular expression.
    r"|.*(?:\[(?>[^\[\]]*?(?:[aA]-[zZ]|0-9|\\[wWd]))[^\[\]]*+\]|\(\?:).*"
    # Where the secret is kept.
    r"|(?:~|\.{1,2})?(?:/[a-z._-][a-z\d._-]*){2,}/?|[\w./~-]+\.(?:pem|key|json|txt|crt|p12|ya?ml)"
    r"|(?:https?|file|op|vault)://[^@]*|arn:aws:.*|!(?:Ref|Sub|GetAtt|secret|vault|env|ENV)\b.*"
)
_SMALL_WORDS = word_set(
    "the a an your is are was be must should to for of in if or and not with that this by from when as it can"
    " will use used enter invalid incorrect required optional missing please wrong no str string bytes"
)
_TECHNICAL_NUMBER = (
    r"(?i)(?<=[a-z_])(?:16|32|64|128|256|384|448|512|509|25519)(?!\d)|\d(?=[_.][a-z])|(?<=_)v?\d$"
    r"|(?:(?<=^[a-z])|(?<=^pw)|(?<=key)|(?<=token)|(?<=auth)|(?<=cookie)|(?<=value)|(?<=sha)|(?<=utf))\d(?!\d)"
)
_PATH = r"[A-Za-z_]\w*+(?:(?:[?!]?\.|::|->)[A-Za-z_]\w*+)*+"
_EXPRESSION = rf"[-&*!(\[{{$@:~]{{0,3}}({_PATH})(?:[?!]?$|!?[(\[]|[<{{,;:)\]}}+|/*%]|[-=]\d?$|\.$)"


def is_placeholder(value: str) -> bool:
    """Whether the value stands for a secret, or for the lack of one."""
    spend(12 + len(value))
    return compiled(_PLACEHOLDER).fullmatch(value) is not None


def is_wordy(value: str) -> bool:
    """Whether the value is made of words, as a name in a program is."""
    spend(3)
    if len(value) < 7 and value.isalpha() and value.islower():
        return True
    spend(10 + len(value))
    if compiled(r"\d").search(value):
        value = compiled(_TECHNICAL_NUMBER).sub("", value)
    if not value.isascii():
        return not compiled(r"(?s)(?>.*?[0-9A-Za-z]{4}).*\d|\D*+\d.*[A-Za-z]|.*\d{4}").match(value)
    if not compiled(r"[A-Za-z_.:/+ -]*").fullmatch(value):
        return False
    spend(25 + 2 * len(value))
    words = words_of(value)
    humps = len(compiled("[a-z][A-Z]").findall(value))
    without_vowels = sum(not compiled("[aeiouy]").search(word) for word in words)
    if (humps > 1 or (humps and without_vowels > 2)) and len(value) < 3.2 * len(words):
        return False
    return not any(len(word) > 19 or compiled("[^aeiouy]{7}").search(word) for word in words)


def is_generated(value: str) -> bool:
    """Whether the value looks drawn at random, which makes it a secret under the weakest label."""
    if len(value) < 12 or " " in value or not value.isascii():
        return False
    pieces = compiled(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+").findall(value)
    spend(15 + 4 * len(pieces))
    in_words = sum(len(piece) for piece in pieces if compiled(r"(?i)(?=.*[aeiou])[a-z]{4,}").fullmatch(piece))
    is_numbers = not any(map(str.isalpha, pieces))
    return len(pieces) > 3 and in_words < 0.6 * len(value) and not is_numbers and not is_wordy(value)


def is_password_like(value: str) -> bool:
    """Whether one word mixes letters with digits or signs, as no word of a sentence does."""
    if len(value) < 6 or is_wordy(value.strip("()[]{}<>,.;:!?*`'\"").replace("'", "")):
        return False
    return not compiled(r"[\d.,:/%+-]+[A-Za-z]{0,3}|\d+-[a-z-]+|.*\s.*").fullmatch(value)


def is_hyphenated(value: str) -> bool:
    """Whether the value is three or more words joined by hyphens, which no variable's name is."""
    return compiled(r"(?![Xx]-)[A-Za-z]{2,}(?:-[A-Za-z]{2,}){2,}").fullmatch(value) is not None


def mentions_label(value: str) -> bool:
    spend(10 + 3 * len(value))
    return any(strength_of(word) for word in words_of(value))


def is_sentence(value: str, *, quoted: bool) -> bool:
    """Whether several words describe something. A passphrase has no grammar, and seldom a capital."""
    words = value.split()
    if len(words) < 2:
        return False
    spend(10 + 3 * len(words))
    if "\n" in value.strip() and "=" in value.rstrip("=\n "):  # a file or a program
        return True
    has_grammar = any(word.lower().strip(".,:;()") in _SMALL_WORDS for word in words)
    if is_password_like(words[0]) and not is_expression(words[0]):
        return False
    if quoted:
        if any(map(is_password_like, words)) and len(words) < 6:
            return False
        ends = value.rstrip().endswith((".", ":", "?"))
        is_about = mentions_label(value)
        return (has_grammar and (ends or is_about or len(words) > 7)) or (is_about and value[0].isupper())
    return has_grammar or value.endswith(".") or (mentions_label(value) and value[0].isupper())


def is_expression(value: str) -> bool:
    """Whether an unquoted word reads as the start of code: a name, a call, a subscript or a type."""
    spend(20 + len(value))
    found = compiled(_EXPRESSION).match(value)
    if not found:
        return not compiled(r"[^\W_]{2}").search(value) or bool(
            compiled(r"-?\d\W*|0x\w{1,4}").fullmatch(value)
        )
    names = compiled(r"\w+").findall(compiled("[\"']").split(value[found.end() :])[0])
    is_call = compiled(r"(?>[\w.]*?[a-z]{3})[\w.]*+(?:[(\[][\w.=]*+)++[)\]]*").fullmatch(value)
    if is_call and not compiled(r"\d{3}").search(value) and not any(map(is_generated, names)):
        return True
    return is_wordy(found[1].replace("->", ".").replace("?", "").replace("!", "")) and all(
        is_wordy(name) or (name.isdigit() and len(name) < 4) for name in names
    )


def is_reference(value: str) -> bool:
    """Whether a word that could be a setting's value is more likely a variable or a type."""
    if not is_expression(value):
        return False
    if compiled(r"[(\[<]|^[&*$]|^(?:self|this|os|settings|config|args|process|var|local|env)\.").search(
        value
    ):
        return True
    if compiled(r"(?:int|bool|bytes|Any|any|object|return|raise|pass|pw|pwd|[A-Za-z])\W*").fullmatch(value):
        return True
    is_compound = compiled(r"[_.]|[a-z][A-Z]").search(value) is not None
    return is_compound and (value.isupper() or mentions_label(value) or value.endswith("Str"))


def is_secret_literal(value: str, label: str, strength: Strength) -> bool:
    """Whether a quoted value is a secret, given the label that it stands under."""
    if is_placeholder(value):
        return False
    if strength is Strength.WEAK:
        return is_weakly_labelled_secret(value, label)
    if strength is Strength.AMBIGUOUS:
        if compiled(r"#[0-9A-Fa-f]{6}|(?:\\+u\w{4})+").fullmatch(value):  # a colour, or a model's token
            return False
        scheme, _, rest = value.partition(" ")
        if rest and is_scheme(scheme):
            return not is_placeholder(rest) and not is_sentence(rest, quoted=False)
        if "cookie" in label.lower() and "=" in value:
            return not is_placeholder(value.partition("=")[2])
        if is_hyphenated(value):
            return True
        if (label.isupper() or len(words_of(label)) > 1) and len(value) > 9 and is_wordy(value):
            is_name = mentions_label(value) or compiled(r"[._:/]|^[A-Z]+$").search(value)
            return not is_name and not is_sentence(value, quoted=False)
        return is_password_like(value) or (value.isalnum() and len(value) > 2 and not is_wordy(value))
    if is_wordy(value) and strength_of(value) and " " not in value:
        # A constant that holds the name of a field, header or variable.
        same = "".join(words_of(label)).endswith("".join(words_of(value)))
        if same and (len(words_of(value)) > 1 or (label.lower() == value.lower() and label.isupper())):
            return False
        if compiled(r"[A-Z]+(?:_[A-Z]+)+|[Xx]-[A-Za-z-]+|\w+(?:\.\w+){2,}").fullmatch(value):
            return False
    return not is_sentence(value, quoted=True)


def is_weakly_labelled_secret(value: str, label: str) -> bool:
    """Whether the value is a secret under a name such as `key`, which alone says little."""
    spend(15 + 2 * len(value) + len(label))
    noun = words_of(label)[-1:]
    if noun == ["pin"]:
        return value.isdigit() and len(value) > 3
    if noun in (["pass"], ["pwd"]):
        return is_password_like(value) and not compiled(r"Test|test_|/|[A-Z]:\\").match(value)
    if compiled(r"[\\{}]|\w\[[A-Za-z]+[,\]]|&#?\w+;|%[\d.]+[sdf]|%[sd]\b|^\W*+[a-z]++[/:]").search(
        value
    ) and not value.startswith("base64:"):
        return False
    is_mixed = len(words_of(label)) > 1 and len(value) > 7 and is_password_like(value)
    has_variety = r"\d" if label.isupper() else r"^(?=.*[A-Z])(?=.*[a-z]).*\d"
    return is_generated(value) or (is_mixed and compiled(has_variety).search(value) is not None)


def is_scheme(word: str) -> bool:
    """Whether the word opens an Authorization header's value."""
    schemes = r"(?i)bearer|basic|digest|token|negotiate|ntlm|api-?key|key|oauth|bot|ssws|splunk|aws4-\S+"
    return compiled(schemes).fullmatch(word) is not None
