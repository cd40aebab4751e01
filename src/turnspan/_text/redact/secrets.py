"""Secrets known by their shape or their surroundings."""

import json
from binascii import a2b_base64

from .keys import (
    FOLD,
    RUN_CHARACTERS,
    SCHEMA,
    backwards_key,
    is_secret_key,
    is_word,
    names_a_secret,
    values_under_keys,
)
from .masking import (
    AFTER_ESCAPE,
    JSON_TOKEN,
    MASK,
    MAX_PASSES,
    Span,
    compiled,
    decoder,
    is_json,
    json_with_masks,
    with_masks,
)

_TOKENS = (
    rf"(?a)(?:(?<![A-Za-z0-9])|{AFTER_ESCAPE}|(?<=%3D|%20)|(?<=\[\dm)|(?<=\[\d\dm))"
    r"(?:sk-(?:proj|ant|or|svcacct|admin|lf)-[\w-]{12,}"
    r"|(?:sk|xai|pplx|nvapi|tvly|csk)-(?=[a-z_-]{0,64}+[A-Z0-9]|[a-z]{20})[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}"
    r"|(?:whsec|gh[pousr]|github_pat|lsv2|pcsk|do[opr]_v1|shpat)_\w{20,}|(?:hf|gsk|npm|r8|sbp)_[^\W_]{30,}"
    r"|(?:glpat|xox[abeprs]|xapp|GOCSPX)-[\w-]{10,}|(?:pypi-AgE|AIza)[\w-]{30,}|A[KS]IA[A-Z0-9]{16}(?![^\W_])"
    r"|(?:dapi|SK)[0-9a-f]{32}|(?:ya29|hvs)\.[\w.-]{20,}|SG\.[\w-]{16,64}+\.[\w-]{16,}"
    r"|(?<![_-])eyJ[\w-]{7,}+\.[\w-]*+\.[\w-]*+(?:\.[\w-]++){0,2})"
)
_BEARER = r"(?ai)bearer(?: {1,4}+|%20)([\w.~+/-]{5,}[\w+/-]=*+)"
_BASIC = r"Basic ((?:[A-Za-z0-9+/]{4})++(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)"
_TOLD = (
    r"(?:(?i:password is):? |密码[是为:：] ?|u5bc6\\++u7801(?::|\\++u(?:662f|4e3a|ff1a)) ?)"
    r"""\\*+["'`]?+([!#-&(-\[\]^_a-~]{3,}[A-Za-z0-9!#$%*=@])"""
)
_URL_PASSWORD = r"""://[^\s:/"'\\]{0,128}+:([^\s/"\\]{1,256})@(?=[\w\[])"""
_CURL_USER = r""" (?:-u|--user) \\*+["']?+[a-z][\w.@-]{0,64}+:([^\s"'\\$][^\s"'\\]*+)"""
_FLAG = r"""--([a-z][a-z-]{1,40}+) \\*+["']?+([^\s"'\\<$-][^\s"'\\]*+)"""
_KEY_BLOCK = (
    r"-----BEGIN [A-Z0-9 ]{0,32}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:[^-]{1,4096}+|-(?!----)){0,64}+-----END [A-Z0-9 ]{1,48}+-----"
    r"""|(?:(?:[\s"',]|\\++[nr"])*+(?:[A-Za-z0-9+/=]|\\/){16,}+"""
    r"|(?:\s|\\++[nr])*+(?:(?:Proc-Type|DEK-Info|Version): [\w,. -]++|[A-Za-z0-9+/=]++(?![ ]\w)))*+)"
)
_MAX_NESTING = 5
# Every provider's key is a long run of these characters, which is quick to look for.
_LONG_RUN = b"a" * 20
_RUNS = bytes(97 if chr(byte) in RUN_CHARACTERS else 32 for byte in range(256))


def _secret_spans(text: str) -> list[Span]:
    raw = text.encode("latin-1", "replace")  # one byte for each character, so that positions carry over
    backwards = raw.translate(FOLD)[::-1]
    spans = list(values_under_keys(text, backwards)) if backwards_key().search(backwards) else []
    if len(text) >= len(_LONG_RUN):
        runs, end = raw.translate(_RUNS), 0
        while (start := runs.find(_LONG_RUN, end)) >= 0:
            end = runs.find(b" ", start) % (len(runs) + 1)
            run = text[start:end]
            if len(run) > 32 or not run.replace("_", "").isalpha() or not run.islower():  # not snake case
                spans += (token.span() for token in compiled(_TOKENS).finditer(text, start, end))
    if backwards.find(b"si drowssap") >= 0 or "密" in text or ("\\" in text and "u5bc6" in text):
        spans += (told.span(1) for told in compiled(_TOLD).finditer(text) if not is_word(told[1]))
    if backwards.find(b"reraeb") >= 0:
        spans += (token.span(1) for token in compiled(_BEARER).finditer(text) if not is_word(token[1]))
    if "B" in text:
        pairs = ((token.span(1), a2b_base64(token[1])) for token in compiled(_BASIC).finditer(text))
        spans += (span for span, pair in pairs if b":" in pair and pair.isascii() and min(pair) > 31)
    if "@" in text and "/" in text:
        spans += (url.span(1) for url in compiled(_URL_PASSWORD.replace("//", r"\\?/\\?/")).finditer(text))
    if "-" in text and compiled("-(?:-[^-]|u )").search(text):
        spans += (block.span() for block in compiled(_KEY_BLOCK).finditer(text))
        spans += (user.span(1) for user in compiled(_CURL_USER).finditer(text) if "curl" in text[:4096])
        flags = compiled(_FLAG).finditer(text)
        spans += (flag.span(2) for flag in flags if is_secret_key(flag[1]) and not is_word(flag[2], 6))
    return spans


def without_secrets(text: str, depth: int = 0) -> str:
    """Mask every secret in the text."""
    # Masking one secret can change how the text around it reads.
    for _ in range(MAX_PASSES):
        spans = _secret_spans(text)
        if not spans:
            break
        if depth < _MAX_NESTING and is_json(text):
            blocks = [block.span() for block in compiled(_KEY_BLOCK).finditer(text)]  # may be lists of lines
            return _json_without_secrets(json_with_masks(text, blocks) if blocks else text, depth + 1)
        text, before = with_masks(text, spans), text
        if text == before:
            break
    return text


def _json_without_secrets(text: str, depth: int) -> str:
    """Reads each string decoded, and keeps the layout of the rest."""
    parts: list[str] = []
    done = position = 0
    while token := compiled(JSON_TOKEN).search(text, position):
        position = token.end()
        if not token[1]:
            continue
        string = json.loads(token[1]) if "\\" in token[1] else token[1][1:-1]
        if (clean := without_secrets(string, depth)) != string:
            parts += text[done : token.start()], json.dumps(clean, ensure_ascii=token[1].isascii())
            done = token.end(1)
        secret = token[2] and any(names_a_secret(text, key, token.start() + 1) for key in {string, clean})
        if secret and not compiled(f'[tfn]|""|{SCHEMA}').match(text, position):
            parts += text[done:position], f'"{MASK}"'
            done = position = decoder.raw_decode(text, position)[1]
    return "".join(parts) + text[done:]
