"""Secrets that need no label, since their own shape or their place in an address gives them away."""

from binascii import a2b_base64
from collections.abc import Iterator

from . import looks
from .labels import NAME_CHARACTERS
from .masking import Span, compiled
from .work import spend

_TOKENS = (
    # It starts at the character before the key, so that `re` can skip letters and digits quickly.
    r"(?a)[^A-Za-z0-9](?:|(?<=\\)(?:[nrt]|u[0-9a-fA-F]{4})|(?<=%)(?:3D|20)|(?<=\[)\d\d?m)"
    r"(?=[ASGcdeghlnprstwxy])(sk-(?:proj|ant|or|svcacct|admin|lf)-[\w-]{12,}"
    r"|(?:sk|xai|pplx|nvapi|tvly|csk)-(?=[a-z_-]{0,64}+[A-Z0-9]|[a-z]{20})[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}"
    r"|(?:whsec|gh[pousr]|github_pat|lsv2|pcsk|do[opr]_v1|shpat)_\w{20,}|(?:hf|gsk|npm|r8|sbp)_[^\W_]{30,}"
    r"|(?:glpat|xox[abeprs]|xapp|GOCSPX)-[\w-]{10,}|(?:pypi-AgE|AIza)[\w-]{30,}|A[KS]IA[A-Z0-9]{16}(?![^\W_])"
    r"|(?:dapi|SK)[0-9a-f]{32}|(?:ya29|hvs)\.[\w.-]{20,}|SG\.[\w-]{16,64}+\.[\w-]{16,}"
    r"|(?<![_-])eyJ[\w-]{7,}+\.[\w-]*+\.[\w-]*+(?:\.[\w-]++){0,2})"
)
_BASIC = r"Basic ((?:[A-Za-z0-9+/]{4})++(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)"
_KEY_BLOCK = (
    r"-----BEGIN [A-Z0-9 ]{0,32}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:[^-]{1,4096}+|-(?!----)){0,64}+-----END [A-Z0-9 ]{1,48}+-----"
    r"""|(?:(?:[\s"',]|\\++[nr"])*+(?:[A-Za-z0-9+/=]|\\/){16,}+"""
    r"|(?:\s|\\++[nr])*+(?:(?:Proc-Type|DEK-Info|Version): [\w,. -]++|[A-Za-z0-9+/=]++(?![ ]\w)))*+)"
)
_TOLD_IN_CHINESE = (
    r"(?:密码[是为:：] ?|u5bc6\\++u7801(?::|\\++u(?:662f|4e3a|ff1a)) ?)"
    r"""\\*+["'`]?+([!#-&(-\[\]^_a-~]{3,}[A-Za-z0-9!#$%*=@])"""
)
# A port followed by a path is no password, whatever comes later.
_URL_PASSWORD = (
    r""":\\?/\\?/[^\s:/"'\\]{0,128}+:(?!\d{1,5}[/?,])((?:(?!://)[^\s"\\]){1,256})@(?=[\w\[$%{/<])"""
)
_URL_TOKEN = r"://([\w.~%+=-]{16,256}+)(?::(?:x-oauth-basic)?)?@"
_BEFORE_ADDRESS = (
    r"""(?<![\w.-])[\w.-]++:(?!//)([^\s"'\\]+)(?=@(?:tcp|unix)\()"""  # Go's MySQL driver
    r"""|(?:jdbc:oracle:\w++:|\b(?:sqlplus|expdp|impdp|rman target) (?:-\w ++)?)\w++/([^\s"'\\]+)(?=@)"""
)
_PGPASS = r""":5432:[\w*-]++:[\w*.-]++:([^\s"'\\]++)"""
_WEBHOOK = (
    r"(?:hooks\.slack\.com/services/\w++/\w++/|discord(?:app)?\.com/api/webhooks/\d++/|api\.telegram\.org/bot)"
    r"([\w:-]{16,})"
)
# Every provider's key is a long run of these characters, which is quick to look for.
_LONG_RUN = b"a" * 20
_RUNS = bytes(97 if chr(byte) in NAME_CHARACTERS else 32 for byte in range(256))


def shaped_spans(text: str, raw: bytes, *, is_again: bool) -> list[Span]:
    """Find the secrets that no label announces. A quick test guards each pattern."""
    spans: list[Span] = []
    runs, end = raw.translate(_RUNS), 0
    while (start := runs.find(_LONG_RUN, end)) >= 0:
        end = runs.find(b" ", start) % (len(runs) + 1)
        if is_again and text[start - 1 : start] != "]" and text[end : end + 1] != "[":  # it touches no mask
            spend(5)
            continue
        run = text[start:end]
        spend(18 + len(run) / 6 + run.count("-") + run.count(".") + run.count("_"), start)
        if len(run) > 32 or not run.replace("_", "").isalpha() or not run.islower():  # not snake case
            for token in compiled(_TOKENS).finditer((text[start - 1 : start] or " ") + run):
                spans.append((start + token.start(1) - 1, start + token.end(1) - 1))
            if text[start - 1 : start] in ("/", ":") and "." in text[max(start - 80, 0) : start]:
                spend(30)
                if hook := compiled(_WEBHOOK).search(text, max(start - 80, 0), end):
                    spans.append(hook.span(1))
    if "密" in text or ("\\" in text and "u5bc6" in text):
        spans += (
            told.span(1) for told in compiled(_TOLD_IN_CHINESE).finditer(text) if not looks.is_wordy(told[1])
        )
    if "B" in text and "Basic " in text:
        spend(15 * text.count("Basic "))
        pairs = ((token.span(1), a2b_base64(token[1])) for token in compiled(_BASIC).finditer(text))
        spans += (span for span, pair in pairs if b":" in pair and pair.isascii() and min(pair) > 31)
    if "5" in text and compiled(":5432:").search(text):
        spans += (
            line.span(1) for line in compiled(_PGPASS).finditer(text) if not looks.is_placeholder(line[1])
        )
    if "@" in text and ("/" in text or "(" in text):
        spans += _address_spans(text)
    return spans


def may_hold_shape(text: str, raw: bytes) -> bool:
    """False if `shaped_spans` would find nothing. Keep the two in step."""
    has_mark = "@" in text or "Basic " in text or ":5432:" in text or "密" in text or "u5bc6" in text
    if has_mark or _LONG_RUN not in raw.translate(_RUNS):
        return has_mark
    # Most long runs are ids. A webhook's address has a slash.
    return "/" in text or compiled(_TOKENS).search(" " + text) is not None


def key_block_spans(text: str) -> list[Span]:
    """Find private keys in PEM form."""
    if "PRIVATE KEY" not in text:
        return []
    spend(len(text) / 16 + 40 * text.count("PRIVATE KEY"))
    return [block.span() for block in compiled(_KEY_BLOCK).finditer(text)]


def _address_spans(text: str) -> Iterator[Span]:
    spend(40 * (text.count(":/") + text.count(":\\/")))
    for url in compiled(_URL_PASSWORD).finditer(text):
        # An `@` in the path or query comes after the one that ends the password.
        password = compiled(r"(.+?)@[\w.:-]+[/?].*|(.*)").fullmatch(url[1])
        secret = password[1] or password[2] if password else url[1]
        if not looks.is_placeholder(secret) and not compiled(r"(?i)\W*pass(?:word|wd)?\W*").fullmatch(secret):
            yield url.start(1), url.start(1) + len(secret)
    yield from (url.span(1) for url in compiled(_URL_TOKEN).finditer(text) if looks.is_generated(url[1]))
    for at in compiled("@").finditer(text):
        spend(14, at.start())
        start, end = max(at.start() - 128, 0), at.end() + len("unix(")
        if (
            compiled(r"@(?:tcp|unix)\(").match(text, at.start())
            or "/" in text[start : at.start()].rpartition(" ")[2]
        ):
            spend(100)
            found = compiled(_BEFORE_ADDRESS).search(text, start, end)
            if found and not looks.is_placeholder(found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)
