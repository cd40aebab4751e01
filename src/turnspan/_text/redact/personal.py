"""Personal data, which is masked only on request."""

from .masking import AFTER_ESCAPE, Span, compiled

_START, _END = rf"(?a)(?:(?<![\w.+\\-])|{AFTER_ESCAPE})", r"(?![\w@]|[.-]\d)"
_LABEL_END = r"""(?:[ _]?(?i:number))?(?: is)?[\\"':：= ]{0,8}+"""
PERSONAL = {
    "email": _START + r"([\w.%+-]{1,64}+(?:@|%40)(?:[A-Za-z0-9-]{1,63}+\.){1,8}[A-Za-z]{2,24})",
    "phone": _START + r"(\+[1-9](?:[ .()-]{0,2}\d){8,14}|(?:1[ .-])?\d{3}[ .-]\d{3}[.-]\d{4}"
    r"|\(\d{3}\) ?\d{3}[ .-]?\d{4}|0\d{2,4} \d{3,4} ?\d{3,4})"
    rf"{_END}|(?i:phone|mobile|\btel|电话|手机号?){_LABEL_END}(\d(?:[ .-]?\d){{6,14}}){_END}",
    "card": _START + r"([2-6]\d{12,18}|[2-6]\d{3}(?:[ -]\d{4}){3}|3\d{3}[ -]\d{6}[ -]\d{4,5})" + _END,
    "national_id": _START + r"(\d{3}(?:-\d\d-| \d\d )\d{4}|[A-CEGHJ-PR-TW-Z]{2}(?: ?\d\d){3} ?[A-D]"
    r"|[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dXx]|\d{3}\.\d{3}\.\d{3}-\d\d)"
    rf"{_END}|(?i:\bssn|social[ _]security|national[ _]?id){_LABEL_END}(\d{{8,18}}){_END}",
}


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(digit * 2, 10)) for digit in digits[1::2])) % 10 == 0


def personal_spans(text: str, kind: str) -> list[Span]:
    """Find the positions of one kind of personal data."""
    may_hold = ("@" in text or "%40" in text) if kind == "email" else compiled(r"\d\d").search(text)
    matches = compiled(PERSONAL[kind]).finditer(text) if may_hold else ()
    return [m.span(m.lastindex or 0) for m in matches if kind != "card" or _passes_luhn(m[1])]
