"""The docs hold against the code: examples run, commands parse, and links lead somewhere."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest
from support import programs
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model import names
from turnspan._offline.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Their examples need a recorded run or a test session, and are run beside their features' tests.
RUN_ELSEWHERE = ("replay-a-run.md", "retest-a-prompt.md", "test-an-agent.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def support_agent(request):
    return "It has shipped." if request["messages"][-1]["role"] == "tool" else call("lookup", order="7")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE],
    ids=lambda p: p.name,
)
def test_the_examples_run(page):
    with Model(decide=support_agent) as model:
        script = programs.write("example.py", "\n".join(blocks(page, "python")))
        done = programs.python(script, env=model.environment)

    assert (done.returncode, "turnspan: " in done.stderr) == (0, False), done.stderr


def test_the_commands_parse():
    lines = [
        line for page in PAGES for block in blocks(page, "(?:sh|bash|console)") for line in block.splitlines()
    ]
    found = [re.match(r"(?:\$ )?(?:\w+=\S+ )*turnspan ([^|>]+)", line) for line in lines]
    calls = [shlex.split(match[1].replace("$head", "0" * 64), comments=True) for match in found if match]
    for name, *words in calls:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"turnspan._offline.cli.{name}").add_arguments(parser)
        parser.parse_args(words)

    assert {name for name, *_ in calls} == set(COMMANDS)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or page.relative_to(ROOT).as_posix() in PAGES[0].read_text()


def documented_attributes():
    page = (ROOT / "docs/attributes.md").read_text()
    spaces = "gen_ai|react|openai|server|error|exception|user|mcp|network|rpc|service"
    return set(re.findall(rf"`((?:{spaces})(?:\.[\w<>]+)+|exception)`", page))


def test_the_attribute_reference_matches_the_names():
    constants = {key: value for key, value in vars(names).items() if key.isupper() and key != "SCOPE"}
    metrics = {value for key, value in constants.items() if key.startswith("METRIC_") or key == "TOKEN_TYPE"}
    others = {
        re.sub(r"\.$", ".<name>", v)
        for k, v in constants.items()
        if not k.startswith("METRIC_") and k != "TOKEN_TYPE"
    }

    assert documented_attributes() == others
    assert [name for name in metrics if f"`{name}`" not in (ROOT / "docs/metrics.md").read_text()] == []


def test_the_demo_emits_only_what_its_spans_section_lists(receiver):
    done = programs.python(ROOT / "examples/support_agent.py", env=receiver.environment)
    sections = dict(
        re.findall(r"^## (.+)\n((?:(?!## ).*\n)+)", (ROOT / "docs/attributes.md").read_text(), re.MULTILINE)
    )

    assert (done.returncode, "a script on loopback" in done.stdout) == (0, True)
    spans = receiver.spans()
    assert [turn.flags for turn in spans.turns] == [set(), {"missing_permission"}, set()]
    for span in spans:
        listed = sections["Every span"] + sections[span.role.title()]
        emitted = [re.sub(r"(react\.flag\.).*", r"\1<name>", name) for name in span.attributes]
        assert [name for name in emitted if f"`{name}`" not in listed] == []


def test_the_architecture_page_matches_the_tree():
    listed = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)

    assert set(listed) == {path.parent.name for path in ROOT.glob("src/turnspan/*/__init__.py")}


def test_every_public_name_is_in_the_guide_and_no_other_is_public():
    guide = (ROOT / "docs/trace-with-decorators.md").read_text()

    assert [name for name in turnspan.__all__ if not re.search(rf"`@?{name}\b", guide)] == []
    assert all(getattr(turnspan, name).__doc__ for name in turnspan.__all__)
    assert [path.name for path in ROOT.glob("src/turnspan/[!_]*") if path.name != "py.typed"] == [
        "testing.py"
    ]


def test_the_decorators_keep_their_signatures_for_a_type_checker():
    mypy = pytest.importorskip("mypy.api")
    source = "import turnspan\n" + "".join(
        f"@turnspan.{decorator}\ndef f{n}(order: str) -> int: return 1\nf{n}(7)\n"
        for n, decorator in enumerate(
            ["agent", "agent(prompt='p')", "tool", "tool(name='t')", "llm", "llm(model='m')"]
        )
    )
    report = mypy.run(["--strict", "--follow-imports=silent", "-c", source])[0]

    assert report.count('incompatible type "int"; expected "str"') == report.count("error:") == 6
