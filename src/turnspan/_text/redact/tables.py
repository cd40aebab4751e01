"""A label that heads a column: in CSV, in a drawn table, or in SQL's INSERT."""

from . import looks
from .labels import Strength
from .masking import Span, compiled
from .site import Site
from .values import HEAD, read_quoted
from .work import spend

_SQL_VALUE = r"""\s*+((?:[^,()'"]++|'[^']*+'|"[^"]*+"|\([^()]*+\))*+)([,)])"""


def column_spans(site: Site) -> list[Span]:
    """Find the secrets in the column under a label."""
    if site.strength < Strength.AMBIGUOUS:
        return []
    if (
        "(" in site.lead
        and "nto " in site.lead.lower()
        and (columns := site.precedes(r"(?i)\binto \S+ ?\(([^()]*)$"))
    ):
        values = site.follows(r"(?i)[^()]*+\)\s*+values\s*+\(")
        return _inserted(site, columns[1].count(","), values.end()) if values else []
    if site.lines.find("\n", site.end, site.end + HEAD) < 0:
        return []
    spend(20)
    heading = site.follows(r"""["]?(?:[ ]*+[,;|\t][ ]*+"?[\w -]*+"?)*+[ ]*+\r*+\n""")
    if not heading or not compiled(r"""(?:[\w" -]*+[,;|\t])*+[ "]*+""").fullmatch(site.lead):
        return []
    line = site.lead + heading[0]
    delimiter = max("|,\t;", key=line.count)
    if delimiter not in line or line.rstrip().endswith(",") or ", " in line:
        return []
    return _cells(site, delimiter, site.lead.count(delimiter), line.count(delimiter), heading.end())


def _inserted(site: Site, column: int, position: int) -> list[Span]:
    spans: list[Span] = []
    index = 0
    while value := compiled(_SQL_VALUE).match(site.lines, position, position + 4096):
        spend(10 + len(value[0]) / 2, position)
        if index == column:
            spans += site.literal(read_quoted(site.text, value.start(1)))
        index, position = index + 1, value.end()
        if value[2] == ")":
            if not (row := compiled(r"\s*+,\s*+\(").match(site.lines, position)):
                break
            index, position = 0, row.end()
    return spans


def _cells(site: Site, delimiter: str, column: int, delimiters: int, position: int) -> list[Span]:
    spans: list[Span] = []
    while row := compiled(r"([^\r\n]++)\r*+\n?").match(site.lines, position):
        spend(20 + len(row[0]) / 4, position)
        cells = row[1].split(delimiter)
        if row[1].strip("-+|: "):  # not a rule
            cell = cells[column].strip(' "') if len(cells) == delimiters + 1 else ""
            # Stopping at the first cell that is no secret also keeps two headings from reading the same rows.
            if not looks.is_password_like(cell) or looks.is_expression(cell) or looks.is_placeholder(cell):
                break
            start = position + sum(map(len, cells[:column])) + column + cells[column].index(cell)
            spans.append((start, start + len(cell)))
        position = row.end()
    return spans
