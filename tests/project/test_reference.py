"""docs/reference.md lists exactly the public names, signatures, commands and options that the code has."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import turnspan
import turnspan.testing
from turnspan._offline.cli import COMMANDS

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
# A user is handed these, and never calls them.
NOT_CALLED = ("captured", "CapturedRun")


def sections(page):
    """Each heading's text, with every list item on one line."""
    unwrapped = re.sub(r"\n +(?=[^- ])", " ", page)
    return dict(re.findall(r"^#+ (.+)\n((?:(?!#).*\n)*)", unwrapped, re.MULTILINE))


def items(text):
    """Yield the terms that open each list item, as (code, is repeatable, the item's description)."""
    for terms, description in re.findall(r"^ *- ((?:`[^`]+`(?: …)?(?:, )?)+): (.+)", text, re.MULTILINE):
        for code, repeat in re.findall(r"`([^`]+)`( …)?", terms):
            yield code, bool(repeat), description


def normalised(signature):
    return ast.unparse(ast.parse(f"def {signature}: pass")).partition(":\n")[0].removeprefix("def ")


def documented_names(page):
    return {
        f"{heading.strip('`')}: {normalised(code) if '(' in code else code}"
        for heading, text in sections(page).items()
        if heading not in ("Commands", "Shared options")
        for code, _, _ in items(text)
    }


def as_written(name, value):
    """A field's name, or a callable's signature with no annotations and `...` for a private default."""
    if not callable(value) or name in NOT_CALLED:
        return name
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if type(parameter.default) is object else parameter.default,
        )
        for parameter in inspect.signature(value).parameters.values()
    ]
    return name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def public_members(instance):
    return [name for name in dir(instance) if not name.startswith("_") and not hasattr(Exception, name)]


@pytest.fixture
def names_in_code():
    with turnspan.testing.Capture() as capture:
        turnspan.agent(lambda: "done")()
        owners = {
            "turnspan": (turnspan, [*turnspan.__all__, "__version__"]),
            "turnspan.testing": (turnspan.testing, turnspan.testing.__all__),
        }
        for heading, instance in {
            "The turn handle": turnspan.current_turn(),
            "Blocked": turnspan.Blocked("why"),
            "Capture": capture,
            "CapturedRun": capture.run,
        }.items():
            owners[heading] = (instance, public_members(instance))
        return {
            f"{heading}: {as_written(name, getattr(owner, name))}"
            for heading, (owner, names) in owners.items()
            for name in names
        }


def option_line(command, option, *, repeats, required, default):
    notes = [repeats and "repeats", required and "required", default and f"default {default}"]
    return ", ".join(filter(None, [f"{command} {option}", *notes]))


def documented_options(commands, text):
    for option, repeats, description in items(text):
        default = re.search(r"\(default `([^`]+)`", description)
        required = "(required)" in description
        for command in commands:
            yield option_line(
                command, option, repeats=repeats, required=required, default=default and default[1]
            )


def documented_commands(page):
    found = set()
    for usage, options in re.findall(
        r"^- `([^`]+)`.*\n((?:  .*\n)*)", sections(page)["Commands"], re.MULTILINE
    ):
        found |= {usage, *documented_options(usage.split()[:1], options)}
    shared = sections(page)["Shared options"]
    for takers, options in re.findall(r"^For (.+)\n\n((?:- .*\n)+)", shared, re.MULTILINE):
        named = set(re.findall(r"`([a-z]+)`", takers))
        commands = named ^ set(COMMANDS) if takers.startswith("every command except") else named
        found.update(documented_options(commands, options))
    return found


def positional_usage(action):
    forms = {None: "{0}", "?": "[{0}]", "*": "[{0} ...]", "+": "{0} [{0} ...]", "...": "{0} [ARGS ...]"}
    return forms[action.nargs].format(action.metavar)


def commands_in_code():
    found = set()
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"turnspan._offline.cli.{command}").add_arguments(parser)
        positionals = [positional_usage(action) for action in parser._actions if not action.option_strings]
        found.add(" ".join([command, *positionals]))
        for action in parser._actions:
            # Some defaults are worked out after parsing, and only the help states them.
            stated = re.search(r"\(default: (\w+)", action.help)
            found.update(
                option_line(
                    command,
                    flag if action.nargs == 0 else f"{flag} {action.metavar}",
                    repeats=isinstance(action, argparse._AppendAction),
                    required=action.required,
                    default=action.default or (stated and stated[1]),
                )
                for flag in action.option_strings
            )
    return found


def test_the_names_and_signatures_are_the_codes(names_in_code):
    assert documented_names(PAGE) == names_in_code


def test_a_guards_fields_are_its_arguments():
    assert set(public_members(turnspan.Guard())) == set(inspect.signature(turnspan.Guard).parameters)


def test_the_commands_and_options_are_the_codes():
    assert documented_commands(PAGE) == commands_in_code()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param("- `uninstrument()`", "`uninstrument()`", id="missing name"),
        pytest.param("`current_turn()`:", "`current_turn()`, `last_turn()`:", id="extra name"),
        pytest.param("`rule`, `reason`", "`rule`", id="missing field"),
        pytest.param("approved, by=None", "approved", id="missing parameter"),
        pytest.param("tools(registry)", "tools(registry, deep=False)", id="extra parameter"),
        pytest.param("cooldown=30.0", "cooldown=60.0", id="wrong default"),
        pytest.param("value, *, run", "value, run", id="missing keyword-only marker"),
        pytest.param("- `diff A B`", "`diff A B`", id="missing command"),
        pytest.param("- `diff A B`", "- `serve`: serves.\n- `diff A B`", id="extra command"),
        pytest.param("`show [RUN]`", "`show RUN`", id="wrong positional"),
        pytest.param("`-o FILE`, ", "", id="missing option"),
        pytest.param("`--force`:", "`--force`, `--yes`:", id="extra option"),
        pytest.param("(default `20`)", "(default `50`)", id="wrong option default"),
        pytest.param("`--head HASH` …", "`--head HASH`", id="repeatable option not marked"),
        pytest.param("For `diff`, `replay` and", "For `diff` and", id="command missing from a group"),
    ],
)
def test_a_mistake_on_the_page_is_noticed(right, wrong, names_in_code):
    page, in_code = PAGE.replace(right, wrong), names_in_code | commands_in_code()

    before = (documented_names(PAGE) | documented_commands(PAGE)) ^ in_code
    after = (documented_names(page) | documented_commands(page)) ^ in_code

    assert after > before
