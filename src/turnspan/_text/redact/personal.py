"""Personal data. Card numbers are masked by default, and the rest on request."""

from collections.abc import Iterator

from .masking import AFTER_ESCAPE, Span, compiled
from .work import spend

_START, _END = rf"(?a)(?:(?<![\w.+\\-])|{AFTER_ESCAPE})", r"(?![\w@]|[.-]\d)"
_LABEL_END = r"""(?:[ _]?(?i:number))?(?: is)?[\\"':：= ]{0,8}+"""
PERSONAL = {
    "email": _START + r"([\w.%+-]{1,64}+(?:@|%40)(?:[A-Za-z0-9-]{1,63}+\.){1,8}[A-Za-z]{2,24})",
    "phone": _START + r"(\+[1-9](?:[ .()-]{0,2}\d){8,14}|(?:1[ .-])?\d{3}[ .-]\d{3}[.-]\d{4}"
    r"|\(\d{3}\) ?\d{3}[ .-]?\d{4}|0\d{2,4} \d{3,4} ?\d{3,4})"
    rf"{_END}|(?i:phone|mobile|\btel|电话|手机号?){_LABEL_END}(\d(?:[ .-]?\d){{6,14}}){_END}",
    # It opens with a digit and looks back from there, which `re` finds many times as quickly.
    "card": r"(?a)([2-6](?:(?<![\w\\].)(?<!\d[.-].)|(?<=\\[nrt].)|(?<=\\u[0-9a-fA-F]{4}.)|(?<=%3D.))"
    r"(?:\d{12,18}|\d{3}(?P<gap>[ -])"
    r"(?:\d{6}(?P=gap)\d{4,5}|\d{4}(?P=gap)\d{4}(?P=gap)\d{3,4}(?:(?P=gap)\d{3}\b)?)))"
    r"(?!\w|\.(?!0\b)\d|-\d{3})",
    "national_id": _START + r"(\d{3}(?:-\d\d-| \d\d )\d{4}|[A-CEGHJ-PR-TW-Z]{2}(?: ?\d\d){3} ?[A-D]"
    r"|[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dXx]|\d{3}\.\d{3}\.\d{3}-\d\d)"
    rf"{_END}|(?i:\bssn|social[ _]security|national[ _]?id){_LABEL_END}(\d{{8,18}}){_END}",
}
# Each issuer's prefixes, with the lengths that it issues.
_ISSUED = (
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"  # Mastercard, Mir
    r"|3[47]\d{13}|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?|35(?:2[89]|[3-8]\d)\d{12}"  # Amex, Diners Club, JCB
    # Discover, UnionPay, RuPay, Maestro
    r"|(?:6[025]\d\d|64[4-9]\d|5018|502[08]|5038|5893|6304|6759|676[1-3])\d{12}(?:\d{3})?"
)
# A name such as `order_id` before a number that is no card. One number in ten passes Luhn's check.
_OTHER_NUMBER = (
    r"(?:(?<![a-z])(?i:ids?|order|invoice|tracking|timestamp|time|ts|imei|isbn|ean|gtin|sku|barcode|seed|nonce"
    r"|size|bytes|offset)|Ids?|Time|_at)(?i:[ _]?(?:number|no\.?))?(?: is)?[\\\"':=#/ -]{1,8}$"
)
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_DOUBLED = str.maketrans("0123456789", "0246813579")


def _is_card(digits: str) -> bool:
    checked = digits[::-2] + digits[-2::-2].translate(_DOUBLED)
    return compiled(_ISSUED).fullmatch(digits) is not None and sum(map(int, checked)) % 10 == 0


def _card_spans(text: str) -> Iterator[Span]:
    position = 0
    while found := compiled(PERSONAL["card"]).search(text, position):
        start, position = found.span()
        spend(45, start)
        # A last group of three may be the security code.
        if not any(_is_card(number.replace(found["gap"] or " ", "")) for number in {found[0], found[0][:19]}):
            position = start + 1  # the first group may be some other number
            continue
        spend(40)
        before = text[max(start - 32, 0) : start]
        is_other = not found["gap"] and compiled(_OTHER_NUMBER).search(before)
        if not is_other or compiled(r"(?i)card|\bpan\b|\bcc|pay").search(before):
            yield start, position


def may_hold_card(raw: bytes) -> bool:
    """Whether it has a long run of digits once the gaps are taken out, as any card's number does."""
    return b"0" * 13 in raw.translate(_DIGITS, b" -")


def personal_spans(text: str, kind: str) -> list[Span]:
    """Find the positions of one kind of personal data."""
    if kind == "card":
        raw = text.encode("latin-1", "replace")
        if not may_hold_card(raw):
            return []
        spend(raw.translate(_DIGITS).count(b"0") / 5)
        return list(_card_spans(text))
    may_hold = ("@" in text or "%40" in text) if kind == "email" else compiled(r"\d\d").search(text)
    return [m.span(m.lastindex or 0) for m in compiled(PERSONAL[kind]).finditer(text)] if may_hold else []
