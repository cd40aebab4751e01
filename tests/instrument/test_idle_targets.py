"""A target that wraps nothing says so."""

import sys
from types import ModuleType

import pytest

import turnspan


@pytest.mark.parametrize(
    ("source", "target", "warning"),
    [
        ("TABLE = {'search': find}", {"tool": "shop:find"}, "in a table"),
        ("import functools; held = functools.partial(find)", {"tool": "shop:find"}, "in a table"),
        ("held = (lambda f: lambda: f())(find)", {"tool": "shop:find"}, "in a table"),
        ("class Shop:\n def get(self): ...\nheld = Shop().get", {"tool": "shop:Shop.get"}, "in a table"),
        ("TOOLS = [find]; copy = list(TOOLS)", {"tools": "shop:TOOLS"}, "in a table"),
        ("TOOLS = {}", {"tools": "shop:TOOLS"}, "was empty"),
        ("", {"tool": "shop:find"}, None),
        ("class Shop:\n @staticmethod\n def get(): ...", {"tool": "shop:Shop.get"}, None),
        ("TOOLS = [find]", {"tools": "shop:TOOLS"}, None),
        ("TOOLS = {'search': find}", {"tool": "shop:find", "tools": "shop:TOOLS"}, None),
    ],
)
def test_a_tool_that_is_held_elsewhere_warns_and_one_that_was_only_not_needed_does_not(
    traced, monkeypatch, caplog, source, target, warning
):
    monkeypatch.setitem(sys.modules, "shop", shop := ModuleType("shop"))
    exec(f"def find(): ...\n{source}", vars(shop))
    turnspan.patch(**target)
    turnspan.uninstrument()

    assert warning in caplog.text if warning else "target" not in caplog.text
