"""Registries whose entries are classes with static or class methods."""

import sys

import pytest

import turnspan


def tool_classes():
    class Clock:
        @staticmethod
        def invoke():
            return "noon"

    class Calendar:
        name = "today"

        @classmethod
        def invoke(cls):
            return cls.name

    class Diary(Calendar):
        name = "plans"

    class FindOrder:
        @staticmethod
        def invoke():
            return "shipped"

        @staticmethod
        def get_info():
            print("asked for the schema")
            return {"type": "function", "function": {"name": "find_order", "parameters": {}}}

    return [Clock, Calendar, Diary, FindOrder]


@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_class_has_the_name_that_the_model_uses(traced, capsys, is_keyed):
    classes = tool_classes()
    turnspan.tools(turnspan.tools(dict(zip("abcd", classes, strict=True)) if is_keyed else classes))

    assert [kind.invoke() for kind in classes] == ["noon", "today", "plans", "shipped"]
    assert classes[0]().invoke() == "noon"
    names = "abcda" if is_keyed else ["Clock", "today", "plans", "FindOrder", "Clock"]
    assert traced.spans().shape() == [f"execute_tool {name}" for name in names]
    assert capsys.readouterr().out == ""


def test_uninstrument_leaves_the_classes_as_they_were(traced, monkeypatch):
    classes = tool_classes()
    before = [dict(vars(kind)) for kind in classes]
    monkeypatch.setattr(sys.modules["__main__"], "KIT", classes, raising=False)
    turnspan.patch(tools="KIT")
    classes[2].invoke()

    assert traced.spans().shape() == ["execute_tool plans"]
    turnspan.uninstrument()
    assert all(
        vars(kind).get("invoke") is was.get("invoke") for kind, was in zip(classes, before, strict=True)
    )


def test_a_class_with_no_such_method_is_named_in_a_warning(traced, caplog):
    assert turnspan.tools({"number": int}) == {"number": int}
    assert "entry 'number' holds no function" in caplog.text
