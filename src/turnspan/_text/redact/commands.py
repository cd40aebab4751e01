"""Options that take a secret only in certain programs, such as mysql's `-p`."""

from collections.abc import Iterator

from . import looks
from .masking import Span, compiled
from .site import Site
from .values import QUERY_FIELD, SHELL_WORD, Value, read_quoted, read_word, with_line_breaks
from .work import spend

# For each option, the programs in which its value is a password.
_PASSWORD_OPTIONS = {
    "-p": r"sshpass|mongo\w*|login|7z[ar]?|unrar|rar|cqlsh|nats|useradd|usermod|smbmap|security|psexec",
    "-P": r"sqlcmd|bcp|osql|isql|mosquitto_\w+|(?:un)?zip|ipmitool|ssh-keygen",
    "-a": r"redis-cli|valkey-cli|redis-benchmark",
    "-w": r"ldap\w+|security",
    "-N": r"ssh-keygen",
    "-k": r"openssl",
    "-K": r"openssl",
    "-A": r"snmp\w+",
    "-X": r"snmp\w+",
    "-c": r"snmp\w+",
}
# Programs that take `-pPASSWORD`. With a space, `-p name` may name a database.
_ATTACHED = r"mysql\w*|mariadb[\w-]*|7z[ar]?|unrar|rar|sshpass"
# The value is a user and a password.
_USER_OPTIONS = {
    **dict.fromkeys(("-u", "--user", "--proxy-user"), r"curl|etcdctl|smbclient|lftp"),
    "-U": r"curl|smbclient|rpcclient",
    **dict.fromkeys(("-a", "--auth"), r"https?|xh"),
}
_OPTION = r"""-(?<![^\s"']-)(?:-(?:user|proxy-user|auth)\b|[sSLkfiv]{0,4}u|[pPawNkKAXcUb])"""
_GAP = r"""\\*+["'],\s*+|[ \t]++(?:\\\r?\n\s*+)?|=|"""
_REACH = 300
# Passwords given by position: a word that identifies the program, and the text from it to the password.
_POSITIONS = {
    "htpasswd": r" -(?:\w*n\w*b|\w*b\w*n)\w* \S++ | -\w*b\w* \S++ \S++ ",
    "change_password": r"(?<=ctl change_password) \S++ ",
    "-asplaintext": r""" (?:-Force )?(?:-String )?(?=\\*+["'])""",
}
# Programs that read a password from a pipe, and what comes before it there.
_PIPED = {"--password-stdin": "", "--with-token": "", "chpasswd": r"[\w.-]+:"}
ARGUMENT_MARKS = frozenset({*_POSITIONS, *_PIPED, "p"})


def argument_spans(site: Site) -> list[Span]:
    """Find the password that a program takes by its position, or from `echo`."""
    name = site.name.lower()
    value = None
    if name in _POSITIONS and (found := site.follows(_POSITIONS[name])):
        value = read_quoted(site.text, found.end()) or read_word(site.lines, found.end(), SHELL_WORD)
    elif name == "-asplaintext" and (found := site.precedes(r"(?i)SecureString (?:-String )?(?!-)")):
        start = site.start - len(site.lead) + found.end()
        value = read_quoted(site.text, start) or read_word(site.lines, start, SHELL_WORD)
    elif name == "p" and site.precedes(r"(?:[?&]u=[^&\s]+&|\b(?:signtool|xfreerdp\d?|schtasks)\b.* /)$"):
        reads = QUERY_FIELD if site.lead.endswith("&") else SHELL_WORD
        value = read_quoted(site.text, site.end + 1) or read_word(site.lines, site.end + 1, reads)
    elif name in _PIPED and (found := site.precedes(r"\becho (?:-n )?(?=.*\| )")):
        start = site.start - len(site.lead) + found.end()
        value = read_quoted(site.text, start) or read_word(site.lines, start, SHELL_WORD)
        user = compiled(_PIPED[name]).match(value.head)
        value = (
            value._replace(start=value.start + user.end(), head=value.head[user.end() :]) if user else None
        )
    return [value.span()] if value and not looks.is_placeholder(value.head) else []


def option_spans(text: str) -> Iterator[Span]:
    """Find the secrets that short options give to well-known programs."""
    spend(text.count("-") / 2)
    lines, done = with_line_breaks(text), 0
    for found in compiled(_OPTION).finditer(lines):
        if found.start() < done:
            continue
        spend(45, found.start())
        before = (
            lines[max(found.start() - _REACH, 0) : found.start()]
            .replace("\\\n", "  ")
            .replace("\\\r\r\n", "")
        )
        command = before.rpartition("\n")[2].rpartition(" && ")[2].rpartition(" | ")[2]
        gap = compiled(_GAP).match(lines, found.end())
        assert gap is not None
        value = read_quoted(text, gap.end()) or read_word(lines, gap.end(), SHELL_WORD)
        option = "-u" if found[0].endswith("u") else found[0]
        if secret := _secret_in(value, option, command, is_attached=not gap[0]):
            start, done = value.span()
            yield start + len(value.head) - len(secret), done


def _secret_in(value: Value, option: str, command: str, *, is_attached: bool) -> str:
    """The end of an option's value that is a secret, which is empty if none is."""

    def runs(programs: str | None) -> bool:
        spend(8 + len(command) / 2 if programs else 3)
        pattern = rf"""(?<![\w-])(?:{programs})(?:\.exe)?[\s"'\\]"""
        return programs is not None and compiled(pattern).search(command) is not None

    secret = ""
    if value.head.startswith("-"):
        return ""
    if runs(_USER_OPTIONS.get(option)):
        pair = compiled(r"[^:%,]*[:%,](.*)").match(value.head)
        secret = pair[1] if pair else ""
        if pair and not secret and looks.is_generated(value.head):  # a key in place of the user
            secret = value.head
    elif option == "-b" and runs("curl"):
        secret = (
            value.head if "=" in value.head and not looks.is_placeholder(value.head.partition("=")[2]) else ""
        )
    elif is_attached:
        secret = (
            value.head if option == "-p" and runs(_ATTACHED) and value.head not in ("ass", "assword") else ""
        )
    elif runs(_PASSWORD_OPTIONS.get(option)):
        is_port = compiled(r"\d{1,5}(?::\d+)?").fullmatch(value.head)
        secret = "" if is_port else value.head
    elif option in ("-p", "-P") and (runs(_ATTACHED) or compiled(r" -[uU] \S").search(command)):
        # Any program that is given a user may be given a password, unless this is a port, path or database.
        is_other = compiled(r"[\d:.]+(?:/\w+)?|[~./].*|[a-z_]+\d?").fullmatch(value.head)
        secret = value.head if looks.is_password_like(value.head) and not is_other else ""
    return "" if looks.is_placeholder(secret) else secret
