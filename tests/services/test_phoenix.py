"""Phoenix, which knows nothing of turnspan, reads its spans as they are, and through phoenix.yaml."""

from collections import Counter

import pytest
import requests
from services.servers import HERE, INSTALLED, eventually, get, python, run_workload, server
from services.two_agents import COST, SHOWN

URL = "http://127.0.0.1:6006"


@pytest.fixture(scope="module", autouse=True)
def phoenix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phoenix")
    with server(
        [INSTALLED / "phoenix/bin/python", "-m", "phoenix.server.main", "serve"],
        folder,
        lambda: requests.get(f"{URL}/readyz", timeout=60).ok,
        PHOENIX_HOST="127.0.0.1",
        PHOENIX_GRPC_PORT="6007",
        PHOENIX_WORKING_DIR=str(folder),
        PHOENIX_TELEMETRY_ENABLED="false",
        PHOENIX_ALLOW_EXTERNAL_RESOURCES="false",
    ):
        yield


def nine_spans_of(*agents):
    def all_nine():
        spans = get(f"{URL}/v1/projects/default/spans")["data"]
        spans = [span for span in spans if span["attributes"]["gen_ai.agent.name"] in agents]
        return len(spans) == 9 and spans

    return eventually(all_nine, "Phoenix to store the run")


def test_phoenix_reads_agent_model_and_tool_spans():
    run_workload("refund", "flush", OTEL_EXPORTER_OTLP_ENDPOINT=URL, OTEL_METRICS_EXPORTER="none")
    spans = nine_spans_of("support")

    kinds = Counter(
        (span["name"], span["span_kind"]) for span in spans if not span["name"].startswith("turn")
    )
    assert kinds == {
        ("invoke_agent support", "AGENT"): 1,
        ("chat large-1", "LLM"): 3,
        ("execute_tool lookup", "TOOL"): 1,
        ("execute_tool refund", "TOOL"): 1,
    }
    counts = ["prompt", "completion", "prompt_details.cache_read"]
    tokens = [
        sum(span["attributes"].get(f"llm.token_count.{count}", 0) for span in spans) for count in counts
    ]
    assert tokens == [3000, 300, 1200]


def test_through_the_collector_turns_have_their_text_and_tokens_count_once(stack):
    stack.start_mapper("phoenix.yaml", PHOENIX_COLLECTOR_ENDPOINT=URL)
    result = python(HERE / "two_agents.py", OTEL_METRICS_EXPORTER="none", **stack.variables("http/protobuf"))
    assert (result.returncode, result.stderr) == (0, "")
    spans = nine_spans_of("planner", "clerk")

    assert Counter(span["span_kind"] for span in spans) == {"AGENT": 2, "CHAIN": 3, "LLM": 3, "TOOL": 1}
    shown = {
        (held["gen_ai.agent.name"], span["name"]): (held.get("input.value"), held.get("output.value"))
        for span in spans
        if span["span_kind"] != "LLM" and (held := span["attributes"])
    }
    assert shown == SHOWN | {("planner", "execute_tool ask_clerk"): ('{"order": "7"}', "Shipped.")}
    each_call = {
        "llm.token_count.total": 1100,
        "llm.token_count.prompt_details.cache_read": 400,
        "llm.token_count.prompt_details.cache_write": 250,
        "llm.token_count.completion_details.reasoning": 30,
        "llm.cost.total": COST,
    }
    for name, number in each_call.items():
        assert sum(span["attributes"].get(name, 0) for span in spans) == pytest.approx(3 * number), name
