"""Each setting is a keyword and a variable, and a bad one gets one clear error."""

import dataclasses
from pathlib import Path

import pytest

import turnspan
from turnspan import _settings
from turnspan._process import lifecycle
from turnspan._runs import active

BAD = {
    "content": "thoughts",
    "content_budget": "-1",
    "full_history": "maybe",
    "redact": "passwords",
    "redact_patterns": "(",
    "redactor": "no_such_module:function",
    "tracer_provider": "os:sep",
    "prices": '{"m": {"input": 1}}',
    "parser": "os:sep",
    "idle_timeout": "nan",
    "flags": "no_such_rule=off",
    "rules": "os:sep",
    "guard": "max_turn=3",
    "agent": "my agent.py",
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_setting_is_named_with_what_it_accepts(monkeypatch, name):
    with pytest.raises(ValueError, match=f"The setting {name} cannot be .* It accepts "):
        turnspan.instrument(**{name: BAD[name]})
    monkeypatch.setenv(f"TURNSPAN_{name.upper()}", BAD[name])
    with pytest.raises(ValueError, match=f"TURNSPAN_{name.upper()} cannot be"):
        turnspan.instrument()
    assert active.runtime is None


def test_a_misspelt_setting_gets_the_nearest_name():
    with pytest.raises(ValueError, match=r"no setting 'jornal'\. Did you mean journal"):
        turnspan.instrument(jornal="off")


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:1"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
    ],
)
def test_a_bad_standard_variable_is_named(monkeypatch, caplog, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    turnspan.instrument()

    assert caplog.text.count(name) == 1


def test_a_bad_setting_leaves_tracing_as_it_was(traced):
    with pytest.raises(ValueError, match="content"):
        turnspan.instrument(content="thoughts")
    turnspan.tool(abs)(-1)

    assert len(traced.spans()) == 1


@pytest.mark.parametrize(
    "typed", ["thought,action", " Thought , ACTION, ", '"thought,action"', "thought,action\r"]
)
def test_a_variable_as_people_type_it(monkeypatch, typed):
    monkeypatch.setenv("TURNSPAN_CONTENT", typed)

    assert _settings.load({}).content == {"thought", "action"}
    assert _settings.load({"content": "none"}).content == set()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_price_file_as_editors_save_it(encoding):
    Path("prices.json").write_text('{\r\n"模型": {"input": 1, "output": 2}\r\n}\r\n', encoding=encoding)

    assert _settings.load({"prices": "prices.json"}).prices["模型"].output == 2


def test_a_guard_in_words():
    guard = _settings.load(
        {"guard": "max_turns=3, allow=a+b, rate_limit=5/60, enforce_permissions, on_block=return"}
    ).guard

    assert (guard.max_turns, guard.allow, guard.rate_limit) == (3, {"a", "b"}, (5, 60))
    assert (guard.enforce_permissions, guard.on_block) == (True, "return")


def test_the_keywords_the_settings_and_their_page_agree():
    names = [field.name for field in dataclasses.fields(_settings.Settings)]
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()

    assert names == list(lifecycle.Keywords.__annotations__)
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_misspelt_variable_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("TURNSPAN_CONTNET", "none")
    turnspan.instrument()

    assert "TURNSPAN_CONTNET is no setting, and is ignored. Did you mean CONTENT" in caplog.text
