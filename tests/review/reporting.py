"""Writing a report, and reading its words."""

import html
import re
from pathlib import Path

from turnspan._offline import cli

JOURNAL = Path("journal")
REPORT = Path("report.html")


def words(markup):
    visible = re.sub(r"<(style|script|svg)\b.*?</\1>", " ", markup, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", visible)).split())


def command(*arguments):
    return cli.main(["report", "--journal", str(JOURNAL), "-o", str(REPORT), *map(str, arguments)])


def report(*arguments, status=0):
    assert command(*arguments) == status
    return words(REPORT.read_text(encoding="utf-8"))
