"""Only the journal knows how things are stored."""

import ast
import re
from pathlib import Path

import pytest

import turnspan

SOURCE = Path(turnspan.__file__).parent
SQL = re.compile(
    r"\b(SELECT\b.*\bFROM|(INSERT|REPLACE)\b.*\bINTO|UPDATE\b.*\bSET|DELETE FROM|CREATE (TABLE|INDEX))\b",
    re.DOTALL,
)


def lines_with_sql(source):
    """The lines that hold a statement, import sqlite3, or reach for a journal's index."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.Constant) and SQL.search(str(node.value)))
        or (
            isinstance(node, ast.Import | ast.ImportFrom)
            and re.search(r"sqlite3|journal\.(index|rows)", ast.unparse(node))
        )
        or (isinstance(node, ast.Attribute) and re.search(r"\.index\.(query|attempt)$", ast.unparse(node)))
    ]


@pytest.mark.parametrize(
    "source", ["q = 'SELECT run_id FROM runs'", "import sqlite3", "journal.index.query(select)"]
)
def test_the_check_sees_sql(source):
    assert lines_with_sql(source) == [1]


def test_there_is_no_sql_outside_the_journal():
    found = [
        f"{path.relative_to(SOURCE)}:{line}"
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / "_offline/journal")
        for line in lines_with_sql(path.read_text(encoding="utf-8"))
    ]
    assert found == []
