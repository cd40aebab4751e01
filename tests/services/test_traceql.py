"""Every TraceQL query parses, and names only attributes that we emit. No Tempo is needed."""

import json
import re
import subprocess

import pytest
from services.queries import filled, panels, recipes
from services.servers import HERE

from turnspan._model import names

TYPED = dict.fromkeys(["conversation", "run", "tool", "text", "prompt", "user", "tag_value"], 'a "b" (c)\\')
PANELS = {title: panel["targets"][0]["query"] for title, panel in panels("tempo").items()}
QUERIES = recipes("traceql") | {
    title: filled(query, flag="tool_error", tag="tenant", **TYPED) for title, query in PANELS.items()
}
# The workload asks nobody for approval.
NOT_IN_THE_WORKLOAD = {names.APPROVAL_DECISION, names.APPROVAL_BY}


def parse(query):
    command = ["node", HERE / "parse_traceql.mjs"]
    result = subprocess.run(command, input=json.dumps([query]), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout)[0]


@pytest.mark.parametrize("title", QUERIES)
def test_query(recording, long_reads, title):
    spans = [*recording.spans.values(), *long_reads.spans.values()]
    emitted = {key for span in spans for key in span.attributes} | NOT_IN_THE_WORKLOAD
    parsed = parse(QUERIES[title])
    named = {attribute.replace('"', "") for attribute in parsed["attributes"]}
    assert parsed["errors"] == []
    assert named and named <= {"resource.service.name", *(f"span.{key}" for key in emitted)}


@pytest.mark.parametrize("title", PANELS)
def test_panel_parses_with_its_filters_empty(title):
    assert parse(filled(PANELS[title]))["errors"] == []


@pytest.mark.parametrize("variable", ["tag", "flag", "verdict"])
def test_a_typed_name_stays_a_name(variable):
    query = PANELS["turns: Turns"]
    plain, odd = (parse(filled(query, **{variable: text})) for text in ("a", 'a" = `b` || span."c'))
    assert (odd["errors"], len(odd["attributes"])) == ([], len(plain["attributes"]))


@pytest.mark.parametrize("length", [0, 1, 100])
@pytest.mark.parametrize("title", PANELS)
def test_typed_text_moves_no_name_onto_the_end_of_a_read(title, length):
    """Tempo reads a query 1,024 bytes at a time, and fails if a read ends as an attribute's name starts."""
    for variable in set(re.findall(r"\$\{(\w+):", PANELS[title])):
        sent = filled(PANELS[title], **{variable: "z" * length}).encode()
        assert set(sent[1023::1024]) <= set(b" "), variable
        assert len(sent) <= 2048, variable


def test_the_parser_can_fail():
    assert parse('{ span.react.thought == "a" }')["errors"]
