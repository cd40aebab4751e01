"""langfuse.yaml on the real Collector, with a plain HTTP server in Langfuse's place."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from services.servers import HERE, eventually, python
from services.two_agents import COST, SHOWN
from support.otlp import decode_spans

PREFIX = "langfuse.observation."


@pytest.fixture
def stand_in():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.logins.add((self.path, self.headers["authorization"]))
            server.bodies.append(gzip.decompress(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.logins, server.bodies = set(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_turns_have_their_text_and_only_calls_have_tokens_and_cost(stack, stand_in):
    url = f"http://127.0.0.1:{stand_in.server_port}"
    stack.start_mapper("langfuse.yaml", LANGFUSE_BASE_URL=url, LANGFUSE_AUTH="cGs6c2s=")
    result = python(HERE / "two_agents.py", OTEL_METRICS_EXPORTER="none", **stack.variables("http/protobuf"))
    assert (result.returncode, result.stderr) == (0, "")
    eventually(lambda: len(decode_spans(stand_in.bodies)) == 9, "every span")
    spans = decode_spans(stand_in.bodies)

    assert stand_in.logins == {("/api/public/otel/v1/traces", "Basic cGs6c2s=")}
    assert {
        (span["gen_ai.agent.name"], span.name): (span.get(PREFIX + "input"), span.get(PREFIX + "output"))
        for span in [*spans.runs, *spans.turns]
    } == SHOWN
    assert [turn[PREFIX + "type"] for turn in spans.turns] == ["chain"] * 3
    for name in ("gen_ai.request.model", PREFIX + "usage_details", PREFIX + "cost_details"):
        assert [span.name for span in spans if name in span] == ["chat large-1"] * 3
    usage = {"input": 350, "input_cached_tokens": 400, "input_cache_creation": 250, "output": 100}
    for chat in spans.chats:
        assert chat.json(PREFIX + "usage_details") == usage
        assert chat.json(PREFIX + "cost_details") == {"total": pytest.approx(COST)}
